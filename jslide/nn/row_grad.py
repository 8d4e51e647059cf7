"""The gradient of a table, as the rows in which it is not zero."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jslide.ops.duplicates import first_places
from jslide.ops.shards import ONE_SHARD, Shards
from jslide.ops.sparse import PAD


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowGrad:
    """The gradient of a table, as the rows in which it is not zero. It unpacks as `ids, values`.

    Args:
        ids: [n] row ids, distinct apart from empty places, which are `PAD` or negative.
        values: [n, ...], a row for each id. Those of empty places are ignored.
        by_direction: Set by the head: the gradient by the same rows at length 1. The update kernel makes
            `values` from it as it reads each row, so within one jitted step `values` is never computed.
        shards: Set by a table that is split. Each shard's part then names only that shard's rows.
    """

    ids: jax.Array
    values: jax.Array
    _: dataclasses.KW_ONLY
    by_direction: jax.Array | None = None
    shards: Shards = dataclasses.field(default=ONE_SHARD, metadata={"static": True})

    def __iter__(self) -> Iterator[jax.Array]:
        return iter((self.ids, self.values))

    def __getitem__(self, place: int) -> jax.Array:
        return tuple(self)[place]

    def _replace(self, **changes: Any) -> RowGrad:
        return dataclasses.replace(self, by_direction=None, **changes)


def merge_rows(table_rows: int, *gradients: RowGrad) -> RowGrad:
    """The sum of gradients of one table. Their ids may repeat; those of the result do not."""
    ids = jnp.concatenate([gradient.ids for gradient in gradients])
    values = jnp.concatenate([gradient.values.astype(jnp.float32) for gradient in gradients])
    first = first_places(ids, table_rows)
    distinct = jnp.where(first == jnp.arange(ids.shape[0], dtype=jnp.int32), ids, PAD)
    return RowGrad(distinct, jnp.zeros_like(values).at[first].add(values, mode="drop"))


def to_dense(table_rows: int, gradient: RowGrad) -> jax.Array:
    zeros = jnp.zeros((table_rows, *gradient.values.shape[1:]), jnp.float32)
    return zeros.at[gradient.ids].set(gradient.values.astype(jnp.float32), mode="drop")
