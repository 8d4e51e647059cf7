"""Finds repeated ids."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jslide.ops.dispatch import op
from jslide.ops.sparse import PAD


def first_indices(ids: jax.Array, size: int) -> jax.Array:
    """For each of [n] `ids`, the first position that holds the same id; `PAD` if it is not below `size`.

    A `size` of `PAD` means that none is known. The kernel needs one, so they are then sorted.
    """
    return (_by_sorting if size == PAD else op("first_indices")(_by_sorting))(ids, size) if ids.size else ids


def _by_sorting(ids: jax.Array, size: int) -> jax.Array:
    positions = jnp.arange(ids.shape[0], dtype=jnp.int32)
    ordered, origins = jax.lax.sort_key_val(ids, positions, is_stable=True)
    starts_run = (positions == 0) | (ordered != jnp.roll(ordered, 1))
    first = origins[jax.lax.cummax(jnp.where(starts_run, positions, 0))]
    return jnp.where(ids < size, jnp.zeros_like(ids).at[origins].set(first, unique_indices=True), PAD)
