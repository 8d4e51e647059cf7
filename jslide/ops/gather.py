"""Gathers the active rows of a table."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jslide.ops.backend import uses_kernels
from jslide.ops.sparse import take

TINY_SQUARE = 1e-12  # added to a squared length, so that a zero vector has a direction of zero


def inverse_lengths(vectors: jax.Array) -> jax.Array:
    """[n, 1] for [n, width]. It lowers inside kernels."""
    return jax.lax.rsqrt(jnp.sum(vectors * vectors, axis=1)[:, None] + TINY_SQUARE)


def gather_rows(
    table: jax.Array, ids: jax.Array, dtype: jnp.dtype, unit: bool
) -> tuple[jax.Array, jax.Array]:
    """`table[ids]` in `dtype`, zero for `PAD`, scaled to length 1 if `unit`; and the [n, 1] factors."""
    if uses_kernels():
        from jslide.ops.kernels import gather

        return gather.gather_rows(table, ids, dtype, inverse_lengths if unit else None)
    rows = take(table, ids).astype(jnp.float32)
    factors = inverse_lengths(rows) if unit else jnp.ones((ids.shape[0], 1), jnp.float32)
    return (rows * factors).astype(dtype), factors


def through_unit(rows: jax.Array, factors: jax.Array, gradient: jax.Array) -> jax.Array:
    """The gradient of the table's rows, from that of the unit `rows` that `gather_rows` made of them."""
    if uses_kernels():
        from jslide.ops.kernels import gather

        return gather.map_rows(_across, rows, factors, gradient)
    return _across(rows, factors, gradient).astype(gradient.dtype)


def _across(rows: jax.Array, factors: jax.Array, gradient: jax.Array) -> jax.Array:
    rows, gradient = rows.astype(jnp.float32), gradient.astype(jnp.float32)
    return (gradient - rows * jnp.sum(rows * gradient, axis=1)[:, None]) * factors
