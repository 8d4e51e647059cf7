"""Label vectors that come from a function of the caller's, such as a tower over the labels' text."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jslide.errors import DataError
from jslide.ops.meshes import reshard
from jslide.ops.shards import WHOLE

LabelEncoder = Callable[[jax.Array], jax.Array]  # from [n] label ids to [n, width]

_AT_ONCE = 16_384  # labels, which bounds the memory of an encoder's inner layers


def encode(encoder: LabelEncoder, ids: jax.Array, width: int) -> jax.Array:
    if (vectors := encoder(ids)).shape != (len(ids), width):
        raise DataError(f"the label encoder must give the shape {(len(ids), width)}; got {vectors.shape}.")
    return reshard(vectors.astype(jnp.float32), WHOLE)


def encode_all(encoder: LabelEncoder, labels: int, rows: int, width: int) -> jax.Array:
    """[rows, width]: every label's vector, and then zeros."""
    size = min(rows, _AT_ONCE)
    ids = jnp.arange(rows + -rows % size, dtype=jnp.int32).reshape(-1, size)

    def of_chunk(ids: jax.Array) -> jax.Array:
        return jnp.where(ids[:, None] < labels, encode(encoder, ids % labels, width), 0)

    if isinstance(first := of_chunk(ids[0]), jax.core.Tracer) and len(ids) > 1:
        return jax.lax.map(of_chunk, ids).reshape(-1, width)[:rows]
    return jnp.concatenate([first, *map(of_chunk, ids[1:])])[
        :rows
    ]  # outside jit, a loop would compile each time
