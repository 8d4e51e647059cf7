"""Makes a batch, on the device, out of rows of a CSR matrix that lives there."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jslide.ops.dispatch import op
from jslide.ops.sparse import PAD, SparseRows, take


class RowQueue(NamedTuple):
    """The entries of a CSR matrix, and some of its rows in the order in which they will be used."""

    ids: jax.Array  # [entries] int32
    values: jax.Array  # [entries] float32
    starts: jax.Array  # [queued] int32: where each queued row's entries begin
    totals: jax.Array  # [queued + 1] int32: the entries of all the queued rows before each


@op("assemble")
def assemble(queue: RowQueue, window: jax.Array, rows: int, capacity: int) -> SparseRows:
    """The queued rows from `window[0]` up to `window[1]`, which must fit, and then empty rows."""
    first, stop = window[0], window[1]
    offsets = queue.totals[jnp.minimum(first + jnp.arange(rows + 1, dtype=jnp.int32), stop)]
    offsets -= offsets[0]
    positions = jnp.arange(capacity, dtype=jnp.int32)
    filled = positions < offsets[-1]
    owners = jnp.cumsum(jnp.zeros(capacity, jnp.int32).at[offsets[1:-1]].add(1, mode="drop"))
    owners = jnp.where(filled, owners, 0)
    sources = jnp.where(filled, take(queue.starts, first + owners) + positions - offsets[owners], PAD)
    return SparseRows(take(queue.ids, sources, PAD), take(queue.values, sources), offsets, owners)
