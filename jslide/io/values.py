"""One cell as text, an id, categories or a vector, whatever format it came from."""

from __future__ import annotations

import contextlib
import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

from jslide.io.columns import TEXT_NAMES, fold
from jslide.io.printed import MISSING, BrokenList, printed_list
from jslide.io.spelling import canonical, spelled

LISTS = (list, tuple, set, frozenset, np.ndarray)
NO_NUMBER = {word.lower() for word in MISSING} | {"", "n/a", "#n/a", "-", "?", "."}
LARGEST = float(np.finfo(np.float32).max)


class CellError(Exception):
    """A cell cannot be read. The caller adds the file, the line and the column."""


def are_strings(cells: Iterable[Any]) -> bool:
    return set(map(type, cells)) == {str}


def strings(cell: Any) -> list[str]:
    """The text of a cell, or of each item if it is a list. What is missing is left out."""
    items = cell if isinstance(cell, LISTS) else [cell]
    return [text for item in items if (text := item if type(item) is str else _spelled(item)) is not None]


def _spelled(item: Any) -> str | None:
    """As a text file would have it, so that a table reads alike in every format."""
    if isinstance(item, (*LISTS, dict)):
        raise CellError("it holds nested data. Make it a string, a number or a flat list of them.")
    if isinstance(item, bytes):
        try:
            return item.decode()
        except UnicodeDecodeError:
            raise CellError("it holds bytes that are not UTF-8 text. Decode them first.") from None
    return item if isinstance(item, str) else spelled(item)


def text(cell: Any) -> str:
    """An object stands for those of its values that have the usual names of text."""
    if isinstance(cell, dict) and (named := [v for key, v in cell.items() if fold(str(key)) in TEXT_NAMES]):
        cell = named
    return cell if type(cell) is str else " ".join(strings(cell))


def text_or_list(cell: Any) -> str | list[str]:
    return cell if isinstance(cell, str) else strings(cell)


def whole_characters(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise CellError("it holds half of a \\u surrogate pair. Fix or remove the escape.") from None
    return text


def row_id(cell: Any) -> str:
    if isinstance(cell, LISTS) or not (found := strings(cell)):
        raise CellError("the record has no string or number there. Give it an id.")
    return whole_characters(found[0])


def categories(cell: Any) -> list[str] | None:
    if isinstance(cell, str):
        with contextlib.suppress(BrokenList):  # then it is one odd name
            cell = cell if (items := printed_list(cell.strip())) is None else items
    names = (unicodedata.normalize("NFKC", whole_characters(name)).strip() for name in strings(cell))
    return sorted({category_name(name) for name in names if name}) or None


def category_name(name: str) -> str:
    """It leaves its own results as they are, and so also respells those of earlier releases."""
    return re.sub(r"(?<=\d)\.0$", "", canonical(name.upper() if name[:1].isdigit() else name).casefold())


class Vectors:
    """Reads the cells of one column, which must be equally long."""

    def __init__(self) -> None:
        self._width = 0

    def __call__(self, cell: Any) -> np.ndarray | None:
        items = cell if isinstance(cell, LISTS) else self._printed(text(cell).strip())
        if not len(items):
            return None
        try:
            vector = np.asarray(items, np.float64)
        except (TypeError, ValueError):
            vector = np.array(list(map(self._number, items)))
        self._width = self._width or len(vector)
        if vector.shape != (self._width,):
            raise CellError(
                f"the vector has the shape {list(vector.shape)}, where [{self._width}] is expected. "
                "Make all of them flat, and of one length."
            )
        return vector.clip(-LARGEST, LARGEST).astype(np.float32)

    @staticmethod
    def _number(item: Any) -> float:
        written = "".join(strings([item])).strip().lower()
        try:
            return math.nan if written in NO_NUMBER else float({"true": 1, "false": 0}.get(written, written))
        except ValueError:
            raise CellError(f"{written[:40]!r} is not a number. Write it as in 1234.5.") from None

    @staticmethod
    def _printed(cell: str) -> list[Any]:
        try:
            items = [] if cell.lower() in NO_NUMBER else printed_list(cell)
        except BrokenList as error:
            raise CellError(
                f"{cell[:40]!r} is no vector, because {error}. Save it as JSON or Parquet."
            ) from None
        return re.split(r"\s*[\s,;|]\s*", cell) if items is None else items


def well_formed(text: str) -> str:
    """Without lone surrogates, which UTF-8 cannot hold."""
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)
