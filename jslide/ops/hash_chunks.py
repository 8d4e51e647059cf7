"""Hashing a table a block of rows at a time, so that no temporary is the size of the table."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jslide.ops.chunks import in_chunks
from jslide.ops.label_vectors import directions

_CHUNK_VALUES = 1 << 24  # 64 MB of float32, which keeps a GPU busy


def hash_in_chunks(
    hash_rows: Callable[[jax.Array], jax.Array],
    vectors: jax.Array,
    centre: jax.Array | None,
    tables: int,
    values_per_row: int = 0,
) -> jax.Array:
    """[n, tables] int32. `hash_rows` gets float32 rows, as v / |v| - centre if there is a `centre`.

    `values_per_row` is the size, for one row, of the largest temporary of `hash_rows`.
    """
    count, width = vectors.shape
    if not count or not tables:
        return jnp.zeros((count, tables), jnp.int32)
    size = max(_CHUNK_VALUES // max(values_per_row, width, tables), 1)

    def hash_chunk(rows: jax.Array) -> jax.Array:
        rows = rows.astype(jnp.float32)
        if centre is not None:
            rows = directions(rows) - centre.astype(jnp.float32)[None]
        return hash_rows(rows)

    return in_chunks(hash_chunk, vectors, size)


def join_digits(digits: jax.Array, base: int) -> jax.Array:
    """[n, tables] codes from [n, digits, tables] int32. The first digit is the most significant."""
    positions = jnp.array([base**position for position in reversed(range(digits.shape[1]))], jnp.int32)
    return (digits * positions[None, :, None]).sum(axis=1, dtype=jnp.int32)
