"""Sparse arrays of fixed shape, as they pass between the layers."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

# Marks an empty slot. -1 would wrap around, and the row count is a real row once a table is padded.
PAD = 2**31 - 1


class SparseRows(NamedTuple):
    """A batch of sparse rows as flat CSR, of a fixed capacity.

    Any entry may be empty, with the id `PAD`; its value is then ignored. `from_padded` makes one.

    Attributes:
        ids: [capacity] int32, each entry's column.
        values: [capacity] float32.
        offsets: [rows + 1] int32. Row r has the entries from `offsets[r]` up to `offsets[r + 1]`.
        rows: [capacity] int32, the row of each entry, and any real row for an empty one.
    """

    ids: jax.Array
    values: jax.Array
    offsets: jax.Array
    rows: jax.Array

    @property
    def row_count(self) -> int:
        return self.offsets.shape[0] - 1

    @classmethod
    def from_padded(cls, ids: jax.Array, values: jax.Array | None = None) -> SparseRows:
        """Makes rows from two arrays of shape [rows, most a row].

        Args:
            ids: A negative one, or `PAD`, is an empty slot.
            values: By default all 1.
        """
        ids = jnp.asarray(ids, jnp.int32)
        count, width = ids.shape
        values = jnp.ones(ids.shape, jnp.float32) if values is None else jnp.asarray(values, jnp.float32)
        offsets = jnp.arange(count + 1, dtype=jnp.int32) * width
        rows = jnp.repeat(jnp.arange(count, dtype=jnp.int32), width)
        return cls(jnp.where(ids < 0, PAD, ids).ravel(), values.ravel(), offsets, rows)


def stack_rows(first: SparseRows, second: SparseRows) -> SparseRows:
    """The rows of both. The spare capacity of `first` becomes empty entries of its last row."""
    moved = second._replace(offsets=second.offsets + len(first.ids), rows=second.rows + first.row_count)
    return SparseRows(
        *map(jnp.concatenate, zip(first._replace(offsets=first.offsets[:-1]), moved, strict=True))
    )


def take(table: jax.Array, ids: jax.Array, fill: float = 0) -> jax.Array:
    """`table[ids]`, with `fill` for `PAD`."""
    return table.at[ids].get(mode="fill", fill_value=fill, wrap_negative_indices=False)
