"""Rows cut into batches of a few fixed shapes, so that calls of any size share compiled programs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from jslide.data.batches import network_inputs
from jslide.io.matrices import rows_between
from jslide.ops.sparse import PAD, SparseRows

_LEAST_ROW_ENTRIES = 128
_MOST_ROW_ENTRIES = 2048  # as a batch's mean: longer rows close it early


class Batch(NamedTuple):
    start: int
    stop: int
    rows: SparseRows  # on the host, with empty rows after the real ones


def bucket(size: int, least: int) -> int:
    """The first of `least` times a power of four that holds `size`."""
    while least < size:
        least *= 4
    return least


def batches(features: csr_matrix, sizes: Sequence[int], power: float, normalize: bool) -> Iterator[Batch]:
    """Every batch has the first of `sizes` that holds all rows, or else the last."""
    count, offsets = features.shape[0], features.indptr.astype(np.int64)
    size = next((size for size in sizes if size >= count), sizes[-1])
    totals = np.diff(np.append(offsets[:-1:size], offsets[-1]))
    usual = bucket(min(int(totals.max(initial=0)), size * _MOST_ROW_ENTRIES), size * _LEAST_ROW_ENTRIES)
    start = 0
    while start < count:
        fitting = int(np.searchsorted(offsets, offsets[start] + usual, side="right")) - 1
        stop = max(min(start + size, fitting), start + 1)
        part = network_inputs(rows_between(features, start, stop), power, normalize)
        yield Batch(start, stop, _padded(part, size, bucket(part.nnz, usual)))
        start = stop


def _padded(part: csr_matrix, size: int, capacity: int) -> SparseRows:
    count, used = part.shape[0], part.nnz
    ids, values = np.full(capacity, PAD, np.int32), np.zeros(capacity, np.float32)
    offsets, rows = np.full(size + 1, used, np.int32), np.full(capacity, size - 1, np.int32)
    ids[:used], values[:used], offsets[: count + 1] = part.indices, part.data, part.indptr
    rows[:used] = np.repeat(np.arange(count, dtype=np.int32), np.diff(part.indptr))
    return SparseRows(ids, values, offsets, rows)  # type: ignore[arg-type]
