"""Kernels whose programs each hold a few whole rows."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jslide.ops.gather import inverse_lengths
from jslide.ops.sparse import PAD
from jslide.ops.triton.launch import launch, load, power_of_two, span, store, tile_span

_CELLS = 2048  # 16 values a thread: enough loads in flight, and few registers


def row_tile(width: int) -> tuple[int, int]:
    """The rows of a tile that holds them whole, and its warps."""
    columns = power_of_two(width)
    return max(1, _CELLS // max(columns, 16)), min(16, 4 * max(1, columns // _CELLS))


def whole_width(ref: Any) -> jax.Array:
    return span(0, power_of_two(ref.shape[1]))[None, :]


def gather_rows(table: jax.Array, ids: jax.Array, dtype: jnp.dtype, unit: bool) -> jax.Array:
    count, width = ids.shape[0], table.shape[1]
    tile, warps = row_tile(width)

    def kernel(table: Any, ids: Any, out: Any) -> None:
        positions = tile_span(0, tile)[:, None]
        rows = load(table, load(ids, positions, other=PAD), whole_width(table)).astype(jnp.float32)
        store(out, positions, whole_width(out), value=rows * inverse_lengths(rows) if unit else rows)

    out = jax.ShapeDtypeStruct((count, width), dtype)
    return launch(kernel, "gather_rows", (pl.cdiv(count, tile),), out, warps=warps)(table, ids)
