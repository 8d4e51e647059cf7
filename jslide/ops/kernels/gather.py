"""Kernels whose programs each hold a few whole rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jslide.ops.kernels.launch import launch, load, power_of_two, span, store, tile_span
from jslide.ops.sparse import PAD

_CELLS = 2048  # 16 values a thread: enough loads in flight, and few registers


def row_tile(width: int) -> tuple[int, int]:
    """The rows of a tile that holds them whole, and its warps."""
    columns = power_of_two(width)
    return max(1, _CELLS // max(columns, 16)), min(16, 4 * max(1, columns // _CELLS))


def whole_width(ref: Any) -> jax.Array:
    return span(0, power_of_two(ref.shape[1]))[None, :]


def gather_rows(
    table: jax.Array, ids: jax.Array, dtype: jnp.dtype, factor_of: Callable[[jax.Array], jax.Array] | None
) -> tuple[jax.Array, jax.Array]:
    count, width = ids.shape[0], table.shape[1]
    tile, warps = row_tile(width)

    def kernel(table: Any, ids: Any, out: Any, factors: Any) -> None:
        places = tile_span(0, tile)[:, None]
        rows = load(table, load(ids, places, other=PAD), whole_width(table)).astype(jnp.float32)
        factor = factor_of(rows) if factor_of else jnp.float32(1)
        store(out, places, whole_width(out), value=rows * factor)
        store(factors, places, whole_width(factors), value=factor)

    out = (jax.ShapeDtypeStruct((count, width), dtype), jax.ShapeDtypeStruct((count, 1), jnp.float32))
    return launch(kernel, "gather_rows", (pl.cdiv(count, tile),), out, warps=warps)(table, ids)


def map_rows(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """`function` of the same rows of each array, written over the last one. Tiles are padded with zeros."""
    count, width = arrays[-1].shape
    tile, warps = row_tile(width)

    def kernel(*refs: Any) -> None:
        *inputs, out = refs
        places = tile_span(0, tile)[:, None]
        result = function(*(load(ref, places, whole_width(ref)) for ref in inputs))
        store(out, places, whole_width(out), value=result)

    out = jax.ShapeDtypeStruct((count, width), arrays[-1].dtype)
    grid, aliases = (pl.cdiv(count, tile),), {len(arrays) - 1: 0}
    return launch(kernel, "map_rows", grid, out, warps=warps, aliases=aliases)(*arrays)
