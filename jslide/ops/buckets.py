"""Puts labels into the buckets that their codes name."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jslide.ops import noise
from jslide.ops.dispatch import op
from jslide.ops.sparse import PAD


def fill_buckets(
    key: jax.Array, codes: jax.Array, buckets: int, capacity: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The `slots`, `fill` and `bucket_of` of `Tables`, from [labels, tables] codes.

    Labels arrive in a cycle from a random one on, and a full bucket turns the late ones away, so no id is
    favoured. On a GPU the kernel keeps only roughly to that order.
    """
    return _fill_buckets(noise.below(key, (), len(codes)), codes, buckets, capacity)


@op("fill_buckets")
def _fill_buckets(
    first: jax.Array, codes: jax.Array, buckets: int, capacity: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    positions = jnp.arange(len(codes), dtype=jnp.int32)

    def fill_table(codes: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        ordered, ids = jax.lax.sort_key_val(
            jnp.roll(codes, -first), jnp.roll(positions, -first), is_stable=True
        )
        counts = jnp.zeros(buckets, jnp.int32).at[ordered].add(1, indices_are_sorted=True)
        slot = positions - (jnp.cumsum(counts) - counts)[ordered]
        slots = jnp.full((buckets, capacity), PAD, jnp.int32).at[ordered, slot].set(ids, mode="drop")
        bucket_of = jnp.zeros_like(codes).at[ids].set(jnp.where(slot < capacity, ordered, PAD))
        return slots, jnp.minimum(counts, capacity), bucket_of

    slots, fill, bucket_of = jax.lax.map(fill_table, codes.T)
    return slots, fill, bucket_of.T
