"""Finds repeated ids through a scratch word for each id. Only the words of the given ids are ever touched."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jslide.ops.kernels.launch import atomic, launch, load, store, tile_span
from jslide.ops.sparse import PAD, take

_TILE = 128  # an id a thread: the time goes in waiting for memory


def first_places(ids: jax.Array, size: int) -> jax.Array:
    def claim(ids: Any, scratch: Any) -> None:
        places = tile_span(0, _TILE)
        store(scratch, load(ids, places, other=PAD), value=places)  # any one of the writers wins

    def settle(ids: Any, _: Any, scratch: Any) -> None:
        places = tile_span(0, _TILE)
        mine = load(ids, places, other=PAD)
        atomic("min", scratch, mine, value=places, where=places < load(scratch, mine))

    grid, out = (-(-ids.shape[0] // _TILE),), jax.ShapeDtypeStruct((size,), jnp.int32)
    scratch = launch(claim, "claim_ids", grid, out)(ids)
    scratch = launch(settle, "settle_ids", grid, out, aliases={1: 0})(ids, scratch)
    return take(scratch, ids, PAD)
