"""What the readers of text formats yield, and the reading of a cell of labels."""

from __future__ import annotations

import ast
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


class Columns(NamedTuple):
    """Names as the file spells them. A format without columns has none."""

    text: tuple[str, ...] = ()
    label: str | None = None
    id: str | None = None


@dataclass
class Records:
    texts: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)  # of all the records, one after another
    label_counts: list[int] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)  # empty without an id column

    def add(self, text: str, labels: list[str]) -> None:
        self.texts.append(text)
        self.labels += labels
        self.label_counts.append(len(labels))


class RecordReader(Protocol):
    """Made with `labelled`, it reads labels and skips blank lines. Without, it reads ids instead."""

    columns: Columns

    def __iter__(self) -> Iterator[Records]: ...


def decode_json(text: str) -> object:
    """Numbers stay as they were written, so that the tag 1.10 is not the tag 1.1."""
    return _DECODER.decode(text)


def split_labels(cell: str, separator: str) -> list[str]:
    cell = cell.strip()
    names = _as_list(cell) if separator and cell[:1] == "[" and cell[-1] == "]" else None
    if names is None:
        names = cell.split(None if separator == " " else separator) if separator else [cell]
    return list(filter(None, map(str.strip, names)))


def _as_list(cell: str) -> list[str] | None:
    """A list as JSON or as Python prints it, which is how pandas saves a column of lists."""
    try:
        items = ast.literal_eval(cell) if cell.startswith(("['", '["')) and "'" in cell else decode_json(cell)
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            "".join(items).encode()  # an escape may have made half a surrogate pair
            # Python would join the strings of NumPy's ['a' 'b'] into one.
            return cell[2:-2].split("' '") if len(items) == 1 and "' '" in cell else items
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        pass
    return None
