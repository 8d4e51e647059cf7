"""Labels that one feature gives away, as a rare word does that names them."""

from __future__ import annotations

import itertools

import numpy as np
from scipy.sparse import csr_matrix

from jslide.inference.row_index import RowIndex, largest, lists_of
from jslide.inference.tally import Tally
from jslide.io.matrices import (
    RowStack,
    keep_values,
    make_csr,
    offsets_of,
    row_numbers,
    row_sizes,
    rows_at,
    rows_between,
)
from jslide.io.parallel import ordered_map

_LEAST_CUE = 0.05
_MOST_LABELS = 8  # for each feature
_BLOCK_PAIRS = 1 << 20
_NORM = 8  # a row's features often repeat one another, so their cues add up to little more than the largest


def build_cues(index: RowIndex, labels: csr_matrix, longest: int) -> csr_matrix:
    """[lists, labels]: (n - 1) / (m + 1), where n of a list's m rows have the label.

    Lists past `longest` have none: they cost the most, and the network has rows enough to learn from.
    """
    lists = make_csr(index.shares, index.places, index.offsets, len(index.order))
    labels, stack = labels[index.order], RowStack()

    def count(span: tuple[int, int]) -> csr_matrix:
        part = rows_between(lists, *span)
        sizes = np.diff(part.indptr)
        useful = (sizes > 1) & (sizes <= longest)
        places = part.indices[np.repeat(useful, sizes)]
        cues = make_csr(None, places, offsets_of(sizes * useful), part.shape[1]) @ labels
        cues.data = (cues.data - 1) / np.repeat((sizes + 1).astype(np.float32), np.diff(cues.indptr))
        return largest(keep_values(cues, cues.data >= _LEAST_CUE, cues.shape[1]), _MOST_LABELS)

    step = max(_BLOCK_PAIRS * len(index.order) // max(labels.nnz, len(index.order), 1), 1)
    cuts = np.searchsorted(lists.indptr, np.arange(step, lists.nnz, step)).tolist()
    for block in ordered_map(count, itertools.pairwise(sorted({0, *cuts, lists.shape[0]}))):
        stack.append(block)
    return stack.finish(labels.shape[1])


def strongest_cues(cues: csr_matrix, queries: csr_matrix) -> Tally:
    """From 0 to 1: a soft maximum over each query's features."""
    own = rows_at(cues, lists_of(queries)[present := queries.data != 0])
    found = Tally.of(row_numbers(queries)[present].repeat(row_sizes(own)), own.indices, own.data**_NORM)
    return found._replace(sums=np.minimum(found.sums ** (1 / _NORM), 1))
