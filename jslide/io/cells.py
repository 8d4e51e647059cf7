"""From the cells of any table, in a file or in memory, to records."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from jslide.errors import DataError
from jslide.io import values
from jslide.io.labels import LabelCells, flag
from jslide.io.options import ReadOptions
from jslide.io.records import LABEL_LISTS, Columns, Records

Value = TypeVar("Value")

SAMPLE_CELLS = 1000  # that tell how a column writes its labels


class Cells(NamedTuple):
    """A block of rows, by column. A cell is text, a number, a list, or None."""

    columns: Columns
    by_column: dict[str, Sequence[Any]]  # each of `columns.used`
    rows: int
    lines: Sequence[int] | None = None  # the line on which each row starts


def as_records(blocks: Iterable[Cells], options: ReadOptions, name: str) -> Iterator[Records]:
    """Reads each cell as its column requires. A faulty one raises `DataError`, which says where it is."""
    blocks = iter(blocks)
    first, sample = _sample(blocks)
    labels = LabelCells(sample, options, name)
    readers = {column: values.field_reader(kind) for column, kind in options.fields.items()}
    done = 0

    def read(reader: Callable[[Any], Value], column: str) -> Iterator[Value]:
        for row, cell in enumerate(block.by_column[column]):
            try:
                yield reader(cell)
            except values.CellError as error:
                raise _located(f"in {column!r}, {error}", block, row, done, name) from None

    for block in itertools.chain(first, blocks):
        columns = block.columns
        texts = [
            cells if values.are_strings(cells := block.by_column[column]) else read(values.text, column)
            for column in columns.text
        ]
        joined = texts[0] if len(texts) == 1 else map(" ".join, zip(*texts, strict=True))
        records = Records(list(joined) if texts else [""] * block.rows, columns=columns)
        if isinstance(columns.label, str):
            records.labels = labels.all_at_once(block.by_column[columns.label])
            if records.labels is None:
                records.labels = pa.array(list(read(labels, columns.label)), LABEL_LISTS)
        elif columns.label:
            # Named as in the options, so that a file which spells a column otherwise has the same labels.
            flags = zip(*(read(flag, column) for column in columns.label), strict=True)
            names = [list(itertools.compress(options.label_column or (), row)) for row in flags]
            records.labels = pa.array(names, LABEL_LISTS)
        if columns.id is not None:
            records.ids = list(read(values.text if columns.label else values.row_id, columns.id))
        for (key, (reader, kind)), column in zip(readers.items(), columns.fields, strict=False):
            records.fields[key] = pa.array(list(read(reader, column)), kind)
        done += block.rows
        yield records


def _sample(blocks: Iterator[Cells]) -> tuple[Iterator[Cells], list[Any]]:
    """The blocks that were taken, and the first label cells that are not blank."""
    taken, sample = [], list[Any]()
    for block in blocks:
        taken.append(block)
        if not isinstance(block.columns.label, str):
            break
        cells = block.by_column[block.columns.label]
        filled = (cell for cell in cells if (cell.strip() if isinstance(cell, str) else cell is not None))
        sample += itertools.islice(filled, SAMPLE_CELLS - len(sample))
        if len(sample) == SAMPLE_CELLS:
            break
    return iter(taken), sample


def _located(cause: str, block: Cells, row: int, rows_before: int, name: str) -> DataError:
    line = None if block.lines is None else block.lines[row]
    if block.lines is None or block.lines.count(block.lines[row]) > 1:
        cause = f"row {rows_before + row + 1} (from 1), {cause}"
    return DataError(cause, name, line)
