"""Sparse arrays of fixed shape, as they pass between the layers."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

# Marks an empty place. -1 would wrap around, and the row count is a real row once a table is padded.
PAD = 2**31 - 1


class SparseRows(NamedTuple):
    """A batch as flat CSR. Any entry may be empty, with the id `PAD`; its value is then ignored."""

    ids: jax.Array  # [capacity] int32
    values: jax.Array  # [capacity] float32
    offsets: jax.Array  # [rows + 1] int32: row r has the entries from offsets[r] up to offsets[r + 1]
    rows: jax.Array  # [capacity] int32: the row of each entry, and any real row for an empty one

    @property
    def row_count(self) -> int:
        return self.offsets.shape[0] - 1

    @classmethod
    def from_padded(cls, ids: jax.Array, values: jax.Array | None = None) -> SparseRows:
        """From `ids` and `values` of shape [rows, most a row]. A negative id, or `PAD`, is an empty place."""
        ids = jnp.asarray(ids, jnp.int32)
        count, width = ids.shape
        values = jnp.ones(ids.shape, jnp.float32) if values is None else jnp.asarray(values, jnp.float32)
        offsets = jnp.arange(count + 1, dtype=jnp.int32) * width
        rows = jnp.repeat(jnp.arange(count, dtype=jnp.int32), width)
        return cls(jnp.where(ids < 0, PAD, ids).ravel(), values.ravel(), offsets, rows)


class RowGrad(NamedTuple):
    """The gradient of a table, as the rows in which it is not zero."""

    ids: jax.Array  # [n] int32, distinct apart from `PAD`
    values: jax.Array  # [n, ...]; undefined beside `PAD`


class DirectionGrad(NamedTuple):
    """Like `RowGrad`, but by the rows scaled to length 1. The update converts it as it reads each row."""

    ids: jax.Array
    values: jax.Array


def take(table: jax.Array, ids: jax.Array, fill: float = 0) -> jax.Array:
    """`table[ids]`, with `fill` for `PAD`."""
    return table.at[ids].get(mode="fill", fill_value=fill, wrap_negative_indices=False)
