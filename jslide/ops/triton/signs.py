"""SimHash as two matrix products: one onto the planes, and one that packs the signs into codes."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jslide.ops.triton.launch import dot, launch, load, power_of_two, span, store, tile_span

_ROWS = 64  # the least that Hopper's tensor cores take at full speed
_FEW = 4096  # vectors, below which thinner and deeper tiles keep more of the GPU busy
_TABLES = 16  # the narrowest product
_PLANE_CELLS = 8192  # of a tile, so that three stages fit the shared memory of every supported GPU


def sign_codes(vectors: jax.Array, planes: jax.Array, digits: int, centre: jax.Array | None) -> jax.Array:
    count, width = vectors.shape
    tables = planes.shape[1] // digits
    group = min(tables, _TABLES, 128 // digits)  # the tables of one program
    groups, columns = pl.cdiv(tables, group), power_of_two(group * digits, 16)
    tile, deepest, warps = (16, min(128, _PLANE_CELLS // columns), 2) if count < _FEW else (_ROWS, 32, 4)
    depth = power_of_two(width, 16, deepest)
    # Each group gets a padded block of its own, since only aligned loads are wide and run ahead.
    planes = jnp.pad(planes.astype(jnp.bfloat16), ((0, 0), (0, (groups * group - tables) * digits)))
    planes = jnp.pad(planes.reshape(width, groups, -1), ((0, 0), (0, 0), (0, columns - group * digits)))
    planes = planes.reshape(width, groups * columns)
    levels = () if centre is None else (jnp.sum(centre[:, None] * planes.astype(jnp.float32), axis=0),)

    def kernel(vectors: Any, planes: Any, *rest: Any) -> None:
        rows, own = tile_span(0, tile)[:, None], tile_span(1, columns)[None, :]

        def add(step: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            units = span(step * depth, depth)
            part = load(vectors, rows, units[None, :]).astype(jnp.float32)
            heights = sums[0] + dot(part.astype(jnp.bfloat16), load(planes, units[:, None], own))
            return heights, sums[1] + part * part

        zeros = tuple(jnp.zeros((tile, size), jnp.float32) for size in (columns, depth))
        heights, squares = jax.lax.fori_loop(0, pl.cdiv(width, depth), add, zeros)
        if levels:
            heights -= jnp.sqrt(squares.sum(axis=1))[:, None] * load(rest[0], own)
        table = span(0, _TABLES)[None, :]
        digit = span(0, columns)[:, None] - table * digits
        worth = jnp.where((digit >= 0) & (digit < digits), 1 << jnp.clip(digit, 0, digits), 0)
        as_operand = lambda x: x.astype(jnp.float32).astype(jnp.bfloat16)  # noqa: E731
        codes = dot(as_operand(jnp.where(heights > 0, 1, 0)), as_operand(worth))
        store(rest[-1], rows, pl.program_id(1) * group + table, value=codes, where=table < group)

    grid, out = (pl.cdiv(count, tile), groups), jax.ShapeDtypeStruct((count, tables), jnp.int32)
    return launch(kernel, "sign_codes", grid, out, warps=warps, stages=3)(vectors, planes, *levels)
