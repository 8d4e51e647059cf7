"""Where a CSV or TSV file's header is, what parts its cells, and whether a file is such a table at all."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jslide.errors import DataError
from jslide.io.columns import LABEL_NAMES, TEXT_NAMES, ColumnError, choose_columns, fold, numbered_repeats
from jslide.io.options import ReadOptions
from jslide.io.records import Columns, as_names

DELIMITERS = ",\t;|"
HEADER_SEARCH_LINES = 30
EXCEL_DELIMITER = re.compile(r'"?sep=([^"\r\n])"?\s*', re.IGNORECASE)
_NO_HEADER = (
    " If that is no header, count the columns from 1, as in --set header=false 'text_columns=[1]' "
    "label_column=2. If it is split wrongly, set delimiter."
)


class TableHeader(NamedTuple):
    line: int  # 0 if there is none
    last_line: int  # a quoted name may span lines
    names: list[str]
    delimiter: str
    columns: Columns


def _reader(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def split_lines(text: str) -> list[str]:
    return io.StringIO(text.replace("\r\n", "\n"), newline="\n").readlines()


def _first_lines(head: bytes) -> list[str]:
    return split_lines(head[: 1 << 20].decode(errors="replace"))[:HEADER_SEARCH_LINES]


def find_header(
    head: bytes, options: ReadOptions, labelled: bool, delimiter: str | None = None
) -> TableHeader:
    """The earliest row, under any delimiter, that names the columns needed. Else raises `DataError`."""
    lines = _first_lines(head)
    stated = EXCEL_DELIMITER.fullmatch(lines[0]) if lines else None
    delimiters = (
        delimiter
        or options.delimiter
        or (stated[1] if stated else "\t" if options.format == "tsv" else DELIMITERS)
    )
    if not options.header:
        return _numbered(lines, int(bool(stated)), delimiters, options, labelled)
    named = (*options.text_columns, *as_names(options.label_column), *options.fields)
    known = LABEL_NAMES | TEXT_NAMES | {fold(name) for name in named if not name.isdecimal()}
    found: list[TableHeader] = []
    nearest = (-1, 0, False)
    failure = DataError("the file has no header row. Add one that names the columns.")
    for delimiter, start in itertools.product(delimiters, range(bool(stated), len(lines))):
        # Each line starts afresh, so that a stray quote in a title cannot swallow the header.
        try:
            row = next(_reader(lines[start:], delimiter))
        except csv.Error:
            continue
        names = numbered_repeats([name.strip() for name in row], options)
        if not any(names):
            continue
        try:
            columns = choose_columns(names, options, labelled)
        except ColumnError as error:
            likeness = (sum(fold(name) in known for name in names), -start, len(names) > 1)
            if likeness > nearest:
                nearest = likeness
                failure = DataError(f"{error}{'' if likeness[0] else _NO_HEADER}", line=start + 1)
            continue
        # Such as "passport, ID", among lines that a table's title would not have.
        is_phrase = start and _is_prose(lines[start], delimiter) and not known & set(map(fold, columns.text))
        if labelled or not is_phrase:
            last_line = start + 1 + sum(name.count("\n") for name in row)
            found.append(TableHeader(start + 1, last_line, names, delimiter, columns))
    best = min(found, key=lambda header: (header.line, -len(header.names)), default=None)
    if best is None:
        raise failure
    # A bad header above must not be passed over for a row of data that happens to hold a column's name.
    if nearest[0] > sum(fold(name) in known for name in best.names) and 1 - nearest[1] < best.line:
        raise failure
    return best


def _numbered(
    lines: list[str], skipped: int, delimiters: str, options: ReadOptions, labelled: bool
) -> TableHeader:
    """For a table with no header. Its delimiter is the one that gives the most rows the first's width."""
    widths = {mark: _widths(lines[skipped:], mark) or [1] for mark in delimiters}
    fits = {mark: found.count(found[0]) / len(found) if found[0] > 1 else 0 for mark, found in widths.items()}
    best = [mark for mark in delimiters if fits[mark] == max(fits.values())]
    best = [mark for mark in best if mark == "," or mark != options.label_separator] or best
    # Text and labels often hold commas, but seldom tabs.
    delimiter = "\t" if fits.get("\t", 0) > 0.5 else best[0]
    if delimiter != "\t" and len(best) > 1 and fits[delimiter]:
        raise DataError(
            f"{best[0]!r} and {best[1]!r} could both part the cells. Set delimiter.", line=skipped + 1
        )
    names = [str(number + 1) for number in range(widths[delimiter][0])]
    try:
        columns = choose_columns(names, options, labelled)
    except ColumnError as error:
        hint = "With header=false, columns count from 1. If the line is split wrongly, set delimiter."
        raise DataError(f"{error} {hint}", line=skipped + 1) from None
    return TableHeader(0, skipped, names, delimiter, columns._replace(delimiter=delimiter))


def _widths(lines: list[str], delimiter: str) -> list[int]:
    try:
        return [len(row) for row in _reader(lines, delimiter) if "".join(row).strip()]
    except csv.Error:
        return []


def _is_prose(line: str, delimiter: str) -> bool:
    """A space follows each delimiter, as it does in a sentence."""
    return delimiter != "\t" and 0 < line.count(delimiter) == line.count(delimiter + " ")


def looks_like_table(head: bytes, options: ReadOptions, labelled: bool) -> bool:
    """For a file whose name says nothing. Plain lines must not pass for a table, whatever one says."""
    try:
        header = find_header(head, options, labelled)
    except DataError:
        return False
    if labelled:
        return True
    lines, width = _first_lines(head), len(header.names)
    widths = _widths(lines[header.last_line :], header.delimiter)[:10]
    has_rows = width > 1 and set(widths) == {width}
    is_prose = _is_prose(lines[max(header.line, 1) - 1], header.delimiter)
    if not options.header:
        return width > 1 and (header.delimiter == "\t" or (has_rows and len(widths) > 1 and not is_prose))
    text = set(map(fold, header.columns.text))
    is_named = bool(header.columns.id) or text <= TEXT_NAMES | set(map(fold, options.text_columns))
    if "".join(lines[: header.line - 1]).strip() and not EXCEL_DELIMITER.fullmatch(lines[0]):
        return has_rows and not is_prose and (is_named or len(widths) > 1)  # the lines above would be skipped
    if is_prose or not is_named:  # such as "name, ID" or "passport,ID"
        return has_rows and (is_named or not is_prose)
    # A pipe may have sent only the header so far.
    others = {"id", *LABEL_NAMES, *map(fold, as_names(options.label_column))}
    return has_rows or len(header.columns.used) > 1 or bool(others & set(map(fold, header.columns.unused)))
