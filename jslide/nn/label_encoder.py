"""Label vectors that come from a function of the caller's, such as a tower over the labels' text."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jslide.errors import DataError
from jslide.ops.meshes import reshard
from jslide.ops.shards import WHOLE
from jslide.ops.sparse import PAD

# From [n] label ids to [n, width]. If it has a parameter `mask`, that is false for the empty slots.
LabelEncoder = Callable[..., jax.Array]

_AT_ONCE = 16_384  # labels, which bounds the memory of an encoder's inner layers


def encode(encoder: LabelEncoder, ids: jax.Array, width: int) -> jax.Array:
    """`ids` has `PAD` in empty slots. Those repeat the others in turn, so the encoder sees no other label."""
    ids, mask = _filled(ids)
    if (vectors := call_encoder(encoder, ids, mask)).shape != (len(ids), width):
        raise DataError(f"the label encoder must give the shape {(len(ids), width)}; got {vectors.shape}.")
    return reshard(vectors.astype(jnp.float32), WHOLE)


def call_encoder(encoder: LabelEncoder, ids: jax.Array, mask: jax.Array) -> jax.Array:
    return encoder(ids, mask=mask) if "mask" in inspect.signature(encoder).parameters else encoder(ids)


def encode_all(encoder: LabelEncoder, labels: int, rows: int, width: int) -> jax.Array:
    """[rows, width]: every label's vector, and then zeros."""
    starts = range(0, rows, size := min(rows, _AT_ONCE))

    def of_chunk(start: jax.Array | int) -> jax.Array:
        return encode(encoder, _ids_from(start, size, labels), width)

    if isinstance(first := of_chunk(0), jax.core.Tracer) and len(starts) > 1:
        return _joined([jax.lax.map(of_chunk, jnp.array(starts, jnp.int32)).reshape(-1, width)], labels, rows)
    return _joined([first, *map(of_chunk, starts[1:])], labels, rows)  # outside jit, a loop would recompile


@functools.partial(jax.jit, static_argnums=(1, 2))
def _ids_from(start: jax.Array | int, size: int, labels: int) -> jax.Array:
    ids = jnp.int32(start) + jnp.arange(size, dtype=jnp.int32)
    return jnp.where(ids < labels, ids, PAD)


@jax.jit
def _filled(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    mask = ids != PAD
    ranks = jnp.cumsum(mask, dtype=jnp.int32)
    real = jnp.zeros_like(ids).at[jnp.where(mask, ranks - 1, PAD)].set(ids, mode="drop")
    empty_before = jnp.arange(len(ids), dtype=jnp.int32) - ranks
    return jnp.where(mask, ids, real[empty_before % jnp.maximum(ranks[-1], 1)]), mask


@functools.partial(jax.jit, static_argnums=(1, 2))
def _joined(chunks: list[jax.Array], labels: int, rows: int) -> jax.Array:
    return jnp.pad(jnp.concatenate(chunks)[:labels], ((0, rows - labels), (0, 0)))
