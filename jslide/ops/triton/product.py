"""Matrix products. XLA's would be tuned at each compilation, which takes longer than most training runs."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jslide.ops.triton.launch import dot, launch, load, power_of_two, span, store

# Three stages of two 128 x 64 bfloat16 tiles take 96 KB of shared memory, which every supported GPU has.
TILE, DEPTH, STAGES, WARPS = 128, 64, 3, 8
_PROGRAMS = 256  # about two for each multiprocessor of a large GPU
_LEAST_STEPS = 8  # of a program, to repay writing its tile


def product(a: jax.Array, b: jax.Array, dtype: Any = jnp.float32, *, transpose_a: bool = False) -> jax.Array:
    """a @ b, or a.T @ b, added up in float32. A long sum with a small result is split among programs."""
    rows, (length, columns) = a.shape[transpose_a], b.shape
    if not (a.size and b.size):
        return jnp.zeros((rows, columns), dtype)
    row_tile, column_tile = power_of_two(rows, 16, TILE), power_of_two(columns, 16, TILE)
    depth = power_of_two(length, 16, DEPTH * 2 // b.dtype.itemsize)
    column_tiles = pl.cdiv(columns, column_tile)
    tiles, all_steps = pl.cdiv(rows, row_tile) * column_tiles, pl.cdiv(length, depth)
    parts = max(1, min(_PROGRAMS // tiles, all_steps // _LEAST_STEPS))
    steps = pl.cdiv(all_steps, parts)

    def kernel(a: Any, b: Any, out: Any) -> None:
        # Neighbouring programs share their part of `a`, which then comes from the cache.
        down = span(jax.lax.div(pl.program_id(0), column_tiles) * row_tile, row_tile)
        across = span(jax.lax.rem(pl.program_id(0), column_tiles) * column_tile, column_tile)[None, :]
        part = pl.program_id(1)

        def add(step: jax.Array, total: jax.Array) -> jax.Array:
            along = span((part * steps + step) * depth, depth)
            left = (
                load(a, along[:, None], down[None]).T if transpose_a else load(a, down[:, None], along[None])
            )
            return total + dot(left, load(b, along[:, None], across))

        total = jax.lax.fori_loop(0, steps, add, jnp.zeros((row_tile, column_tile), jnp.float32))
        store(out, part, down[:, None], across, value=total)

    out = jax.ShapeDtypeStruct((parts, rows, columns), dtype if parts == 1 else jnp.float32)
    sums = launch(kernel, "product", (tiles, parts), out, warps=WARPS, stages=STAGES)(a, b)
    return sums[0] if parts == 1 else sums.sum(axis=0).astype(dtype)
