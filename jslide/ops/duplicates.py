"""Finds repeated ids."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jslide.ops.dispatch import op
from jslide.ops.sparse import PAD


def first_places(ids: jax.Array, size: int) -> jax.Array:
    """For each of [n] `ids`, the first place that holds the same id; `PAD` if it is not below `size`."""
    return _first_places(ids, size) if ids.size else ids


@op("first_places")
def _first_places(ids: jax.Array, size: int) -> jax.Array:
    places = jnp.arange(ids.shape[0], dtype=jnp.int32)
    ordered, origins = jax.lax.sort_key_val(ids, places, is_stable=True)
    starts_run = (places == 0) | (ordered != jnp.roll(ordered, 1))
    first = origins[jax.lax.cummax(jnp.where(starts_run, places, 0))]
    return jnp.where(ids < size, jnp.zeros_like(ids).at[origins].set(first, unique_indices=True), PAD)
