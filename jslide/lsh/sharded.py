"""Runs any sampler on one shard of the labels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jslide.lsh.active import Active, Sampler
from jslide.ops import noise
from jslide.ops.shards import Shards
from jslide.ops.sparse import PAD, SparseRows


@dataclass(frozen=True)
class ShardSampler:
    """Takes one shard's block of the label table, and gives active ids within that block.

    A sampler with a `for_shard(count)` draws each shard's share apart. Any other draws from all labels on
    every shard, which keeps its own: that is as right, but does not divide the work.
    """

    sampler: Sampler
    labels: int
    shards: Shards

    def build(self, key: jax.Array, table: jax.Array, queries: jax.Array, before: Any = None) -> Any:
        """Given the state `before`, a sampler that has a `rebuild` keeps its hash functions."""
        sampler, key = self._own(key)
        table = table if self._divides else self.shards.join(table)[: self.labels]
        if before is not None and hasattr(sampler, "rebuild"):
            return self.shards.stack(sampler.rebuild(self.shards.unstack(before), key, table, queries))
        return self.shards.stack(sampler.build(key, table, queries))

    def sample(
        self, state: Any, key: jax.Array, hidden: jax.Array, positives: SparseRows, row_mask: jax.Array
    ) -> Active:
        (sampler, key), shards, state = self._own(key), self.shards, self.shards.unstack(state)
        block = shards.block(self.labels)
        own = positives._replace(ids=shards.local_ids(positives.ids, block))
        active = sampler.sample(state, key, hidden, own if self._divides else positives, row_mask)
        if shards.axis is None:
            return active
        ids = active.ids if self._divides else shards.local_ids(active.ids, block)
        return active._replace(
            ids=jnp.where(shards.global_ids(ids, block) < self.labels, ids, PAD),  # the rest is padding
            positive_slots=jnp.where(own.ids == PAD, PAD, active.positive_slots),
            trimmed=shards.sum(active.trimmed) if self._divides else active.trimmed,
        )

    @property
    def _divides(self) -> bool:
        return self.shards.axis is not None and hasattr(self.sampler, "for_shard")

    def _own(self, key: jax.Array) -> tuple[Any, jax.Array]:
        if not self._divides:
            return self.sampler, key
        return self.sampler.for_shard(self.shards.count), noise.fold_in(key, self.shards.index())  # type: ignore[attr-defined]
