"""The embedding bag: sparse rows times a table, and its gradient."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jslide.ops.backend import uses_kernels
from jslide.ops.duplicates import first_places
from jslide.ops.sparse import PAD, RowGrad, SparseRows, take

_FEW_ENTRIES = 4096  # cost little either way
# Cells for each entry, up to which a matrix product is used. XLA's gathers and scatters are the slower.
_KERNEL_RATIO, _XLA_RATIO = 10, 48


def is_nearly_dense(rows: int, capacity: int, table_rows: int) -> bool:
    """Whether a batch, such as one of sentence embeddings, is made into a matrix and multiplied."""
    ratio = _KERNEL_RATIO if uses_kernels() else _XLA_RATIO
    return capacity > max(_FEW_ENTRIES, table_rows) and rows * table_rows <= ratio * capacity


def embed(table: jax.Array, rows: SparseRows) -> jax.Array:
    """[rows, width] float32. Use `embed_gradient` on its gradient: `jax.grad` does not pass through."""
    if is_nearly_dense(rows.row_count, len(rows.ids), len(table)):
        return jnp.dot(_as_matrix(rows, len(table)), table.astype(jnp.float32), precision="highest")
    if uses_kernels():
        from jslide.ops.triton import embedding

        return embedding.embed(table, rows)
    values = jnp.where(rows.ids == PAD, 0, rows.values)
    terms = take(table, rows.ids).astype(jnp.float32) * values[:, None]
    return jax.ops.segment_sum(terms, rows.rows, rows.row_count)


def embed_gradient(rows: SparseRows, gradient: jax.Array, table_rows: int) -> RowGrad:
    """The gradient of a table of `table_rows` rows, from the [rows, width] gradient of `embed`'s result."""
    gradient = gradient.astype(jnp.float32)
    if is_nearly_dense(rows.row_count, len(rows.ids), table_rows):
        touched = jnp.full(table_rows, PAD, jnp.int32).at[rows.ids].set(rows.ids, mode="drop")
        return RowGrad(touched, jnp.dot(_as_matrix(rows, table_rows).T, gradient, precision="highest"))
    first = first_places(rows.ids, table_rows)
    is_first = first == jnp.arange(first.shape[0], dtype=jnp.int32)
    terms = gradient.at[rows.rows].get(mode="clip") * rows.values[:, None]
    if uses_kernels():
        from jslide.ops.triton import embedding

        # Nothing is zeroed, and only repeats need atomics. XLA's are faster, since Pallas's fence.
        sums, first = embedding.first_terms(rows, is_first, gradient), jnp.where(is_first, PAD, first)
    else:
        sums = jnp.zeros_like(terms)
    sums = sums.at[first].add(terms, mode="drop", wrap_negative_indices=False)
    return RowGrad(jnp.where(is_first, rows.ids, PAD), sums)


def _as_matrix(rows: SparseRows, columns: int) -> jax.Array:
    return (
        jnp.zeros((rows.row_count, columns), jnp.float32)
        .at[rows.rows, rows.ids]
        .add(rows.values, mode="drop")
    )
