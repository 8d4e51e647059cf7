"""Winner-take-all codes, plain and densified."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp

from jslide.ops.dispatch import op
from jslide.ops.hash_chunks import hash_in_chunks, join_digits


@op("wta_codes")
def wta_codes(
    vectors: jax.Array,
    units: jax.Array,
    donors: jax.Array | None,
    *,
    digits: int,
    base: int,
    centre: jax.Array | None = None,
) -> jax.Array:
    """[n, tables] int32: the positions of the winners of each table's bins, read as a number in `base`.

    `units` is [bin_size, digits * tables]. With `donors`, [tries, digits * tables], a bin that has only
    zeros and NaN takes the winner of its first donor that has more, and 0 if none has.
    """
    hash_rows = functools.partial(_codes, units=units, donors=donors, digits=digits, base=base)
    return hash_in_chunks(hash_rows, vectors, centre, units.shape[1] // digits, units.size)


def _codes(
    vectors: jax.Array, units: jax.Array, donors: jax.Array | None, digits: int, base: int
) -> jax.Array:
    # Transposed, so that the gather copies whole lines.
    values = vectors.T[units]  # [bin_size, bins, n]
    best, winners = jnp.full_like(values[0], -jnp.inf), jnp.zeros(values.shape[1:], jnp.int32)
    for position, value in enumerate(values):  # argmax would let NaN win, and is slower on a CPU
        wins = value > best
        best, winners = jnp.where(wins, value, best), jnp.where(wins, position, winners)
    if donors is not None:
        winners = _densify(jnp.where((jnp.abs(values) > 0).any(axis=0), winners, -1), donors)
    return join_digits(winners.T.reshape(vectors.shape[0], digits, -1), base)


def _densify(winners: jax.Array, donors: jax.Array) -> jax.Array:
    """`winners` is [bins, n], and -1 for an empty bin."""

    def unfinished(state: tuple[jax.Array, jax.Array]) -> jax.Array:
        tries, found = state
        return (tries < donors.shape[0]) & (found < 0).any()

    def borrow(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        tries, found = state
        return tries + 1, jnp.where(found < 0, winners[donors[tries]], found)

    return jnp.maximum(jax.lax.while_loop(unfinished, borrow, (jnp.int32(0), winners))[1], 0)
