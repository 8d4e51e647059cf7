"""Top-k without writing the logits: one kernel multiplies and keeps just the maximum of each group of labels.

A row's k best labels lie in its k best groups, so only those groups are scored again.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jslide.ops.label_vectors import LabelVectors, logits_at
from jslide.ops.sparse import PAD
from jslide.ops.top_k import best_of
from jslide.ops.triton.launch import launch, load, power_of_two, span, store, tile_span

_SPARE_GROUPS = 3  # for those that bfloat16 ranks too low
_MOST_SCRATCH = 1 << 27  # numbers: rows go in blocks whose maxima and shortlists stay below this
_SELECT_TILE = 1024  # 32 numbers a thread of one warp, which needs no barrier to find their maximum
_MOST_SELECTED = 128  # past this, a sort beats repeated argmax


class Tiles(NamedTuple):
    """A program takes `group` tiles of `labels` labels. A group is the labels at one position in those tiles.

    So its maximum is an elementwise one, with no traffic between threads.
    """

    rows: int
    labels: int
    depth: int  # of the width
    group: int
    warps: int
    stages: int


def choose_tiles(rows: int, table: jax.Array, k: int) -> Tiles:
    """Each choice keeps shared memory within 96 KB, which every supported GPU has."""
    count, width = table.shape
    # Balances reading count / group maxima against scoring k * group labels again.
    group = power_of_two(math.isqrt(count // (256 * (k + _SPARE_GROUPS))), 8, 256)
    rows, narrow = power_of_two(rows, 16, 128), table.dtype.itemsize == 2
    if width <= 128:  # the queries stay in shared memory
        return Tiles(rows, 64, power_of_two(width, 16), group, warps=4, stages=3 if narrow else 2)
    return Tiles(rows, 128, 64 if narrow else 32, group, warps=8 if rows == 128 else 4, stages=3)


def best_labels(
    queries: jax.Array, vectors: LabelVectors, k: int, labels: int | jax.Array
) -> tuple[jax.Array, jax.Array]:
    table = vectors.table
    rows = queries.shape[0]
    tiles = choose_tiles(rows, table, k)

    def search(queries: jax.Array) -> tuple[jax.Array, jax.Array]:
        maxima = group_maxima(queries, table, vectors.factors, vectors.bias, labels, tiles)
        ids = members(select(None, maxima, k + _SPARE_GROUPS)[0], table.shape[0], tiles)
        return select(ids, logits_at(queries, vectors, ids, labels), k)

    scratch = table.shape[0] // tiles.group + 4 * (k + _SPARE_GROUPS) * tiles.group
    block = max(_MOST_SCRATCH // scratch // tiles.rows, 1) * tiles.rows
    if rows <= block:
        return search(queries)
    blocks = jnp.pad(queries, ((0, -rows % block), (0, 0))).reshape(-1, block, queries.shape[1])
    ids, scores = jax.lax.map(search, blocks)
    return ids.reshape(-1, k)[:rows], scores.reshape(-1, k)[:rows]


def group_maxima(
    queries: jax.Array,
    table: jax.Array,
    factors: jax.Array | None,
    bias: jax.Array | None,
    labels: int | jax.Array,
    tiles: Tiles,
) -> jax.Array:
    """[rows, groups] float32, and -inf for a group with no real label."""
    rows, width = queries.shape
    blocks = pl.cdiv(table.shape[0], tiles.group * tiles.labels)
    shape = (tiles.labels, tiles.rows)

    def kernel(
        queries_ref: Any, table_ref: Any, factors_ref: Any, bias_ref: Any, count_ref: Any, out: Any
    ) -> None:
        row = tile_span(0, tiles.rows)
        first = pl.program_id(1) * (tiles.group * tiles.labels)
        count = count_ref[0]

        def read_queries(columns: jax.Array) -> jax.Array:  # [rows, depth]
            return load(queries_ref, row[:, None], columns[None, :])

        resident = read_queries(span(0, tiles.depth)) if width <= tiles.depth else None

        def product(label: jax.Array, start: jax.Array | int) -> jax.Array:  # [labels, rows]
            columns = span(start, tiles.depth)
            part = load(table_ref, label[:, None], columns[None, :], where=label[:, None] < count)
            # The table is the left operand, which can be rounded in registers.
            right = read_queries(columns) if resident is None else resident
            return jax.lax.dot_general(
                part.astype(jnp.bfloat16), right, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32
            )

        def step(member: jax.Array, best: jax.Array) -> jax.Array:
            label = span(first + member * tiles.labels, tiles.labels)
            # Read first, so that the product hides their wait.
            factor = None if factors_ref is None else load(factors_ref, label, where=label < count)
            shift = 0.0 if bias_ref is None else load(bias_ref, label).astype(jnp.float32)
            if resident is None:
                logits = jax.lax.fori_loop(
                    0,
                    pl.cdiv(width, tiles.depth),
                    lambda part, total: total + product(label, part * tiles.depth),
                    jnp.zeros(shape, jnp.float32),
                )
            else:
                logits = product(label, 0)
            if factor is not None:
                logits *= factor[:, None]
            return jnp.maximum(best, logits + jnp.where(label < count, shift, -jnp.inf)[:, None])

        best = jax.lax.fori_loop(0, tiles.group, step, jnp.full(shape, -jnp.inf, jnp.float32))
        store(out, row[None, :], tile_span(1, tiles.labels)[:, None], value=best)

    out = jax.ShapeDtypeStruct((rows, blocks * tiles.labels), jnp.float32)
    grid = (pl.cdiv(rows, tiles.rows), blocks)  # programs that read the same labels run side by side
    count = jnp.minimum(jnp.asarray(labels, jnp.int32), table.shape[0]).reshape(1)
    call = launch(kernel, "group_maxima", grid, out, warps=tiles.warps, stages=tiles.stages)
    return call(queries.astype(jnp.bfloat16), table, factors, bias, count)


def members(groups: jax.Array, count: int, tiles: Tiles) -> jax.Array:
    """[rows, n * tiles.group]: the labels in each row's n `groups`."""
    first = groups // tiles.labels * (tiles.group * tiles.labels) + groups % tiles.labels
    ids = first[:, :, None] + jnp.arange(tiles.group, dtype=jnp.int32)[None, None] * tiles.labels
    return jnp.where((groups != PAD)[:, :, None] & (ids < count), ids, PAD).reshape(len(groups), -1)


def select(ids: jax.Array | None, scores: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """As `best_of`. Without `ids`, a candidate's id is its column."""
    k = min(k, scores.shape[1])
    if k > _MOST_SELECTED:
        columns = jax.lax.broadcasted_iota(jnp.int32, scores.shape, 1)
        return best_of(columns if ids is None else ids, scores, k)
    return best_distinct(ids, scores, k)


def best_distinct(ids: jax.Array | None, scores: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    while True:
        ids, scores = _best_of_each_tile(ids, scores, k)
        if scores.shape[1] == k:
            return ids, scores


def _best_of_each_tile(ids: jax.Array | None, scores: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    rows, size = scores.shape
    tile, slots = power_of_two(size, 32, max(_SELECT_TILE, power_of_two(2 * k))), power_of_two(k, 32)

    def kernel(ids_ref: Any, scores_ref: Any, ids_out: Any, scores_out: Any) -> None:
        row, column, slot = pl.program_id(0), tile_span(1, tile), span(0, slots)
        ids = column if ids_ref is None else load(ids_ref, row, column, other=PAD)

        def step(rank: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            left, chosen, best = state
            top = jnp.max(left)
            leader = jnp.min(jnp.where(left == top, ids, PAD))
            left = jnp.where(ids == leader, -jnp.inf, left)
            return left, jnp.where(slot == rank, leader, chosen), jnp.where(slot == rank, top, best)

        left = load(scores_ref, row, column, other=-jnp.inf)
        start = left, jnp.full(slots, PAD, jnp.int32), jnp.full(slots, -jnp.inf, jnp.float32)
        _, chosen, best = jax.lax.fori_loop(0, k, step, start)
        chosen = jnp.where(best > -jnp.inf, chosen, PAD)
        store(ids_out, row, pl.program_id(1) * k + slot, value=chosen, where=slot < k)
        store(scores_out, row, pl.program_id(1) * k + slot, value=best, where=slot < k)

    grid = (rows, pl.cdiv(size, tile))
    out = [jax.ShapeDtypeStruct((rows, grid[1] * k), dtype) for dtype in (jnp.int32, jnp.float32)]
    return launch(kernel, "select_best", grid, out, warps=1)(ids, scores)
