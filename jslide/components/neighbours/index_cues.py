"""Cues that are counted from the rows' index. The fixed rule adds them to its votes."""

from __future__ import annotations

import itertools

import numpy as np
from scipy.sparse import csr_matrix

from jslide.components.neighbours.row_index import RowIndex, lists_of
from jslide.io.matrices import RowStack, keep_values, largest, make_csr, offsets_of, rows_at, rows_between
from jslide.io.parallel import ordered_map

_LEAST_CUE = 0.05
_MOST_LABELS = 8  # for each feature
_BLOCK_PAIRS = 1 << 20
_NORM = 8  # a row's features often repeat one another, so their cues add up to little more than the largest


def build_cues(index: RowIndex, labels: csr_matrix, longest: int) -> csr_matrix:
    """[lists, labels]: (n - 1) / (m + 1), where n of a list's m rows have the label.

    Lists past `longest` have none: they cost the most, and the network has rows enough to learn from.
    """
    lists = make_csr(index.shares, index.positions, index.offsets, len(index.order))
    labels, stack = labels[index.order], RowStack()

    def count(span: tuple[int, int]) -> csr_matrix:
        part = rows_between(lists, *span)
        sizes = np.diff(part.indptr)
        useful = (sizes > 1) & (sizes <= longest)
        positions = part.indices[np.repeat(useful, sizes)]
        cues = make_csr(None, positions, offsets_of(sizes * useful), part.shape[1]) @ labels
        cues.data = (cues.data - 1) / np.repeat((sizes + 1).astype(np.float32), np.diff(cues.indptr))
        return largest(keep_values(cues, cues.data >= _LEAST_CUE, cues.shape[1]), _MOST_LABELS)

    step = max(_BLOCK_PAIRS * len(index.order) // max(labels.nnz, len(index.order), 1), 1)
    cuts = np.searchsorted(lists.indptr, np.arange(step, lists.nnz, step)).tolist()
    for block in ordered_map(count, itertools.pairwise(sorted({0, *cuts, lists.shape[0]}))):
        stack.append(block)
    return stack.finish(labels.shape[1])


def strongest_cues(cues: csr_matrix, queries: csr_matrix) -> csr_matrix:
    """[queries, labels], from 0 to 1: a soft maximum over each query's features."""
    own = rows_at(cues, lists_of(queries)).power(_NORM)
    found = make_csr(queries.data != 0, np.arange(queries.nnz), queries.indptr, queries.nnz) @ own
    found.data = np.minimum(found.data ** (1 / _NORM), 1)
    return found
