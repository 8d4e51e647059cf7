"""Working through many rows a chunk at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def in_chunks(function: Callable[[Any], jax.Array], rows: Any, size: int) -> jax.Array:
    """`function` of `size` rows at a time. `jax.lax.map` would copy them all, to cut off the remainder.

    `rows` is an array, or a pytree of arrays with as many rows.
    """
    count = len(first := jax.tree.leaves(rows)[0])
    if count <= size:
        return function(rows)

    def of_chunk(start: jax.Array | int) -> jax.Array:
        return function(jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), rows))

    def write_chunk(index: jax.Array, results: jax.Array) -> jax.Array:
        start = index * size  # both slices clamp it, so the last chunk overlaps the one before
        return jax.lax.dynamic_update_slice_in_dim(results, of_chunk(start), start, 0)

    each = jax.eval_shape(of_chunk, 0)
    zeros = jnp.zeros_like(first, each.dtype, (count, *each.shape[1:]))
    return jax.lax.fori_loop(0, -(-count // size), write_chunk, zeros)
