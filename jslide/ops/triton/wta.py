"""Winner-take-all codes. Each thread gathers its own bins from a row that stays in the L1 cache."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jslide.ops.hash_chunks import hash_in_chunks
from jslide.ops.triton.code_tiles import CodeTiles
from jslide.ops.triton.launch import launch, store

_TILE = 256  # few rows a program, so that those of all resident programs fit in L1
_WARPS = 4
_UNROLLED = 16  # bins up to this size issue all their loads at once

_Search = tuple[jax.Array, jax.Array, jax.Array]  # largest value, its position, largest magnitude


def codes(
    vectors: jax.Array,
    units: jax.Array,
    donors: jax.Array | None,
    *,
    digits: int,
    base: int,
    centre: jax.Array | None = None,
) -> jax.Array:
    hash_rows = functools.partial(_codes, units=units, donors=donors, digits=digits, base=base)
    if centre is None and len(vectors) and units.size:
        return hash_rows(vectors)
    return hash_in_chunks(hash_rows, vectors, centre, units.shape[1] // digits)


def _codes(
    vectors: jax.Array, units: jax.Array, donors: jax.Array | None, digits: int, base: int
) -> jax.Array:
    bin_size, tables = units.shape[0], units.shape[1] // digits
    tiles = CodeTiles(vectors.shape[0], tables, _TILE)

    def kernel(
        vectors_ref: Any,  # [n, width]
        units_ref: Any,  # [bin_size * bins]
        donors_ref: Any,  # [tries * bins], or None
        codes_ref: Any,  # [n, tables]
    ) -> None:
        rows, columns, real = tiles.positions()
        zeros = jnp.zeros(tiles.size, jnp.int32)

        def winner(bins: jax.Array) -> jax.Array:
            """-1 for an empty bin, if there are donors."""

            def compare(position: jax.Array | int, search: _Search) -> _Search:
                best, best_place, magnitude = search
                value = vectors_ref[rows, units_ref[position * units.shape[1] + bins]].astype(jnp.float32)
                wins = value > best
                magnitude = jnp.where(jnp.abs(value) > magnitude, jnp.abs(value), magnitude)
                return jnp.where(wins, value, best), jnp.where(wins, zeros + position, best_place), magnitude

            search = jnp.full(tiles.size, -jnp.inf, jnp.float32), zeros, jnp.zeros(tiles.size, jnp.float32)
            if bin_size <= _UNROLLED:
                for position in range(bin_size):
                    search = compare(position, search)
            else:
                search = jax.lax.fori_loop(0, bin_size, compare, search)
            return search[1] if donors is None else jnp.where(search[2] > 0, search[1], zeros - 1)

        def densified(bins: jax.Array, found: jax.Array, most_tries: int) -> jax.Array:
            def unfinished(state: tuple[jax.Array, jax.Array]) -> jax.Array:
                tries, found = state
                return (tries < most_tries) & (found.min() < 0)

            def borrow(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                tries, found = state
                return tries + 1, jnp.where(
                    found < 0, winner(donors_ref[tries * units.shape[1] + bins]), found
                )

            return jnp.maximum(jax.lax.while_loop(unfinished, borrow, (jnp.int32(0), found))[1], 0)

        def add_digit(digit: jax.Array, code: jax.Array) -> jax.Array:
            bins = digit * tables + columns
            found = winner(bins)
            return code * base + (found if donors is None else densified(bins, found, donors.shape[0]))

        store(codes_ref, rows, columns, value=jax.lax.fori_loop(0, digits, add_digit, zeros), where=real)

    out = jax.ShapeDtypeStruct((vectors.shape[0], tables), jnp.int32)
    call = launch(kernel, "wta_codes", tiles.grid, out, warps=_WARPS)
    return call(vectors, units.ravel(), None if donors is None else donors.ravel())
