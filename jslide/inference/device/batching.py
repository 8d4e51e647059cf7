"""Rows cut into batches of a few fixed shapes, so that calls of any size share compiled programs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.sparse import csr_matrix, issparse

from jslide.io.matrices import rows_between
from jslide.ops.sparse import PAD, SparseRows

_LEAST_ROW_ENTRIES = 128
_MOST_ROW_ENTRIES = 2048  # as a batch's mean: longer rows close it early


class Batch(NamedTuple):
    start: int
    stop: int
    inputs: Any  # on the host, with empty rows after the real ones


def bucket(size: int, least: int) -> int:
    """The first of `least` times a power of four that holds `size`."""
    while least < size:
        least *= 4
    return least


def batches(inputs: Any, sizes: Sequence[int]) -> Iterator[Batch]:
    """Cuts a pytree of CSR matrices and arrays. The size is the first of `sizes` to hold all, or the last."""
    leaves = jax.tree.leaves(inputs)
    count = leaves[0].shape[0]
    offsets = sum((leaf.indptr for leaf in leaves if issparse(leaf)), np.zeros(count + 1, np.int64))
    size = next((size for size in sizes if size >= count), sizes[-1])
    totals = np.diff(np.append(offsets[:-1:size], offsets[-1]))
    usual = bucket(min(int(totals.max(initial=0)), size * _MOST_ROW_ENTRIES), size * _LEAST_ROW_ENTRIES)

    def cut(leaf: Any) -> Any:
        if not issparse(leaf):
            return np.pad(leaf[start:stop], [(0, size - stop + start)] + [(0, 0)] * (leaf.ndim - 1))
        part = rows_between(leaf, start, stop)
        return padded(part, size, bucket(part.nnz, usual))

    start = 0
    while start < count:
        fitting = int(np.searchsorted(offsets, offsets[start] + usual, side="right")) - 1
        stop = max(min(start + size, fitting), start + 1)
        yield Batch(start, stop, jax.tree.map(cut, inputs))
        start = stop


def padded(part: csr_matrix, size: int, capacity: int) -> SparseRows:
    count, used = part.shape[0], part.nnz
    ids, values = np.full(capacity, PAD, np.int32), np.zeros(capacity, np.float32)
    offsets, rows = np.full(size + 1, used, np.int32), np.full(capacity, size - 1, np.int32)
    ids[:used], values[:used], offsets[: count + 1] = part.indices, part.data, part.indptr
    rows[:used] = np.repeat(np.arange(count, dtype=np.int32), np.diff(part.indptr))
    return SparseRows(ids, values, offsets, rows)  # type: ignore[arg-type]
