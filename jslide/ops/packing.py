"""Moves tokens between a flat stream and padded rows. Each move, and its gradient, is a gather."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jslide.ops.shards import WHOLE, Shards
from jslide.ops.sparse import PAD, SparseRows, take

KEPT = "kept"  # the `checkpoint_name` of results that a backward pass over a stream should not work out again


class Packing(NamedTuple):
    """Where each token lies. The stream and the rows are lengthened so that the shards get equal parts."""

    ids: jax.Array  # [capacity]: the stream, with `PAD` for each token that is left out
    slots: jax.Array  # [capacity]: each token's position in the flattened rows, or `PAD`
    indices: jax.Array  # [rows, length]: each slot's position in the stream, or `PAD`
    lengths: jax.Array  # [rows]
    shards: Shards

    @classmethod
    def of(cls, tokens: SparseRows, longest: int, shards: Shards) -> Packing:
        """Keeps the first `longest` tokens of each row."""
        ids, owners = (
            jnp.pad(x, (0, -len(x) % shards.count), constant_values=fill)
            for x, fill in ((tokens.ids, PAD), (tokens.rows, 0))
        )
        offsets = jnp.pad(tokens.offsets, (0, -tokens.row_count % shards.count), mode="edge")
        rows = len(offsets) - 1
        before = jnp.cumulative_sum((ids != PAD).astype(jnp.int32), include_initial=True)
        starts = before[offsets]
        positions = before[:-1] - starts[owners]
        kept = (ids != PAD) & (positions < longest)
        slots = jnp.where(kept, owners * longest + positions, PAD)
        stream = jnp.arange(len(ids), dtype=jnp.int32)
        indices = jnp.full(rows * longest, PAD, jnp.int32).at[slots].set(stream, mode="drop")
        lengths = jnp.minimum(jnp.diff(starts), longest)
        return cls(jnp.where(kept, ids, PAD), slots, indices.reshape(rows, longest), lengths, shards)

    def to_rows(self, stream: jax.Array) -> jax.Array:
        """[capacity, width] as [rows, length, width], with zeros for padding."""
        return _move(self.shards, stream, self.indices.ravel(), self.slots).reshape(*self.indices.shape, -1)

    def to_stream(self, rows: jax.Array) -> jax.Array:
        """[rows, length, ...] as [capacity, width], with zeros in empty slots. Padding is never read."""
        return _move(self.shards, rows.reshape(self.indices.size, -1), self.slots, self.indices.ravel())


def constrain(x: jax.Array, shards: Shards, *, split: bool) -> jax.Array:
    """Has the compiler split the first axis over the shards, or give each of them all of it."""
    where = shards.sharding(shards.split if split else WHOLE)
    return x if where is None else jax.lax.with_sharding_constraint(x, where)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _move(shards: Shards, x: jax.Array, sources: jax.Array, inverse: jax.Array) -> jax.Array:
    """`x[sources]`. No source repeats, so the gradient needs no scatter-add, only the `inverse` move."""
    moved = take(constrain(x, shards, split=False), constrain(sources, shards, split=True))
    return constrain(moved, shards, split=True)


_move.defvjp(
    lambda shards, x, sources, inverse: (_move(shards, x, sources, inverse), (inverse, sources)),
    lambda shards, reverse, grad: (_move(shards, grad, *reverse), None, None),
)
