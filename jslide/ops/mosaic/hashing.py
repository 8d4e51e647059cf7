"""Winner-take-all and MinHash codes. A row of a tile is one vector's code in one table."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jslide.ops.hash_chunks import hash_in_chunks
from jslide.ops.mosaic.launch import Ref, launch
from jslide.ops.mosaic.tiles import FLAT, Tile
from jslide.ops.mosaic.top_k import best_distinct
from jslide.ops.noise import mix

_MOST_CODES = 1 << 30  # that one launch numbers
_UNROLLED = 16  # bins up to this size issue all their loads at once


def wta_codes(
    vectors: jax.Array,
    units: jax.Array,
    donors: jax.Array | None,
    *,
    digits: int,
    base: int,
    centre: jax.Array | None = None,
) -> jax.Array:
    bin_size, tables = units.shape[0], units.shape[1] // digits

    def winner_take_all(vectors: Ref, units: Ref, donors: Ref | None, codes: Ref) -> None:
        (row, table), zeros = row_and_table(FLAT, tables), FLAT.spread(jnp.int32(0), 1)

        def winner(bins: jax.Array) -> jax.Array:
            """-1 for a bin of zeros, if there are donors."""

            def compare(position: Any, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
                value = FLAT.load(vectors, row, FLAT.load(units, position, bins)).astype(jnp.float32)
                wins, is_set = value > state[0], FLAT.where(jnp.abs(value) > 0, 1, state[2])
                return FLAT.where(wins, value, state[0]), FLAT.where(wins, position, state[1]), is_set

            state = FLAT.spread(jnp.float32(-np.inf), 1), zeros, zeros
            _, best, is_set = jax.lax.fori_loop(0, bin_size, compare, state, unroll=bin_size <= _UNROLLED)
            return best if donors is None else FLAT.where((is_set > 0) | (row >= vectors.shape[0]), best, -1)

        def add_digit(digit: jax.Array, code: jax.Array) -> jax.Array:
            found = winner(bins := digit * tables + table)
            if donors is None:
                return code * base + found

            def is_open(state: tuple[jax.Array, jax.Array]) -> jax.Array:
                return (state[0] < donors.shape[0]) & (FLAT.most(state[1] < 0) > 0)

            def borrow(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                tries, found = state
                return tries + 1, FLAT.where(found < 0, winner(FLAT.load(donors, tries, bins)), found)

            return code * base + jnp.maximum(jax.lax.while_loop(is_open, borrow, (jnp.int32(0), found))[1], 0)

        FLAT.store(codes, row, table, value=jax.lax.fori_loop(0, digits, add_digit, zeros))

    def hash_rows(rows: jax.Array) -> jax.Array:
        return launch_codes(winner_take_all, FLAT, (rows, units, donors), tables)

    if centre is None and 0 < len(vectors) * tables <= _MOST_CODES:
        return hash_rows(vectors)
    return hash_in_chunks(hash_rows, vectors, centre, tables)


def minhash_codes(
    vectors: jax.Array, seeds: jax.Array, *, top: int, base: int, centre: jax.Array | None = None
) -> jax.Array:
    (digits, tables), lowest = seeds.shape, np.finfo(np.float32).min

    def minhash(top_units: Ref, seeds: Ref, codes: Ref) -> None:
        row, table = row_and_table(FLAT, tables)
        units = [FLAT.load(top_units, row, rank).astype(jnp.uint32) for rank in range(top)]

        def add_digit(digit: jax.Array, code: jax.Array) -> jax.Array:
            seed = FLAT.load(seeds, digit, table)
            least = mix(units[0] ^ seed)
            for unit in units[1:]:
                least = jnp.minimum(least, mix(unit ^ seed))
            return code * base + jax.lax.rem(mix(least), np.uint32(base)).astype(jnp.int32)

        code = jax.lax.fori_loop(0, digits, add_digit, FLAT.spread(jnp.int32(0), 1))
        FLAT.store(codes, row, table, value=code)

    def hash_rows(rows: jax.Array) -> jax.Array:
        top_units, _ = best_distinct(None, jnp.where(rows > lowest, rows, lowest), top)
        return launch_codes(minhash, FLAT, (top_units, seeds), tables)

    return hash_in_chunks(hash_rows, vectors, centre, tables)


def row_and_table(tile: Tile, tables: int) -> tuple[jax.Array, jax.Array]:
    return jax.lax.div(tile.row_indices(), tables), jax.lax.rem(tile.row_indices(), tables)


def launch_codes(kernel: Any, tile: Tile, given: tuple[Any, ...], tables: int) -> jax.Array:
    out = jax.ShapeDtypeStruct((len(given[0]), tables), jnp.int32)
    return launch(kernel, tile.blocks(out.size), given, [out])[0]
