"""MinHash codes: one kernel finds each row's top units, and another hashes them."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from jslide.ops.hash_chunks import hash_in_chunks
from jslide.ops.noise import mix
from jslide.ops.triton.code_tiles import CodeTiles
from jslide.ops.triton.launch import launch, load, power_of_two, span, store, tile_span

_VALUES = 2048  # a program holds whole rows: 16 values a thread, and 32 at the widest layer allowed
_TILE = 256


def codes(
    vectors: jax.Array, seeds: jax.Array, *, top: int, base: int, centre: jax.Array | None = None
) -> jax.Array:
    return hash_in_chunks(lambda rows: _codes(rows, seeds, top, base), vectors, centre, seeds.shape[1])


def _codes(vectors: jax.Array, seeds: jax.Array, top: int, base: int) -> jax.Array:
    digits, tables = seeds.shape
    tiles = CodeTiles(vectors.shape[0], tables, _TILE)

    def kernel(
        units_ref: Any,  # [n, top]
        seeds_ref: Any,  # [digits * tables]
        codes_ref: Any,  # [n, tables]
    ) -> None:
        rows, columns, real = tiles.positions()
        zeros = jnp.zeros(tiles.size, jnp.int32)
        units = [units_ref[rows, zeros + position].astype(jnp.uint32) for position in range(top)]

        def add_digit(digit: jax.Array, code: jax.Array) -> jax.Array:
            seed = seeds_ref[digit * tables + columns]
            least = mix(units[0] ^ seed)
            for unit in units[1:]:
                least = jnp.minimum(least, mix(unit ^ seed))
            return code * base + jax.lax.rem(mix(least), np.uint32(base)).astype(jnp.int32)

        store(codes_ref, rows, columns, value=jax.lax.fori_loop(0, digits, add_digit, zeros), where=real)

    out = jax.ShapeDtypeStruct((vectors.shape[0], tables), jnp.int32)
    return launch(kernel, "minhash_codes", tiles.grid, out)(_top_units(vectors, top), seeds.ravel())


def _top_units(vectors: jax.Array, top: int) -> jax.Array:
    count, width = vectors.shape
    tile_width = power_of_two(width, least=16)
    height = max(_VALUES // tile_width, 1)
    lowest = float(np.finfo(np.float32).min)

    def kernel(
        vectors_ref: Any,  # [n, width]
        units_ref: Any,  # [n, top]
    ) -> None:
        rows, columns = tile_span(0, height), span(0, tile_width)[None, :]
        values = load(vectors_ref, rows[:, None], columns)
        # -inf is kept for padding and for the units already taken.
        values = jnp.where(columns < width, jnp.where(values > lowest, values, lowest), -jnp.inf)

        def take_largest(position: jax.Array, values: jax.Array) -> jax.Array:
            unit = jnp.where(values == values.max(axis=1)[:, None], columns, tile_width).min(axis=1)
            store(units_ref, rows, jnp.zeros(height, jnp.int32) + position, value=unit)
            return jnp.where(columns == unit[:, None], -jnp.inf, values)

        jax.lax.fori_loop(0, top, take_largest, values)

    out = jax.ShapeDtypeStruct((count, top), jnp.int32)
    warps = power_of_two(tile_width // 512, least=4, most=16)
    return launch(kernel, "top_units", (pl.cdiv(count, height),), out, warps=warps)(vectors)
