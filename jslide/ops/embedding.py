"""The embedding bag: sparse rows times a table, and its gradient."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jslide.ops.backend import uses_kernels
from jslide.ops.duplicates import first_places
from jslide.ops.sparse import PAD, RowGrad, SparseRows, take


def embed(table: jax.Array, rows: SparseRows) -> jax.Array:
    """[rows, width] float32. Use `embed_gradient` on its gradient: `jax.grad` does not pass through."""
    if uses_kernels():
        from jslide.ops.kernels import embedding

        return embedding.embed(table, rows)
    values = jnp.where(rows.ids == PAD, 0, rows.values)
    terms = take(table, rows.ids).astype(jnp.float32) * values[:, None]
    return jax.ops.segment_sum(terms, rows.rows, rows.row_count)


def embed_gradient(rows: SparseRows, gradient: jax.Array, table_rows: int) -> RowGrad:
    """The gradient of a table of `table_rows` rows, from the [rows, width] gradient of `embed`'s result."""
    first = first_places(rows.ids, table_rows)
    ids = jnp.where(first == jnp.arange(first.shape[0], dtype=jnp.int32), rows.ids, PAD)
    gradient = gradient.astype(jnp.float32)
    if uses_kernels():
        from jslide.ops.kernels import embedding

        return RowGrad(ids, embedding.sum_terms(rows, first, gradient))
    terms = take(gradient, rows.rows) * rows.values[:, None]
    return RowGrad(ids, jnp.zeros_like(terms).at[first].add(terms, mode="drop"))
