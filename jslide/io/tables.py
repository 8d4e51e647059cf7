"""CSV and TSV, as programs and spreadsheets save them."""

from __future__ import annotations

import csv
import functools
import logging
from collections.abc import Iterator, Sequence

from jslide.errors import DataError, counted
from jslide.io import streams
from jslide.io.cells import Cells
from jslide.io.columns import LABEL_NAMES, TEXT_NAMES, fold, numbered_repeats
from jslide.io.headers import (
    DELIMITERS,
    EXCEL_DELIMITER,
    HEADER_SEARCH_LINES,
    TableHeader,
    find_header,
    split_lines,
)
from jslide.io.options import ReadOptions
from jslide.io.parallel import ordered_map
from jslide.io.plain_rows import MOST_PLAIN_COLUMNS, plain_columns
from jslide.io.streams import TextFile

logger = logging.getLogger("jslide")

_THREADS = 3  # about half of their work holds the GIL


class TableReader:
    def __init__(self, file: TextFile, options: ReadOptions, labelled: bool) -> None:
        self._file, self._options, self._labelled = file, options, labelled
        # The limit is the whole process's, so it is only ever raised.
        csv.field_size_limit(max(csv.field_size_limit(), 2 * streams.MAX_LINE_BYTES))
        self._header = self._find_header()
        self._places = {name: self._header.names.index(name) for name in self._header.columns.used}
        # A cheap first test for a header that is repeated, perhaps in another order: how it may end.
        names = self._header.names if self._header.line and len(self._header.names) > 1 else []
        names = [*names, *(name.rpartition(".")[0] for name in names if "." in name)]
        self._last_names = {case(name) for name in names for case in (str, str.lower, str.upper, str.title)}
        self._warned_of_quote = self._warned_of_overflow = False
        self._empty_rows = 0
        # In a vocabulary such as Annif's, only some labels have a third cell.
        is_vocabulary = getattr(options, "describes_labels", False) and not options.header
        self._may_run_on = is_vocabulary and self._header.delimiter == "\t"
        if not options.header:
            self._warn_if_header(file.head())

    def _find_header(self) -> TableHeader:
        head = self._file.head()
        while True:
            try:
                return find_header(head, self._options, self._labelled)
            except DataError as error:
                # A slow pipe may have sent only the title so far.
                more = head if head.count(b"\n") >= HEADER_SEARCH_LINES else self._file.head(len(head) + 1)
                if more == head:
                    self._file.decode(streams.Lines(head, 1))  # a wrong encoding is the likelier cause
                    raise DataError(error.cause, self._file.name, error.line) from None
                head = more

    def __iter__(self) -> Iterator[Cells]:
        self._waiting: list[str] = []  # a quoted cell that is still open waits for the next block
        self._line = self._header.last_line + 1  # of the first waiting line
        # Unlabelled rows may be coming down a pipe, and want their answers before more are read.
        look_ahead = functools.partial(ordered_map, most_threads=_THREADS) if self._labelled else map
        for block, text, plain in look_ahead(self._decoded, self._file):
            if plain and block.first == self._line:  # no quoted cell is open
                self._line += plain.rows
                yield plain
                continue
            lines = split_lines(text)
            self._note_titles(lines[: max(self._header.line - block.first, 0)], block.first)
            self._waiting += lines[max(self._header.last_line + 1 - block.first, 0) :]
            yield from self._checked_cells(self._complete_rows(more_to_come=True))
        yield from self._checked_cells(self._complete_rows(more_to_come=False))
        if self._empty_rows:
            logger.warning(
                f"{self._file.name}: {counted(self._empty_rows, 'blank row')} got blank predictions, to keep "
                "the rows in step. Set id_column to skip them."
            )

    def _decoded(self, block: streams.Lines) -> tuple[streams.Lines, str, Cells | None]:
        return block, self._file.decode(block), self._plain_cells(block)

    def _plain_cells(self, block: streams.Lines) -> Cells | None:
        """The rows of a block in which none needs a closer look, supposing that it starts with a row."""
        names, delimiter, last = self._header.names, self._header.delimiter, len(self._header.names) - 1
        is_simple = delimiter in DELIMITERS and 0 < last < MOST_PLAIN_COLUMNS and names[last]
        if not (self._labelled and is_simple and block.first > self._header.last_line):
            return None
        found = plain_columns(block.data, delimiter, len(names), {*self._places.values(), last})
        has_no_blank_row = any(all(map(str.strip, cells)) for cells in found.values())
        if not (has_no_blank_row and self._last_names.isdisjoint(map(str.strip, found[last]))):
            return None
        by_column = {name: found[at] for name, at in self._places.items()}
        return self._cells(by_column, range(block.first, block.first + len(found[last])))

    def _checked_cells(self, rows: Iterator[tuple[int, list[str]]]) -> Iterator[Cells]:
        width = len(self._header.names)
        cells, lines = list[str](), list[int]()  # flat, since a list a row would keep the collector busy
        for line, row in rows:
            if len(row) != width or not "".join(row).strip():
                row = self._fitted(line, row)
            if row and not (row[-1].strip() in self._last_names and self._is_header(line, row)):
                cells += row
                lines.append(line)
        self._warn_of_overflow(cells, lines)
        if lines:
            yield self._cells({name: cells[at::width] for name, at in self._places.items()}, lines)

    def _cells(self, by_column: dict[str, list[str]], lines: Sequence[int]) -> Cells:
        columns = self._header.columns
        ids = {} if columns.id is None else {columns.id: list(map(str.strip, by_column[columns.id]))}
        return Cells(
            columns, {**by_column, **ids}, len(lines), self._file.name, lines, self._header.delimiter
        )

    def _fitted(self, line: int, row: list[str]) -> list[str]:
        """A blank row, or one of another width, with the header's. Empty if it is to be skipped."""
        width = len(self._header.names)
        if not "".join(row).strip():
            # With no id to join on, predictions line up with the input by position alone.
            if self._labelled or self._header.columns.id is not None or len(row) < width - (width == 1):
                return []
            self._empty_rows += 1
        elif width == 1:
            return [" ".join(row)]  # a lone column needs no quotes around its commas
        elif len(row) <= max(self._places.values()) or (
            "".join(row[width:]).strip() and not self._may_run_on
        ):
            raise self._ragged(line, row)
        return (row + [""] * width)[:width]

    def _is_header(self, line: int, row: list[str]) -> bool:
        """Files that are joined end to end repeat their header, each with any byte-order mark."""
        found = numbered_repeats([fold(cell.replace('"', "")) for cell in row], self._options)
        names = list(map(fold, self._header.names))
        if found != names and sorted(found) == sorted(names):
            cause = (
                "the header is repeated with its columns in another order. Give the joined files one order."
            )
            raise DataError(cause, self._file.name, line)
        return found == names

    def _warn_of_overflow(self, cells: list[str], lines: list[int]) -> None:
        """Labels with no quotes around them spill into the nameless columns that a spreadsheet adds."""
        names = self._header.names
        if names[-1] or self._warned_of_overflow:
            return
        first_nameless = max(at for at, name in enumerate(names, 1) if name)
        for line, cell in zip(lines, cells[first_nameless :: len(names)], strict=True):
            if cell.strip():
                self._warned_of_overflow = True
                logger.warning(
                    f"{self._file.name}, line {line}: {cell[:40]!r} is past the header's last name, so it is "
                    "ignored, as are any others there. If it belongs to the cell before it, quote them both."
                )
                return

    def _warn_if_header(self, head: bytes) -> None:
        cells = head.partition(b"\n")[0].decode(errors="replace").split(self._header.delimiter)
        names = {fold(cell.strip('"\r')) for cell in cells}
        if names & TEXT_NAMES and names & {"id", *LABEL_NAMES}:
            logger.warning(f"{self._file.name}: line 1 is read as a row. If it is a header, set header=true.")

    def _ragged(self, line: int, row: list[str]) -> DataError:
        delimiter = self._header.delimiter
        return DataError(
            f"the row {delimiter.join(row)[:60]!r} has {len(row)} cells, but the "
            f"{'header' if self._header.line else 'first'} has {len(self._header.names)}. Put quotes around "
            f"a cell that holds {delimiter!r} or a line break, and remove any notes from the table."
            + ("" if self._labelled else " For plain lines, use --set format=text."),
            self._file.name,
            line,
        )

    def _note_titles(self, lines: list[str], first: int) -> None:
        titles = [
            str(number)
            for number, line in enumerate(lines, first)
            if line.strip(DELIMITERS + ' "\n') and not EXCEL_DELIMITER.fullmatch(line)
        ]
        if titles:
            hint = "" if self._labelled else " If the file is plain lines, use --set format=text."
            logger.warning(f"{self._file.name}: skipped line {', '.join(titles)}, above the header.{hint}")

    def _warn_if_rows(self, lines: list[str], first: int) -> None:
        """`lines` make one row. Two stray quotes are legal CSV, and join all that lies between them."""
        delimiter, gaps = self._header.delimiter, len(self._header.names) - 1
        if not gaps or lines[0].count(delimiter) != gaps:
            return
        is_prose = all(delimiter + " " in line for line in lines[:-1] if line.strip())
        if not is_prose and all(line.count(delimiter) == gaps for line in lines if line.strip()):
            self._warned_of_quote = True
            logger.warning(
                f"{self._file.name}, line {first}: a quoted cell runs on to line {first + len(lines) - 1}, "
                "but its lines look like whole rows. They are read as one. If the quote is part of the text, "
                'put its cell in quotes and write it as "".'
            )

    def _complete_rows(self, more_to_come: bool) -> Iterator[tuple[int, list[str]]]:
        lines, delimiter, done = self._waiting, self._header.delimiter, 0
        while done < len(lines):
            start = done
            reader = csv.reader(
                map(lines.__getitem__, range(start, len(lines))),
                delimiter=delimiter,
                skipinitialspace=True,
                strict=True,
            )
            try:
                for row in reader:
                    yield self._line + done, row
                    end = start + reader.line_num
                    if end - done > 1 and not self._warned_of_quote:
                        self._warn_if_rows(lines[done:end], self._line + done)
                    done = end
            except csv.Error as error:
                unclosed = "end of data" in str(error)
                if unclosed and more_to_come and sum(map(len, lines[done:])) <= streams.MAX_LINE_BYTES:
                    break
                if delimiter != "\t":
                    cause = "a quote is never closed" if unclosed else "a stray quote or carriage return"
                    remedy = 'Put the whole cell in quotes, and write a quote inside it as "".'
                    raise DataError(
                        f"{cause} in this row. {remedy}", self._file.name, self._line + done
                    ) from None
                # Many programs write TSV with no quoting, and there a quote is just a character.
                yield self._line + done, lines[done].rstrip("\n").split("\t")
                done += 1
        self._waiting, self._line = lines[done:], self._line + done
