"""Finds repeated ids through a scratch word for each id. Only the words of the given ids are ever touched."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jslide.ops.sparse import PAD, take
from jslide.ops.triton.launch import launch, load, store, tile_span

_TILE = 128  # an id a thread: the time goes in waiting for memory


def first_indices(ids: jax.Array, size: int) -> jax.Array:
    def clear(ids: Any, scratch: Any) -> None:
        store(scratch, load(ids, tile_span(0, _TILE), other=PAD), value=jnp.int32(PAD))

    grid, out = (-(-ids.shape[0] // _TILE),), jax.ShapeDtypeStruct((size,), jnp.int32)
    scratch = launch(clear, "clear_words", grid, out)(ids)
    # Pallas does not lower an atomic minimum of integers.
    positions = jnp.arange(ids.shape[0], dtype=jnp.int32)
    return take(scratch.at[ids].min(positions, mode="drop", wrap_negative_indices=False), ids, PAD)
