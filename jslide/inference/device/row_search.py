"""The search of `row_index` on an accelerator, for many queries. It reads the same postings."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csr_matrix

from jslide.inference.device.batching import bucket
from jslide.inference.row_index import RowIndex, plan_reads
from jslide.io.matrices import make_csr, offsets_of
from jslide.ops.sparse import PAD, take

_MOST_ROWS = 1024
_MOST_CELLS = 1 << 23  # of any one scratch array
SCRATCH_BYTES = 4 << 30  # for the blocks of all threads
_CHUNK = 128  # of each compared row's values, in one turn of a loop
_UNIT = 1 << 29  # partial cosines add up as integers, whose running totals may wrap around without harm


class _Arrays(NamedTuple):
    places: jax.Array  # [postings]
    shares: jax.Array  # [postings]
    starts: jax.Array  # [places]: where the row's values start
    sizes: jax.Array  # [places]
    lengths: jax.Array  # [places]
    features: jax.Array  # [values]
    values: jax.Array  # [values]


class _Queries(NamedTuple):
    """One item for each stored value of a block of queries, and then padding."""

    rows: jax.Array  # `PAD` for padding
    features: jax.Array
    sizes: jax.Array  # what its postings' shares are multiplied by
    factors: jax.Array  # what the root of a row's value is multiplied by
    starts: jax.Array  # of its postings in the index
    slots: jax.Array  # of its postings among those that its query reads
    reads: jax.Array


class DeviceIndex:
    def __init__(self, index: RowIndex, rows: csr_matrix, count: int, budget: int, compared: int) -> None:
        self._index, self._rows, self._words = index, rows.shape[0], -(-rows.shape[1] // 32)
        self._sizes = min(count, budget), budget, min(compared, budget)
        self.block = min(max(_MOST_CELLS // max(budget, self._words, 16 * compared), 1), _MOST_ROWS)
        starts, lengths = rows.indptr[index.order], index.lengths[index.order].astype(np.float32)
        sizes = rows.indptr[index.order + 1] - starts
        arrays = index.places, index.shares, starts, sizes, lengths, rows.indices, rows.data
        self._arrays = _Arrays(*jax.block_until_ready(jax.device_put(arrays)))
        self.nearest_rows(rows[:1])  # compiles once, where each of a pool's threads would

    def nearest_rows(self, queries: csr_matrix) -> csr_matrix:
        """As `row_index.nearest_rows`, for at most `block` queries."""
        queries, starts, reads = plan_reads(self._index, queries, self._sizes[1])
        sizes, ends = np.diff(queries.indptr), offsets_of(reads)
        slots = ends[:-1] - np.repeat(ends[queries.indptr[:-1]], sizes)
        rows = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        factors = queries.data * self._index.weights[queries.indices]
        packed = np.zeros((len(_Queries._fields), bucket(queries.nnz, 128 * self.block)), np.int32)
        packed[0] = PAD
        floats = np.abs(queries.data).view(np.int32), factors.view(np.int32)
        for line, part in zip(packed, (rows, queries.indices, *floats, starts, slots, reads), strict=True):
            line[: queries.nnz] = part
        found = _search(self._arrays, packed, self.block, self._words, *self._sizes)
        places, cosines = (array[: len(sizes)] for array in jax.device_get(found))
        kept = cosines > 0
        return make_csr(
            cosines[kept], self._index.order[places[kept]], offsets_of(kept.sum(axis=1)), self._rows
        )


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5, 6))
def _search(
    arrays: _Arrays, packed: jax.Array, rows: int, words: int, count: int, budget: int, compared: int
) -> tuple[jax.Array, jax.Array]:
    """Places and cosines [rows, count], nearest first. The queries come packed, as one transfer."""
    floats = jax.lax.bitcast_convert_type(packed[2:4], jnp.float32)
    queries = _Queries(packed[0], packed[1], floats[0], floats[1], packed[4], packed[5], packed[6])
    leaders = _leaders(arrays, queries, rows, budget, compared)
    cosines = _cosines(arrays, queries, leaders, words)
    cosines, places = jax.lax.sort((cosines, leaders), num_keys=2, is_stable=False)
    return places[:, ::-1][:, :count], cosines[:, ::-1][:, :count]


def _leaders(arrays: _Arrays, queries: _Queries, rows: int, budget: int, compared: int) -> jax.Array:
    """[rows, compared]: the places whose postings add up to the most, or `PAD`."""
    items, slots = jnp.arange(len(queries.rows), dtype=jnp.int32), jnp.arange(budget, dtype=jnp.int32)[None]
    firsts = jnp.full((rows, budget), -1, jnp.int32)
    firsts = firsts.at[jnp.where(queries.reads > 0, queries.rows, PAD), queries.slots].set(items, mode="drop")
    item = jax.lax.cummax(firsts, axis=1)
    depth = slots - take(queries.slots, item)
    at = jnp.where(depth < take(queries.reads, item), take(queries.starts, item) + depth, PAD)
    parts = jnp.ceil(take(arrays.shares, at) * take(queries.sizes, item) * _UNIT).astype(jnp.int32)
    places, parts = jax.lax.sort((take(arrays.places, at, PAD), parts), num_keys=1, is_stable=False)

    # The parts of one place are now side by side, and the last of them gets their sum.
    is_last = places != jnp.pad(places[:, 1:], ((0, 0), (0, 1)), constant_values=PAD)
    is_first = places != jnp.pad(places[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
    totals, first = jnp.cumsum(parts, axis=1), jax.lax.cummax(jnp.where(is_first, slots, 0), axis=1)
    sums = jnp.where(is_last, totals - jnp.take_along_axis(totals - parts, first, axis=1, mode="clip"), 0)
    sums, places = jax.lax.sort((sums, places), num_keys=2, is_stable=False)
    return jnp.where(sums[:, -compared:] > 0, places[:, -compared:], PAD)


def _cosines(arrays: _Arrays, queries: _Queries, places: jax.Array, words: int) -> jax.Array:
    """Of each query with each of its `places`; 0 at `PAD`."""
    # A query's features as bits, and the first item of each word: counting bits then finds a feature's item.
    cells, one = (queries.rows, queries.features >> 5), jnp.uint32(1)
    items, shape = jnp.arange(len(queries.rows), dtype=jnp.int32), (len(places), words)
    bits = (
        jnp.zeros(shape, jnp.uint32)
        .at[cells]
        .add(one << (queries.features & 31).astype(jnp.uint32), mode="drop")
    )
    firsts = jnp.full(shape, len(items), jnp.int32).at[cells].min(items, mode="drop")
    starts, sizes = take(arrays.starts, places)[..., None], take(arrays.sizes, places)[..., None]

    def add_chunk(chunk: jax.Array, dots: jax.Array) -> jax.Array:
        depth = chunk * _CHUNK + jnp.arange(_CHUNK, dtype=jnp.int32)[None, None]
        at = jnp.where(depth < sizes, starts + depth, 0)
        features, values = take(arrays.features, at), take(arrays.values, at)
        word, first = (
            jnp.take_along_axis(table, (features >> 5).reshape(len(places), -1), axis=1, mode="clip").reshape(
                at.shape
            )
            for table in (bits, firsts)
        )
        bit = one << (features & 31).astype(jnp.uint32)
        factors = take(
            queries.factors, first + jax.lax.population_count(word & (bit - one)).astype(jnp.int32)
        )
        products = factors * jnp.copysign(jnp.sqrt(jnp.abs(values)), values)
        return dots + jnp.where((depth < sizes) & (word & bit != 0), products, 0).sum(axis=2)

    dots = jax.lax.fori_loop(0, -(-sizes.max() // _CHUNK), add_chunk, jnp.zeros(places.shape, jnp.float32))
    return jnp.minimum(dots / take(arrays.lengths, places, 1), 1)
