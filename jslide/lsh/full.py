"""The control that samples nothing."""

from __future__ import annotations

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jslide.lsh.active import ALIGNMENT, Active
from jslide.ops.sparse import PAD, SparseRows


@dataclass(frozen=True)
class FullSampler:
    """Every label is active: the full softmax.

    Args:
        labels: Their number.
    """

    labels: int

    def for_shard(self, count: int) -> FullSampler:
        return FullSampler(-(-self.labels // count))

    def build(self, key: jax.Array, table: jax.Array, queries: jax.Array | None = None) -> None:
        return None

    def sample(
        self, tables: None, key: jax.Array, hidden: jax.Array, positives: SparseRows, row_mask: jax.Array
    ) -> Active:
        slots = jnp.arange(self.labels + -self.labels % ALIGNMENT, dtype=jnp.int32)
        ids = jnp.where(slots < self.labels, slots, PAD)
        return Active(ids, jnp.zeros(ids.shape, jnp.float32), positives.ids)
