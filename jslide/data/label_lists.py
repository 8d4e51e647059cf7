"""Files that name some of a model's labels: one a line, or an old and a new name a line."""

from __future__ import annotations

import csv
import unicodedata
from collections.abc import Iterator
from urllib.parse import unquote

from jslide.data.schema import Schema
from jslide.errors import DataError
from jslide.io.columns import LABEL_NAMES, fold
from jslide.io.headers import DELIMITERS, EXCEL_DELIMITER
from jslide.io.streams import TextFile, display_name

_HEADERS = LABEL_NAMES | {"id", "name", "old", "oldlabel", "oldname", "from"}


def read_label_list(path: str, schema: Schema) -> tuple[list[str], list[DataError]]:
    """The labels that the model has, and an error for each line that names another."""
    found, failures = list[str](), list[DataError]()
    for number, line, cells in _lines(path, schema, 1):
        if cells:
            found.append(cells[0])
        else:
            cause = f"{line[:60]!r} is none of the model's labels. Write one label a line."
            failures.append(DataError(cause, display_name(path), number))
    return found, failures


def read_renames(path: str, schema: Schema) -> dict[str, str]:
    found: dict[str, str] = {}
    for number, line, cells in _lines(path, schema, 2):
        if not cells:
            cause = (
                f"{line[:60]!r} is not one of the model's labels and a new name, with a comma or tab between."
            )
            raise DataError(cause, display_name(path), number)
        if found.setdefault(cells[0], cells[1]) != cells[1]:
            raise DataError(f"{cells[0]!r} is renamed twice. Keep one line.", display_name(path), number)
    return found


def _lines(path: str, schema: Schema, width: int) -> Iterator[tuple[int, str, list[str] | None]]:
    """Each line's number, its text, and its `width` cells if the first is a label. A header is skipped."""
    is_first = True
    with TextFile(path, schema.options.encoding) as file:
        for block in file:
            for number, line in enumerate(map(str.strip, file.decode(block).split("\n")), block.first):
                readings = list(_readings(unicodedata.normalize("NFC", line), width))
                known = ([name, *cells[1:]] for cells in readings for name in (cells[0], unquote(cells[0])))
                cells = next((cells for cells in known if cells[0] in schema.label_ids), None)
                if not cells and (not line.strip(DELIMITERS + ' "') or EXCEL_DELIMITER.fullmatch(line)):
                    continue
                if cells or not (is_first and any(fold(each[0]) in _HEADERS for each in readings)):
                    yield number, line, cells
                is_first = False


def _readings(line: str, width: int) -> Iterator[list[str]]:
    """The ways in which a line has `width` cells that are filled."""
    if width == 1:
        yield [line]
    for delimiter in sorted(DELIMITERS) if len(line) <= csv.field_size_limit() else ():  # a tab first
        row = next(csv.reader([line.replace("\r", " ")], delimiter=delimiter, skipinitialspace=True), [])
        if len(cells := [cell.strip() for cell in row if cell.strip()]) == width:
            yield cells
