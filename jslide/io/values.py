"""One cell as text, an id, categories, a number or a vector, whatever format it came from."""

from __future__ import annotations

import contextlib
import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from jslide.io.printed import MISSING, BrokenList, printed_list

_LISTS = (list, tuple, set, frozenset, np.ndarray)
_NO_NUMBER = {word.lower() for word in MISSING} | {"", "n/a", "#n/a", "-", "?", "."}
_TRUTHS = {"true": 1.0, "false": 0.0}
_DECIMAL_COMMA = re.compile(r"^([-+]?\d+),(?!\d{3}$)")  # 1,234 could be thousands, and is refused
_LARGEST = float(np.finfo(np.float32).max)


class CellError(Exception):
    """A cell cannot be read. The caller adds the file, the line and the column."""


def are_strings(cells: Iterable[Any]) -> bool:
    return set(map(type, cells)) == {str}


def strings(cell: Any) -> list[str]:
    """The text of a cell, or of each item if it is a list. What is missing is left out."""
    items = cell if isinstance(cell, _LISTS) else [cell]
    return [text for item in items if (text := item if type(item) is str else _spelled(item)) is not None]


def _spelled(item: Any) -> str | None:
    """As a text file would have it, so that a table reads alike in every format."""
    if isinstance(item, (*_LISTS, dict)):
        raise CellError("it holds nested data. Make it a string, a number or a flat list of them.")
    if isinstance(item, bytes):
        try:
            return item.decode()
        except UnicodeDecodeError:
            raise CellError("it holds bytes that are not UTF-8 text. Decode them first.") from None
    if isinstance(item, bool | np.bool_):
        return str(item).lower()
    if isinstance(item, str):
        return str(item)
    # pandas makes floats of whole numbers as soon as one is missing.
    text = str(item).removesuffix(".0")
    return None if text in ("None", "nan", "<NA>", "NaT") else text


def text(cell: Any) -> str:
    return cell if type(cell) is str else " ".join(strings(cell))


def whole_characters(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise CellError("it holds half of a \\u surrogate pair. Mend or remove the escape.") from None
    return text


def row_id(cell: Any) -> str:
    if isinstance(cell, _LISTS) or not (found := strings(cell)):
        raise CellError("the record has no string or number there. Give it an id.")
    return whole_characters(found[0])


def categories(cell: Any) -> list[str] | None:
    if isinstance(cell, str):
        with contextlib.suppress(BrokenList):  # then it is one odd name
            cell = cell if (items := printed_list(cell.strip())) is None else items
    names = (
        unicodedata.normalize("NFKC", whole_characters(name)).strip().casefold() for name in strings(cell)
    )
    return sorted({re.sub(r"(?<=\d)\.0$", "", name) for name in names if name}) or None


def number(cell: Any) -> float | None:
    if isinstance(cell, _LISTS):
        raise CellError("it holds a list. Name its column in vector_columns.")
    if (spelled := text(cell).strip().lower()) in _NO_NUMBER:
        return None
    try:
        value = float(_TRUTHS.get(spelled, _DECIMAL_COMMA.sub(r"\1.", spelled)))
    except ValueError:
        raise CellError(
            f"{text(cell)[:40]!r} is not a number. Write it as in 1234.5, with no unit or thousands mark; "
            "or name its column in category_columns."
        ) from None
    return None if math.isnan(value) else min(max(value, -_LARGEST), _LARGEST)


class Vectors:
    """Reads the cells of one column, which must be equally long."""

    def __init__(self) -> None:
        self._width = 0

    def __call__(self, cell: Any) -> np.ndarray | None:
        items = cell if isinstance(cell, _LISTS) else self._printed(text(cell).strip())
        if not len(items):
            return None
        try:
            vector = np.asarray(items, np.float64)
        except (TypeError, ValueError):
            vector = np.array([number("".join(strings([item]))) for item in items], np.float64)
        self._width = self._width or len(vector)
        if vector.shape != (self._width,):
            raise CellError(
                f"the vector has the shape {list(vector.shape)}, where [{self._width}] is expected. "
                "Make all of them flat, and of one length."
            )
        return vector.clip(-_LARGEST, _LARGEST).astype(np.float32)

    @staticmethod
    def _printed(cell: str) -> list[Any]:
        try:
            items = [] if cell.lower() in _NO_NUMBER else printed_list(cell)
        except BrokenList as error:
            raise CellError(
                f"{cell[:40]!r} is no vector, because {error}. Save it as JSON or Parquet."
            ) from None
        return re.split(r"\s*[\s,;|]\s*", cell) if items is None else items


def field_reader(kind: str) -> tuple[Callable[[Any], Any], pa.DataType]:
    """What reads the cells of one field, and the type of what it gives."""
    if kind == "category":
        return categories, pa.large_list(pa.large_string())
    return (number, pa.float64()) if kind == "numeric" else (Vectors(), pa.large_list(pa.float32()))
