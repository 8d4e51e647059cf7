"""SimHash as two matrix products: one onto the planes, and one that packs the signs into codes."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jslide.ops.kernels.launch import dot, launch, load, power_of_two, span, store, tile_span

_ROWS = 64  # the least that Hopper's tensor cores take at full speed
_FEW = 4096  # vectors, below which thinner and deeper tiles keep more of the card busy
_TABLES = 16  # the narrowest product


def sign_codes(vectors: jax.Array, planes: jax.Array, digits: int, centre: jax.Array | None) -> jax.Array:
    count, width = vectors.shape
    tables = planes.shape[1] // digits
    group = min(tables, _TABLES, 128 // digits)  # the tables of one program
    tile, deepest = (16, 128) if count < _FEW else (_ROWS, 64)
    columns, depth = power_of_two(group * digits, 16), power_of_two(width, 16, deepest)

    def kernel(vectors: Any, planes: Any, *rest: Any) -> None:
        rows, first = tile_span(0, tile)[:, None], pl.program_id(1) * group

        def add(step: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            heights, squares, levels = sums
            units = span(step * depth, depth)
            part = load(vectors, rows, units[None, :]).astype(jnp.float32)
            normals = load(planes, units[:, None], span(first * digits, columns)[None, :])
            if centre is not None:
                squares += jnp.sum(part * part, axis=1)
                levels += jnp.sum(load(rest[0], units)[:, None] * normals.astype(jnp.float32), axis=0)
            return heights + dot(part.astype(normals.dtype), normals), squares, levels

        zeros = tuple(jnp.zeros(shape, jnp.float32) for shape in ((tile, columns), tile, columns))
        heights, squares, levels = jax.lax.fori_loop(0, pl.cdiv(width, depth), add, zeros)
        bits = heights - jnp.sqrt(squares)[:, None] * levels[None, :] > 0
        table = span(0, _TABLES)[None, :]
        digit = span(0, columns)[:, None] - table * digits
        worth = jnp.where((digit >= 0) & (digit < digits), 1 << jnp.clip(digit, 0, digits), 0)
        as_operand = lambda x: x.astype(jnp.float32).astype(jnp.bfloat16)  # noqa: E731
        codes = dot(as_operand(jnp.where(bits, 1, 0)), as_operand(worth))
        store(rest[-1], rows, first + table, value=codes, where=table < group)

    grid, out = (
        (pl.cdiv(count, tile), pl.cdiv(tables, group)),
        jax.ShapeDtypeStruct((count, tables), jnp.int32),
    )
    centres = () if centre is None else (centre,)
    return launch(kernel, "sign_codes", grid, out, stages=2)(vectors, planes.astype(jnp.bfloat16), *centres)
