"""The padded gather-dot and its two gradients.

Rows are the first axis of each grid, so the programs that run together hold the same slots of different
rows. Where each row's ids are sorted, they then share a narrow band of the table, which stays in L2.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jslide.ops.sparse import PAD
from jslide.ops.triton.launch import atomic_add, launch, load, power_of_two, span, store, tile_span

_COLUMNS = 128  # a warp reads 512 bytes of a row at once
_READ_SLOTS = 32  # with 4 warps, 32 values a thread
_ADD_SLOTS = 16  # an atomic needs more registers than a load
_SUM_TILES = 4  # tiles that a program of the hidden gradient adds up, which shrinks its output as much
_WARPS = 4


def dots(hidden: jax.Array, table: jax.Array, ids: jax.Array) -> jax.Array:
    tile_width, column_tiles = _column_tiles(hidden.shape[1])

    def kernel(
        hidden_ref: Any,  # [rows, width]
        table_ref: Any,  # [labels, width]
        ids_ref: Any,  # [rows, slots]
        dots_ref: Any,  # [rows, slots]
    ) -> None:
        row, slots = pl.program_id(0), tile_span(1, _READ_SLOTS)
        labels = _load_row(ids_ref, row, slots, PAD)

        def add_columns(tile: jax.Array, total: jax.Array) -> jax.Array:
            columns = span(tile * tile_width, tile_width)
            vectors = load(table_ref, labels[:, None], columns[None, :]).astype(jnp.float32)
            return total + (vectors * _load_row(hidden_ref, row, columns)[None, :]).sum(axis=1)

        tiles = _unless_empty(labels, column_tiles)
        total = jax.lax.fori_loop(0, tiles, add_columns, jnp.zeros(_READ_SLOTS, jnp.float32))
        store(dots_ref, jnp.full_like(slots, row), slots, value=jnp.where(labels == PAD, 0.0, total))

    grid = ids.shape[0], pl.cdiv(ids.shape[1], _READ_SLOTS)
    out = jax.ShapeDtypeStruct(ids.shape, jnp.float32)
    return launch(kernel, "gather_dot", grid, out, warps=_WARPS)(hidden, table, ids)


def grads(
    grad: jax.Array, hidden: jax.Array, table: jax.Array, ids: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return _hidden_grad(grad, table, ids), _table_grad(grad, hidden, ids, len(table))


def _hidden_grad(grad: jax.Array, table: jax.Array, ids: jax.Array) -> jax.Array:
    """`grad` must be 0 beside `PAD`."""
    tile_width, column_tiles = _column_tiles(table.shape[1])
    part_slots = _READ_SLOTS * _SUM_TILES
    parts = pl.cdiv(ids.shape[1], part_slots)

    def kernel(
        grad_ref: Any,  # [rows, slots]
        table_ref: Any,  # [labels, width]
        ids_ref: Any,  # [rows, slots]
        sums_ref: Any,  # [parts * rows, width]
    ) -> None:
        row, part, columns = pl.program_id(0), pl.program_id(1), tile_span(2, tile_width)

        def add_slots(tile: jax.Array, total: jax.Array) -> jax.Array:
            slots = span(part * part_slots + tile * _READ_SLOTS, _READ_SLOTS)
            vectors = load(table_ref, _load_row(ids_ref, row, slots, PAD)[:, None], columns[None, :])
            return total + vectors.astype(jnp.float32) * _load_row(grad_ref, row, slots)[:, None]

        tiles = _unless_empty(_load_row(ids_ref, row, tile_span(1, part_slots), PAD), _SUM_TILES)
        total = jax.lax.fori_loop(0, tiles, add_slots, jnp.zeros((_READ_SLOTS, tile_width), jnp.float32))
        store(sums_ref, jnp.full_like(columns, part * ids.shape[0] + row), columns, value=total.sum(axis=0))

    out = jax.ShapeDtypeStruct((parts * ids.shape[0], table.shape[1]), jnp.float32)
    call = launch(kernel, "gather_dot_hidden_grad", (ids.shape[0], parts, column_tiles), out, warps=_WARPS)
    return call(grad, table, ids).reshape(parts, ids.shape[0], -1).sum(axis=0)


def _table_grad(grad: jax.Array, hidden: jax.Array, ids: jax.Array, labels: int) -> jax.Array:
    tile_width, column_tiles = _column_tiles(hidden.shape[1])

    def kernel(
        grad_ref: Any,  # [rows, slots]
        hidden_ref: Any,  # [rows, width]
        ids_ref: Any,  # [rows, slots]
        _zeros_ref: Any,
        sums_ref: Any,  # [labels, width]
    ) -> None:
        row, slots = pl.program_id(0), tile_span(1, _ADD_SLOTS)
        targets = _load_row(ids_ref, row, slots, PAD)
        weights = _load_row(grad_ref, row, slots)

        def add_columns(tile: jax.Array, _: None) -> None:
            columns = span(tile * tile_width, tile_width)
            products = weights[:, None] * _load_row(hidden_ref, row, columns)[None, :]
            atomic_add(sums_ref, targets[:, None], columns[None, :], value=products)

        jax.lax.fori_loop(0, _unless_empty(targets, column_tiles), add_columns, None)

    zeros = jnp.zeros((labels, hidden.shape[1]), jnp.float32)
    grid = ids.shape[0], pl.cdiv(ids.shape[1], _ADD_SLOTS)
    out = jax.ShapeDtypeStruct(zeros.shape, zeros.dtype)
    call = launch(kernel, "gather_dot_table_grad", grid, out, warps=_WARPS, aliases={3: 0})
    return call(grad, hidden, ids, zeros)


def _unless_empty(ids: jax.Array, trips: int) -> jax.Array:
    """A loop's trip count: 0 if all `ids` are `PAD`."""
    # Triton's lowering gives a scalar `jnp.where` between Python numbers the type of its condition.
    return jnp.where(ids.min() == PAD, jnp.int32(0), jnp.int32(trips))


def _column_tiles(width: int) -> tuple[int, int]:
    tile_width = power_of_two(width, least=16, most=_COLUMNS)
    return tile_width, pl.cdiv(width, tile_width)


def _load_row(ref: Any, row: jax.Array, columns: jax.Array, other: int = 0) -> jax.Array:
    return load(ref, jnp.full_like(columns, row), columns, other=other)
