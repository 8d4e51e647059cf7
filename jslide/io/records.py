"""What the readers of texts and tables yield."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

LABEL_LISTS = pa.large_list(pa.large_string())


class Columns(NamedTuple):
    """Names as the file spells them. A format without columns has none."""

    text: tuple[str, ...] = ()
    label: str | tuple[str, ...] | None = None  # several hold labels each, or are 0/1 columns
    id: str | None = None
    fields: tuple[str, ...] = ()  # in the order of `ReadOptions.fields`
    unused: tuple[str, ...] = ()
    delimiter: str | None = None
    verdict: str | None = None  # says whether an annotator accepted the row's labels
    decimal: str | None = None  # the mark that its numbers have kept to
    vocabulary: tuple[str, ...] = ()  # in a table of labels: their synonyms, parents and replacements

    @property
    def used(self) -> tuple[str, ...]:
        others = *as_names(self.id), *as_names(self.verdict), *self.vocabulary
        return *self.text, *as_names(self.label), *self.fields, *others


def as_names(columns: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (columns,) if isinstance(columns, str) else columns or ()


@dataclass
class Records:
    """A block of rows. A reader that is `labelled` gives their labels."""

    texts: list[str] = field(default_factory=list)
    labels: pa.Array | None = None  # of `LABEL_LISTS`, one list a row
    ids: list[str] | None = None
    # By the names in `ReadOptions.fields`: lists of categories, numbers, or vectors. Null where missing.
    fields: dict[str, pa.Array] = field(default_factory=dict)
    columns: Columns = field(default_factory=Columns)
    # Of a table of labels: each of its text and vocabulary columns on its own.
    cells: dict[str, Sequence[str | list[str]]] = field(default_factory=dict)
