"""CSV and TSV, as programs and spreadsheets save them."""

from __future__ import annotations

import csv
import io
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jslide.errors import DataError, counted
from jslide.io import streams
from jslide.io.columns import LABEL_NAMES, TEXT_NAMES, ColumnError, choose_columns, fold
from jslide.io.options import ReadOptions
from jslide.io.records import Columns, Records, split_labels
from jslide.io.streams import TextFile

logger = logging.getLogger("jslide")

DELIMITERS = ",\t;|"
HEADER_SEARCH_LINES = 30
_EXCEL_DELIMITER = re.compile(r'"?sep=([^"\r\n])"?\s*', re.IGNORECASE)


class TableHeader(NamedTuple):
    line: int
    last_line: int  # a quoted name may span lines
    names: list[str]
    delimiter: str
    columns: Columns


def _reader(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _lines(text: str) -> list[str]:
    return io.StringIO(text.replace("\r\n", "\n"), newline="\n").readlines()


def _first_lines(head: bytes) -> list[str]:
    return _lines(head[: 1 << 20].decode(errors="replace"))[:HEADER_SEARCH_LINES]


def find_header(head: bytes, options: ReadOptions, labelled: bool) -> TableHeader:
    """The earliest row, under any delimiter, that names the columns needed. Else raises `DataError`."""
    lines = _first_lines(head)
    stated = _EXCEL_DELIMITER.fullmatch(lines[0]) if lines else None
    delimiters = options.delimiter or (
        stated[1] if stated else "\t" if options.format == "tsv" else DELIMITERS
    )
    known = (
        LABEL_NAMES
        | TEXT_NAMES
        | {fold(name) for name in (*options.text_columns, options.label_column) if name}
    )
    found: list[TableHeader] = []
    nearest, fault = (-1, 0, False), DataError("the file has no header row. Add one that names the columns.")
    for delimiter, start in itertools.product(delimiters, range(bool(stated), len(lines))):
        # Each line starts afresh, so that a stray quote in a title cannot swallow the header.
        try:
            row = next(_reader(lines[start:], delimiter))
        except csv.Error:
            continue
        names = [name.strip() for name in row]
        if not any(names):
            continue
        try:
            last_line = start + 1 + sum(name.count("\n") for name in row)
            found.append(
                TableHeader(start + 1, last_line, names, delimiter, choose_columns(names, options, labelled))
            )
        except ColumnError as error:
            likeness = (sum(fold(name) in known for name in names), -start, len(names) > 1)
            if likeness > nearest:
                hint = (
                    ""
                    if likeness[0]
                    else " If that is no header, add one; if it is split wrongly, set delimiter."
                )
                nearest, fault = likeness, DataError(f"{error}{hint}", line=start + 1)
    best = min(found, key=lambda header: (header.line, -len(header.names)), default=None)
    if best is None:
        raise fault
    # A faulty header above must not be passed over for a row of data that happens to hold a column's name.
    if nearest[0] > sum(fold(name) in known for name in best.names) and 1 - nearest[1] < best.line:
        raise fault
    return best


def looks_like_table(head: bytes, options: ReadOptions, labelled: bool) -> bool:
    """For a file whose name says nothing. A sentence with a comma in it must not pass for a header."""
    try:
        header = find_header(head, options, labelled)
        rows = [row for row in _reader(_first_lines(head)[header.last_line :], header.delimiter) if row]
    except (DataError, csv.Error):
        return False
    if labelled:
        return True
    others = {fold(name) for name in header.names if name not in header.columns.text}
    if others & {
        "id",
        *LABEL_NAMES,
        *(fold(name) for name in (options.label_column, options.id_column) if name),
    }:
        return True
    width = len(header.names)
    return len(header.columns.text) > 1 or (
        width > 1 and bool(rows) and all(len(row) == width for row in rows[:10])
    )


class TableReader:
    def __init__(self, file: TextFile, options: ReadOptions, labelled: bool) -> None:
        self._file, self._options, self._labelled = file, options, labelled
        # The limit is the whole process's, so it is only ever raised.
        csv.field_size_limit(max(csv.field_size_limit(), 2 * streams.MAX_LINE_BYTES))
        self._header = self._find_header()
        self.columns = self._header.columns
        self._warned_of_quote = False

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

    def __iter__(self) -> Iterator[Records]:
        names, columns, separator = self._header.names, self.columns, self._options.label_separator
        text_at = [names.index(name) for name in columns.text]
        label_at, id_at = (None if name is None else names.index(name) for name in columns[1:])
        width, needed = len(names), 1 + max(*text_at, label_at or 0, id_at or 0)
        # With no id to join on, predictions line up with the input by position alone.
        keep_empty = not self._labelled and id_at is None
        empty_rows = 0
        for rows in self._rows():
            records = Records()
            for line, row in rows:
                if not "".join(row).strip():
                    if keep_empty and len(row) >= width - (width == 1):
                        empty_rows += 1
                        records.add("", [])
                    continue
                if width == 1:
                    row = [" ".join(row)]  # a lone column needs no quotes around its commas
                elif len(row) != width and (len(row) < needed or "".join(row[width:]).strip()):
                    raise self._ragged(line, row)
                elif row == names:  # files joined end to end repeat their header
                    continue
                labels = [] if label_at is None else split_labels(row[label_at], separator)
                records.add(" ".join([row[at] for at in text_at]), labels)
                if id_at is not None:
                    records.ids.append(row[id_at].strip())
            yield records
        if empty_rows:
            logger.warning(
                f"{self._file.name}: {counted(empty_rows, 'blank row')} got blank predictions, to keep the "
                "rows in step. Set id_column to skip them."
            )

    def _ragged(self, line: int, row: list[str]) -> DataError:
        delimiter = self._header.delimiter
        return DataError(
            f"the row {delimiter.join(row)[:60]!r} has {len(row)} cells, but the header has "
            f"{len(self._header.names)}. Put quotes around a cell that holds {delimiter!r} or a line break, "
            "and remove any notes from the table.",
            self._file.name,
            line,
        )

    def _rows(self) -> Iterator[Iterator[tuple[int, list[str]]]]:
        """Each block's rows with their line numbers. A quoted cell that is still open waits for the next."""
        self._waiting: list[str] = []
        self._line = self._header.last_line + 1  # of the first waiting line
        for block in self._file:
            lines = _lines(self._file.decode(block))
            self._note_titles(lines[: max(self._header.line - block.first, 0)], block.first)
            self._waiting += lines[max(self._header.last_line + 1 - block.first, 0) :]
            yield self._complete_rows(more_to_come=True)
        yield self._complete_rows(more_to_come=False)

    def _note_titles(self, lines: list[str], first: int) -> None:
        titles = [
            str(number)
            for number, line in enumerate(lines, first)
            if line.strip(DELIMITERS + ' "\n') and not _EXCEL_DELIMITER.fullmatch(line)
        ]
        if titles:
            logger.warning(f"{self._file.name}: skipped line {', '.join(titles)}, above the header.")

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
