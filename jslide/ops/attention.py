"""Self-attention within each row of a packed stream of tokens."""

from __future__ import annotations

from typing import Any, Literal

import jax
import jax.numpy as jnp

from jslide.ops.backend import current_backend, supports_pallas
from jslide.ops.packing import Packing

_WIDEST_HEAD = 128  # of cuDNN, on cards before Hopper


def implementation(dtype: jnp.dtype, head_width: int) -> Literal["cudnn", "xla"]:
    """cuDNN's flash attention runs on the cards that the kernels do, in half precision."""
    suits = dtype == jnp.bfloat16 and head_width % 8 == 0 and head_width <= _WIDEST_HEAD
    return "cudnn" if suits and supports_pallas() and current_backend() != "xla" else "xla"


def attend(qkv: jax.Array, packing: Packing, heads: int) -> jax.Array:
    """From [capacity, 3 * width] queries, keys and values to [capacity, width]."""

    def of_rows(q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array) -> jax.Array:
        chosen = implementation(q.dtype, q.shape[-1])
        return jax.nn.dot_product_attention(
            q, k, v, query_seq_lengths=lengths, key_value_seq_lengths=lengths, implementation=chosen
        )

    shards = packing.shards
    if shards.mesh is not None:  # so that cuDNN sees one device's rows, and need not be partitioned
        specs: dict[str, Any] = {"in_specs": shards.split, "out_specs": shards.split}
        of_rows = jax.shard_map(of_rows, mesh=shards.mesh, check_vma=False, **specs)
    q, k, v = (packing.to_rows(x).reshape(*packing.places.shape, heads, -1) for x in jnp.split(qkv, 3, 1))
    # An empty row attends to one slot of zeros, since a softmax over nothing need not be finite.
    return packing.to_stream(of_rows(q, k, v, jnp.maximum(packing.lengths, 1)))
