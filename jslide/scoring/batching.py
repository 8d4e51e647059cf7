"""Rows cut into batches of a few fixed shapes, so that calls of any size share compiled programs."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy.sparse import csr_matrix, issparse

from jslide.io.matrices import row_numbers, row_sizes, rows_between
from jslide.ops.shards import Shards
from jslide.ops.sparse import PAD, SparseRows
from jslide.scoring.arrays import Lists

_CPU_ROWS, _GPU_ROWS = (1, 16, 256), (16, 128, 2048)
_LEAST_CAPACITY = 128
_MOST_SLOTS = 1 << 22  # rows times the capacity of a row, or times the columns of the result
_IN_FLIGHT = 8  # batches queued on the device while the host prepares the next


def rounded(size: int, least: int) -> int:
    """The first of `least` times a power of four that holds `size`."""
    while least < size:
        least *= 4
    return least


def as_lists(part: csr_matrix, rows: int, capacity: int, entries: int) -> Lists:
    offsets = np.pad(part.indptr, (0, rows + 1 - len(part.indptr)), "edge")
    return Lists(offsets, _filled(part.indices, entries, 0), _filled(part.data, entries, 0), capacity)


def as_sparse_rows(part: csr_matrix, rows: int, capacity: int, entries: int) -> SparseRows:
    offsets, values = (lists := as_lists(part, rows, capacity, entries)).offsets, lists.values
    owners = _filled(row_numbers(part).astype(np.int32), entries, rows - 1)
    return SparseRows._make((_filled(part.indices, entries, PAD), values, offsets, owners))


def map_batches(
    function: Callable[[Any], Any],
    inputs: Any,
    shards: Shards,
    columns: int = 0,
    convert: Callable[[csr_matrix, int, int, int], Any] = as_lists,
) -> Any:
    """`function` for all rows of a pytree of arrays and CSR matrices. The results come back to the host.

    The rows that are too long for the largest batch go through smaller and wider ones.
    """
    leaves, tree = jax.tree.flatten(inputs)
    count, sizes = leaves[0].shape[0], _CPU_ROWS if jax.default_backend() == "cpu" else _GPU_ROWS
    lengths = np.max([row_sizes(leaf) for leaf in leaves if issparse(leaf)] or [np.zeros(count, int)], axis=0)
    most = next((size for size in sizes if size >= count), sizes[-1])
    left, order, pending, done = np.arange(count), list[np.ndarray](), deque[tuple[int, Any]](), []

    def collect(keep: int) -> None:
        while len(pending) > keep:
            rows, results = pending.popleft()
            done.append(jax.tree.map(lambda result, rows=rows: np.asarray(result)[:rows], results))

    while len(left):
        fitting = [n for n in sizes if n <= most and n * max(columns, lengths[left].min()) <= _MOST_SLOTS]
        size = max(fitting, default=1)
        is_taken = (lengths[left] * size <= _MOST_SLOTS) | (not fitting)
        own = leaves if is_taken.sum() == count else [leaf[left[is_taken]] for leaf in leaves]
        cuts = [_cutter(leaf, size, convert) for leaf in own]
        for start in range(0, taken := int(is_taken.sum()), size):
            batch = jax.tree.map(shards.put, jax.tree.unflatten(tree, [cut(start) for cut in cuts]))
            pending.append((min(size, taken - start), jax.copy_to_host_async(function(batch))))
            collect(_IN_FLIGHT if shards.can_queue else 0)
        order, left = [*order, left[is_taken]], left[~is_taken]
    collect(0)
    back = np.concatenate(order).argsort() if len(order) > 1 else slice(None)
    return jax.tree.map(lambda *parts: np.concatenate(parts)[back], *done)


def _cutter(
    leaf: Any, size: int, convert: Callable[[csr_matrix, int, int, int], Any]
) -> Callable[[int], Any]:
    """What gives the batch of `size` rows from a start. All of its batches have one shape."""
    if not issparse(leaf):
        return lambda start: _filled(leaf[start : start + size], size, 0)
    capacity = rounded(int(row_sizes(leaf).max()), _LEAST_CAPACITY)
    totals = np.diff(np.append(leaf.indptr[:-1:size], leaf.indptr[-1]))
    entries = rounded(int(totals.max()), max(size * _LEAST_CAPACITY, min(size * capacity, 1 << 16)))
    return lambda start: convert(rows_between(leaf, start, start + size), size, capacity, entries)


def _filled(array: np.ndarray, size: int, fill: int) -> np.ndarray:
    result = np.full((size, *array.shape[1:]), fill, array.dtype)
    result[: len(array)] = array
    return result
