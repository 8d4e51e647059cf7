"""The embedding bag: sparse rows times a table, and its gradient."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jslide.ops.backend import current_backend
from jslide.ops.dispatch import op
from jslide.ops.duplicates import first_places
from jslide.ops.sparse import PAD, SparseRows, take

_FEW_ENTRIES = 4096  # cost little either way
# Cells for each entry, up to which a matrix product is used. XLA's gathers and scatters are the slower.
_DENSE_RATIOS = {"xla": 48, "pallas": 10, "interpret": 10}


def is_nearly_dense(rows: int, capacity: int, table_rows: int) -> bool:
    """Whether a batch, such as one of sentence embeddings, is made into a matrix and multiplied."""
    ratio = _DENSE_RATIOS[current_backend()]
    return capacity > max(_FEW_ENTRIES, table_rows) and rows * table_rows <= ratio * capacity


def embed(table: jax.Array, rows: SparseRows) -> jax.Array:
    """[rows, width] float32. Use `embed_gradient` on its gradient: `jax.grad` does not pass through."""
    if is_nearly_dense(rows.row_count, len(rows.ids), len(table)):
        return jnp.dot(_as_matrix(rows, len(table)), table.astype(jnp.float32), precision="highest")
    return _embed(table, rows)


@op("embed")
def _embed(table: jax.Array, rows: SparseRows) -> jax.Array:
    values = jnp.where(rows.ids == PAD, 0, rows.values)
    terms = take(table, rows.ids).astype(jnp.float32) * values[:, None]
    return jax.ops.segment_sum(terms, rows.rows, rows.row_count)


def embed_gradient(rows: SparseRows, gradient: jax.Array, table_rows: int) -> tuple[jax.Array, jax.Array]:
    """The distinct ids that were read, and their rows' gradient, from the gradient of `embed`'s result."""
    gradient = gradient.astype(jnp.float32)
    if is_nearly_dense(rows.row_count, len(rows.ids), table_rows):
        touched = jnp.full(table_rows, PAD, jnp.int32).at[rows.ids].set(rows.ids, mode="drop")
        return touched, jnp.dot(_as_matrix(rows, table_rows).T, gradient, precision="highest")
    first = first_places(rows.ids, table_rows)
    is_first = first == jnp.arange(first.shape[0], dtype=jnp.int32)
    return jnp.where(is_first, rows.ids, PAD), sum_by_id(rows, first, gradient)


@op("sum_by_id")
def sum_by_id(rows: SparseRows, first: jax.Array, gradient: jax.Array) -> jax.Array:
    """[capacity, width]: the terms, added up at each id's `first` entry. Other rows are undefined."""
    return add_terms(jnp.zeros((len(first), gradient.shape[1]), jnp.float32), rows, first, gradient)


def add_terms(sums: jax.Array, rows: SparseRows, places: jax.Array, gradient: jax.Array) -> jax.Array:
    terms = gradient.at[rows.rows].get(mode="clip") * rows.values[:, None]
    return sums.at[places].add(terms, mode="drop", wrap_negative_indices=False)


def _as_matrix(rows: SparseRows, columns: int) -> jax.Array:
    return (
        jnp.zeros((rows.row_count, columns), jnp.float32)
        .at[rows.rows, rows.ids]
        .add(rows.values, mode="drop")
    )
