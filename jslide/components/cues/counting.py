"""Counts which terms and labels occur together. Copies of a row count once."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from jslide.data.dataset import Dataset
from jslide.io.matrices import keep_values, make_csr, offsets_of, row_sizes, rows_between, stacked
from jslide.io.parallel import map_blocks

_BLOCK_PRODUCTS = 1 << 21
_TINY = np.float32(1e-15)  # a product of two is not yet 0, which SciPy would leave out


class Distinct(NamedTuple):
    rows: np.ndarray  # the first of each set of copies
    weights: np.ndarray  # [rows] float32, with a mean of 1: that of the heaviest copy
    labels: csr_matrix  # [rows, labels]: the share of the copies' weight that has each label

    @classmethod
    def of(cls, data: Dataset, copies: np.ndarray) -> Distinct:
        _, rows, groups = np.unique(copies, return_index=True, return_inverse=True)
        given = np.ones(len(groups)) if data.weights is None else data.weights
        weights, shares = np.zeros(len(rows)), np.maximum(given / np.bincount(groups, given)[groups], _TINY)
        np.maximum.at(weights, groups, given)
        members = make_csr(shares, groups, np.arange(len(groups) + 1), len(rows)).T.tocsr()
        return cls(rows, (weights / weights.mean()).astype(np.float32), members @ data.labels)


def together(labels: csr_matrix, weights: np.ndarray, terms: csr_matrix) -> csr_matrix:
    """[labels, terms]: the weight of the rows that have both, less one such row's mean.

    So what only one row has is left out.
    """
    marks = terms if (terms.data == 1).all() else marks_of(terms)
    by_label = labels.T.tocsr()
    by_label.data = np.maximum(by_label.data * weights[by_label.indices], _TINY)

    def count(span: tuple[int, int]) -> csr_matrix:
        part = rows_between(by_label, *span)
        counts = marks_of(part) @ marks
        sums = counts if marks is terms and (part.data == 1).all() else part @ terms  # in the same order
        (shared,) = (counts.data > 1).nonzero()
        values = sums.data[shared] * (1 - 1 / counts.data[shared])
        return make_csr(values, counts.indices[shared], shared.searchsorted(counts.indptr), terms.shape[1])

    products = offsets_of(row_sizes(terms)[by_label.indices])[by_label.indptr]
    cuts = products.searchsorted(np.arange(0, products[-1], _BLOCK_PRODUCTS)).tolist()
    return stacked(map_blocks(count, list(itertools.pairwise(sorted({0, *cuts, by_label.shape[0]})))))


def marks_of(matrix: csr_matrix) -> csr_matrix:
    return make_csr(None, matrix.indices, matrix.indptr, matrix.shape[1])


def scaled(
    matrix: csr_matrix, rows: np.ndarray | None = None, columns: np.ndarray | None = None
) -> csr_matrix:
    values = matrix.data if rows is None else matrix.data * rows.repeat(row_sizes(matrix))
    values = values if columns is None else values * columns.take(matrix.indices)
    return make_csr(values, matrix.indices, matrix.indptr, matrix.shape[1])


def at_least(matrix: csr_matrix, least: float) -> csr_matrix:
    is_kept = matrix.data >= least
    return matrix if is_kept.all() else keep_values(matrix, is_kept, matrix.shape[1])
