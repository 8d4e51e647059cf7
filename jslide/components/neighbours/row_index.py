"""An inverted index that finds a row's nearest rows by cosine, in bounded time.

A cosine is taken of the signed square roots of the values, each times its feature's weight.
Each feature has two lists of postings, for the rows where it is positive and negative, largest share first.
A query reads the heads of its lists, up to a budget, and the rows that lead by then are compared in full.
A query's answer does not depend on which others it is asked with.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_matrix

from jslide.data.batches import network_inputs
from jslide.io.matrices import largest, make_csr, offsets_of, row_numbers, rows_at, rows_between, spans
from jslide.io.parallel import ordered_map
from jslide.scoring.arrays import Lists
from jslide.storage.trees import Stored

_BLOCK_VALUES = 1 << 20
_SHARE_BITS = 16  # of a posting's value, which only picks the rows to compare
_FRACTIONS = 1 << 24
_ROUNDS = 4  # in which what short lists leave of the budget is handed to the others


@dataclass(frozen=True, eq=False)
class RowIndex(Stored):
    """Postings name a row by its position in a fixed shuffle, so ties favour neither end of a file."""

    weights: np.ndarray  # [features] float32, at most 1
    order: np.ndarray  # [positions] int32: the row at each position
    lengths: np.ndarray  # [rows] float64: each weighted row's Euclidean length
    offsets: np.ndarray  # [2 * features + 1] int32: where each list starts
    positions: np.ndarray  # [postings] int32
    shares: np.ndarray  # [postings] float32: the weighted value's size over its row's length

    def check(self) -> None:
        (postings := Lists(self.offsets, self.positions, self.shares, 0)).check()
        postings.matrix(len(self.order))
        if len(postings) != 2 * len(self.weights) or self.order.max(initial=-1) >= len(self.lengths):
            raise ValueError("the kept rows and their index do not fit each other")

    def with_features(self, count: int) -> RowIndex:
        more = count - len(self.weights)
        weights = np.pad(self.weights, (0, more), "maximum")
        offsets = np.pad(self.offsets, (0, 2 * more), "edge")
        return replace(self, weights=weights, offsets=offsets)


def build_index(rows: csr_matrix, weights: np.ndarray, budget: int) -> RowIndex:
    """A list stops at `budget`, since no query could read the rest."""
    count, lists = rows.shape[0], 2 * rows.shape[1]
    order = np.random.default_rng(0).permutation(count).astype(np.int32)
    place_of, lengths = np.zeros(count, np.uint64), np.zeros(count, np.float64)
    place_of[order] = np.arange(len(order))
    # One sort of [list | share, inverted | place] puts every list in order.
    place_bits = len(order).bit_length()
    share_bits = min(_SHARE_BITS, 64 - place_bits - lists.bit_length())
    top, keys = (1 << share_bits) - 1, np.empty(rows.nnz, np.uint64)

    def write_keys(span: tuple[int, int]) -> None:
        part, own = _weighted(rows_between(rows, *span), weights), slice(*span)
        sizes, key = np.diff(part.indptr), keys[rows.indptr[span[0]] : rows.indptr[span[1]]]
        lengths[own] = np.sqrt(_row_sums(np.square(part.data, dtype=np.float64), part.indptr))
        shares = np.abs(part.data) * np.repeat(top / np.where(lengths[own] > 0, lengths[own], 1), sizes)
        key[:] = np.where(part.data != 0, lists_of(part), lists)
        key <<= share_bits
        key |= np.maximum(top - shares, 0).astype(np.uint64)
        key <<= place_bits
        key |= np.repeat(place_of[own], sizes)

    cuts = np.searchsorted(rows.indptr, np.arange(_BLOCK_VALUES, rows.nnz, _BLOCK_VALUES)).tolist()
    list(ordered_map(write_keys, itertools.pairwise([0, *cuts, count])))
    keys.sort()
    starts = np.searchsorted(keys, np.arange(lists + 1, dtype=np.uint64) << (share_bits + place_bits))
    offsets = offsets_of(np.minimum(np.diff(starts), budget))
    positions, shares = np.empty(offsets[-1], np.int32), np.empty(offsets[-1], np.float32)

    def write_postings(span: tuple[int, int]) -> None:
        own, bounds = slice(*span), offsets[span[0] : span[1] + 1]
        kept = keys[np.arange(bounds[0], bounds[-1]) + np.repeat(starts[own] - offsets[own], np.diff(bounds))]
        positions[bounds[0] : bounds[-1]] = kept & ((1 << place_bits) - 1)
        shares[bounds[0] : bounds[-1]] = (top + 1 - (kept >> place_bits & top)) / (top + 1)

    cuts = np.searchsorted(offsets, np.arange(_BLOCK_VALUES, offsets[-1], _BLOCK_VALUES)).tolist()
    list(ordered_map(write_postings, itertools.pairwise([0, *cuts, lists])))
    return RowIndex(weights, order, lengths, offsets.astype(np.int32), positions, shares)


def nearest_rows(
    index: RowIndex, rows: csr_matrix, queries: csr_matrix, count: int, budget: int, compared: int
) -> csr_matrix:
    """[queries, rows]: the positive cosines of up to `count` rows for each query, stored nearest first."""
    queries, starts, reads = _plan_reads(index, queries, budget)
    nearest = largest(_partial_cosines(index, queries, starts, reads), compared, ordered=False)
    found = index.order[nearest.indices]
    cosines = _cosines(index, queries, rows, found, nearest.indptr)
    best = largest(make_csr(cosines, nearest.indices, nearest.indptr, len(index.order)), count)
    return make_csr(best.data, index.order[best.indices], best.indptr, rows.shape[0])


def _plan_reads(
    index: RowIndex, queries: csr_matrix, budget: int
) -> tuple[csr_matrix, np.ndarray, np.ndarray]:
    """The queries weighted and of length 1; and for each value, its first posting and how many to read."""
    queries = network_inputs(_weighted(queries, index.weights), power=1, normalize=True)
    lists = lists_of(queries)
    starts = index.offsets[lists]
    return queries, starts, _share_out(budget, queries, index.offsets[lists + 1] - starts)


def _partial_cosines(
    index: RowIndex, queries: csr_matrix, starts: np.ndarray, reads: np.ndarray
) -> csr_matrix:
    """[queries, positions]: what the postings that each query reads add up to."""
    at, ends = spans(starts, reads)
    shares, positions = index.shares.take(at), index.positions.take(at)
    count, width = queries.shape[0], len(index.order)
    if count * width > _BLOCK_VALUES // 8:
        heads = make_csr(shares, positions, ends, width)
        return make_csr(np.abs(queries.data), np.arange(queries.nnz), queries.indptr, queries.nnz) @ heads
    # The same product, where setting up SciPy's would take longer than adding into a dense array.
    sums, firsts = np.zeros(count * width, np.float32), np.arange(count + 1) * width
    own = firsts[row_numbers(queries)].repeat(reads)
    np.add.at(sums, own + positions, np.abs(queries.data).repeat(reads) * shares)
    (cells,) = (sums > 0).nonzero()
    return make_csr(sums[cells], cells.astype(np.int32) % width, cells.searchsorted(firsts), width)


def _share_out(budget: int, queries: csr_matrix, available: np.ndarray) -> np.ndarray:
    """The postings to read for each value: `budget` a query at most."""
    rows, count = row_numbers(queries), queries.shape[0]
    fits = np.bincount(rows, available, count) <= budget
    if fits.all():
        return available
    claims = np.square(queries.data, dtype=np.float64)
    claims *= np.square(claims)  # the sixth power, so that the heaviest features get most of the budget
    whole = available == 0
    for _ in range(_ROUNDS):
        left = budget - np.bincount(rows, available * whole, count)
        rates = left / np.maximum(np.bincount(rows, claims * ~whole, count), 1e-100)
        reads = np.where(whole, available, np.minimum(claims * rates[rows], available))
        whole = reads >= available
    # Fractions are carried along a row, in integers so that no other row affects the rounding.
    totals = offsets_of((np.where(fits[rows], available, reads) * _FRACTIONS).astype(np.int64))
    before = totals[queries.indptr[rows]]
    return (totals[1:] - before) // _FRACTIONS - (totals[:-1] - before) // _FRACTIONS


def _query_values(queries: csr_matrix, rows: csr_matrix, offsets: np.ndarray) -> np.ndarray:
    """For each stored value of `rows`, its query's in that column. A query's rows start at its offset."""
    if queries.shape[0] == 1:
        dense = np.zeros(queries.shape[1], np.float32)
        dense[queries.indices] = queries.data
        return dense.take(rows.indices)
    # The queries are made dense over just the features that they use. Column 0 stands for all the others.
    used, own = np.unique(queries.indices, return_inverse=True)
    if (count := queries.shape[0]) * len(used) > 8 * _BLOCK_VALUES:
        halves = (0, count // 2), (count // 2, count)
        parts = (
            (
                rows_between(queries, a, b),
                rows_between(rows, offsets[a], offsets[b]),
                offsets[a : b + 1] - offsets[a],
            )
            for a, b in halves
        )
        return np.concatenate([_query_values(*part) for part in parts])
    columns, width = np.zeros(queries.shape[1], np.int32), len(used) + 1
    columns[used] = np.arange(1, width)
    firsts = np.arange(count, dtype=np.int32) * width
    dense = np.zeros(count * width, np.float32)
    dense[np.repeat(firsts, np.diff(queries.indptr)) + own + 1] = queries.data
    cells = columns.take(rows.indices)
    cells += np.repeat(firsts, np.diff(rows.indptr[offsets]))
    return dense.take(cells)


def _cosines(
    index: RowIndex, queries: csr_matrix, rows: csr_matrix, found: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Of each query with its rows among `found`. All may find one long row, so few are copied at once."""
    totals = offsets_of(rows.indptr[found + 1] - rows.indptr[found])[offsets]
    cuts = {0, *totals.searchsorted(np.arange(0, totals[-1], _BLOCK_VALUES)).tolist(), len(totals) - 1}
    weighted = make_csr(
        queries.data * index.weights[queries.indices], queries.indices, queries.indptr, queries.shape[1]
    )
    dots = np.empty(len(found), np.float32)
    for start, stop in itertools.pairwise(sorted(cuts)):
        own = slice(offsets[start], offsets[stop])
        part, asking = rows_at(rows, found[own]), rows_between(weighted, start, stop)
        factors = _query_values(asking, part, offsets[start : stop + 1] - own.start)
        roots = make_csr(_roots(part.data), np.arange(part.nnz, dtype=np.int32), part.indptr, part.nnz)
        dots[own] = roots @ factors
    return np.minimum(dots / index.lengths[found], 1)


def _weighted(matrix: csr_matrix, weights: np.ndarray) -> csr_matrix:
    return make_csr(
        _roots(matrix.data) * weights[matrix.indices], matrix.indices, matrix.indptr, matrix.shape[1]
    )


def _roots(values: np.ndarray) -> np.ndarray:
    roots = np.abs(values)
    return np.copysign(np.sqrt(roots, out=roots), values, out=roots)


def lists_of(matrix: csr_matrix) -> np.ndarray:
    """The list of postings that each stored value belongs to."""
    return 2 * matrix.indices.astype(np.int64) + (matrix.data < 0)


def _row_sums(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    sums, filled = np.zeros(len(offsets) - 1), offsets[:-1] < offsets[1:]
    sums[filled] = np.add.reduceat(values, offsets[:-1][filled], dtype=np.float64)
    return sums
