"""Answers that are ancestors of labels, and how well each level of a hierarchy is predicted."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from jslide.data.hierarchy import Hierarchy
from jslide.io.matrices import column_counts, holds, keep_values, largest, row_numbers, row_sizes
from jslide.metrics import percent
from jslide.scoring.arrays import Array


def allowed(rolled: csr_matrix, banned: csr_matrix | None, only: Array | None) -> csr_matrix:
    is_kept = np.ones(rolled.nnz, bool) if only is None else np.isin(rolled.indices, only)
    if banned is not None:
        is_kept &= ~_is_in(rolled, banned)
    return keep_values(rolled, is_kept, rolled.shape[1])


def most_probable(rolled: csr_matrix, k: int) -> tuple[Array, Array]:
    """Each row's best `k` and their probabilities, and then -1 at 0."""
    best = largest(rolled, k)
    is_filled = np.arange(k) < row_sizes(best)[:, None]
    ids, probabilities = np.full(is_filled.shape, -1, np.int32), np.zeros(is_filled.shape, np.float32)
    ids[is_filled], probabilities[is_filled] = best.indices, best.data
    return ids, probabilities


def least_for(precision: float | None) -> float:
    """The threshold of parents. Probabilities that lie evenly between it and 1 have this mean."""
    return 2 * precision - 1 if precision else 0.0


def deepest_sure(hierarchy: Hierarchy, rolled: csr_matrix, thresholds: Array) -> tuple[Array, Array]:
    """For each row, the deepest parent that reaches its threshold, and its probability; or -1 and 0."""
    is_sure = hierarchy.is_parent[rolled.indices] & (rolled.data >= thresholds[rolled.indices])
    sure = keep_values(rolled, is_sure, rolled.shape[1])
    order = np.lexsort((sure.data, hierarchy.levels[sure.indices], row_numbers(sure)))
    last = order[sure.indptr[1:][is_filled := row_sizes(sure) > 0] - 1]
    ids, probabilities = np.full(len(is_filled), -1, np.int32), np.zeros(len(is_filled), np.float32)
    ids[is_filled], probabilities[is_filled] = sure.indices[last], sure.data[last]
    return ids, probabilities


class LevelTotals:
    """Adds up over blocks of rows. A label is true if it is a true label's ancestor, or that label itself.

    With one label a row, a row selects the best label of each level that it has. Otherwise it selects those
    that reach `threshold`. A row that has none of those may get a parent that reaches `parent_threshold`.
    """

    def __init__(
        self, hierarchy: Hierarchy, is_single: bool, threshold: float, parent_threshold: float
    ) -> None:
        self._hierarchy, self._is_single = hierarchy, is_single
        self._threshold, self._parent_threshold = threshold, parent_threshold
        self._depth = int(hierarchy.levels.max()) + 1
        self._true, self._selected, self._right = np.zeros((3, len(hierarchy.levels)), np.int64)
        self._rows, self._hits = np.zeros((2, self._depth), np.int64)
        self._answers = np.zeros((2, 3), np.int64)  # without parents and from them: rows, labels, right ones
        self._all_rows = 0

    def add(self, ids: Array, probabilities: Array, labels: csr_matrix) -> None:
        hierarchy, depth = self._hierarchy, self._depth
        true, rolled = (
            hierarchy.with_ancestors(labels),
            hierarchy.rolled_up(ids, probabilities, self._is_single),
        )
        cells, true_cells = (
            row_numbers(each) * depth + hierarchy.levels[each.indices] for each in (rolled, true)
        )
        order, is_best = np.lexsort((-rolled.data, cells)), np.zeros(rolled.nnz, bool)
        is_best[order] = (np.diff(cells[order], prepend=-1) != 0) & np.isin(cells[order], true_cells)
        is_right, is_selected = (
            _is_in(rolled, true),
            is_best if self._is_single else rolled.data >= self._threshold,
        )
        self._rows += np.bincount(np.unique(true_cells) % depth, minlength=depth)
        self._hits += np.bincount(cells[is_best & is_right] % depth, minlength=depth)
        self._true += column_counts(true)
        np.add.at(self._selected, rolled.indices[is_selected], 1)
        np.add.at(self._right, rolled.indices[is_selected & is_right], 1)

        passes = (ids >= 0) & (probabilities >= self._threshold)
        parents = deepest_sure(hierarchy, rolled, np.broadcast_to(self._parent_threshold, rolled.shape[1]))[0]
        falls_back = (parents >= 0) & ~passes.any(axis=1)
        self._answers += [
            [passes.any(axis=1).sum(), passes.sum(), (passes & holds(labels, ids)).sum()],
            [falls_back.sum(), falls_back.sum(), (falls_back & holds(true, parents[:, None])[:, 0]).sum()],
        ]
        self._all_rows += len(ids)

    def result(self) -> dict[str, Any]:
        rows, labels, right = self._answers.sum(axis=0)
        return {
            "answered": percent(self._answers[0, 0], self._all_rows),
            "with_parents": {"answered": percent(rows, self._all_rows), "precision": percent(right, labels)},
            "by_level": {str(level): self._scores(level) for level in np.flatnonzero(self._rows).tolist()},
        }

    def _scores(self, level: int) -> dict[str, float]:
        is_own = self._hierarchy.levels == level
        true, selected, right = self._true[is_own], self._selected[is_own], self._right[is_own]
        return {
            "rows": int(self._rows[level]),
            "p@1": percent(self._hits[level], self._rows[level]),
            "micro_f1": percent(2 * right.sum(), true.sum() + selected.sum()),
            "weighted_f1": percent(true @ (2 * right / np.maximum(true + selected, 1)), true.sum()),
        }


def _is_in(matrix: csr_matrix, other: csr_matrix) -> Array:
    """For each value that `matrix` stores, whether `other` stores one there."""
    own, others = ((row_numbers(each) << 32) + each.indices for each in (matrix, other))
    return np.isin(own, others)
