"""Excel workbooks."""

from __future__ import annotations

import csv
import io
import itertools
import logging
import warnings
from collections.abc import Iterator
from typing import Any

from jslide.errors import DataError
from jslide.io import values
from jslide.io.cells import BLOCK_ROWS, Cells
from jslide.io.headers import HEADER_SEARCH_LINES, TableHeader, find_header
from jslide.io.options import ReadOptions
from jslide.io.streams import TextFile

logger = logging.getLogger("jslide")

_MOST_ROWS = 1 << 20  # Excel's own limit


def read_workbook(file: TextFile, options: ReadOptions, labelled: bool) -> Iterator[Cells]:
    """The sheet that the path names, or else the only one that has the columns."""
    import openpyxl  # slow to import

    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which hold no data
            book = openpyxl.load_workbook(file.seekable(), read_only=True, data_only=True)
        sheet, header = _find_table(book.worksheets, file, options, labelled)
        yield from _blocks(sheet, header, file.name, skips_blanks=labelled or header.columns.id is not None)
    except DataError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each raise kinds of their own
        raise DataError(f"cannot be read as a workbook ({error}). Save it again.", file.name) from None


def _find_table(
    sheets: list[Any], file: TextFile, options: ReadOptions, labelled: bool
) -> tuple[Any, TableHeader]:
    wanted = [s for s in sheets if (s.title == file.sheet if file.sheet else s.sheet_state == "visible")]
    if not wanted:
        raise DataError(f"it has no such sheet, but only {[sheet.title for sheet in sheets]}.", file.name)
    found, errors = [], []
    for sheet in wanted:
        sheet.reset_dimensions()  # some programs state them wrongly
        rows = itertools.islice(_rows(sheet), HEADER_SEARCH_LINES)
        cells = [[" ".join(values.text(cell).split()) for cell in row] for row in rows]
        width, head = max(map(len, cells), default=0), io.StringIO()
        csv.writer(head, delimiter="\t").writerows(row + [""] * (width - len(row)) for row in cells)
        try:
            found.append((sheet, find_header(head.getvalue().encode(), options, labelled, "\t")))
        except DataError as error:
            errors.append(DataError(f"in the sheet {sheet.title!r}, {error.cause}", file.name, error.line))
    if len(found) > 1:
        titles = [sheet.title for sheet, _ in found]
        raise DataError(
            f"the sheets {titles} each have rows. Name one, as in '{file.path}#{titles[0]}'.", file.name
        )
    if not found:
        raise errors[0]
    if len(sheets) > 1:
        logger.info(f"{file.name}: reading the sheet {found[0][0].title!r}.")
    return found[0]


def _rows(sheet: Any) -> Iterator[list[Any]]:
    return ([_value(cell) for cell in row] for row in sheet.iter_rows())


def _value(cell: Any) -> Any:
    """A code such as 007 is often the number 7, shown with zeros."""
    if type(cell.value) is int and set(cell.number_format or "") == {"0"}:
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value


def _blocks(sheet: Any, header: TableHeader, name: str, skips_blanks: bool) -> Iterator[Cells]:
    positions = {column: header.names.index(column) for column in header.columns.used}
    rows, last = list[tuple[int, list[Any]]](), header.line
    for line, row in itertools.islice(enumerate(_rows(sheet), 1), header.line, None):
        if line > _MOST_ROWS:
            raise DataError(f"the sheet has more than {_MOST_ROWS:,} rows. Save it as CSV.", name)
        if any(values.text(cell).strip() for cell in row):
            # With no id to join on, predictions line up with the input by position alone.
            rows += [] if skips_blanks else [(blank, []) for blank in range(last + 1, line)]
            rows.append((last := line, row))
        if len(rows) >= BLOCK_ROWS:
            yield _cells(rows, positions, header, name)
            rows = []
    if rows:
        yield _cells(rows, positions, header, name)


def _cells(
    rows: list[tuple[int, list[Any]]], positions: dict[str, int], header: TableHeader, name: str
) -> Cells:
    by_column = {
        key: [row[at] if at < len(row) else None for _, row in rows] for key, at in positions.items()
    }
    return Cells(header.columns, by_column, len(rows), name, [line for line, _ in rows])
