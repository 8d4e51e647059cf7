"""The sampler of two-tower retrieval: an example's negatives are the other examples' labels."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jslide.errors import ConfigError
from jslide.lsh.active import Active, active_set
from jslide.lsh.unigram import checked_counts
from jslide.ops import noise
from jslide.ops.sparse import PAD, SparseRows, take


@dataclass(frozen=True, eq=False)
class InBatchSampler:
    """The batch's true labels, with the logQ correction for how likely each was to be in the batch.

    The correction is exact where examples have one label each and are shuffled.

    Args:
        counts: [labels], how often each occurs in the training data.
        negatives: Uniform draws to mix in. They reach the labels that few batches have, or none.
    """

    counts: npt.ArrayLike = field(repr=False)
    negatives: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "counts", checked_counts(self.counts))
        if not np.any(self.counts) or not 0 <= self.negatives <= self.labels:
            raise ConfigError(
                f"some count must be above 0, and negatives from 0 to {self.labels}; got {self}."
            )

    @property
    def labels(self) -> int:
        return int(np.size(self.counts))

    def build(self, key: jax.Array, table: jax.Array, queries: jax.Array | None = None) -> jax.Array:
        """[labels]: the log of the probability that one true label is another than this."""
        counts = np.asarray(self.counts, np.float64)
        if not self.negatives:  # a label that occurs after all must not have a probability of 0
            counts = np.maximum(counts, counts[counts > 0].min())
        shares = np.minimum(counts / np.sum(self.counts), 1 - 1e-7)
        return jnp.asarray(np.log1p(-shares), jnp.float32)

    def sample(
        self, tables: jax.Array, key: jax.Array, hidden: jax.Array, positives: SparseRows, row_mask: jax.Array
    ) -> Active:
        drawn = noise.distinct(key, (self.negatives,), self.labels)
        active = active_set(positives, drawn, jnp.zeros_like, self.labels)
        if self.negatives == self.labels:
            return active
        is_true = (positives.ids != PAD) & (positives.values != 0)
        rows = jnp.maximum(row_mask.sum(dtype=jnp.float32), 2)
        others = jnp.maximum(is_true.sum(dtype=jnp.float32) * (rows - 1) / rows, 1)
        log_miss = others * take(tables, active.ids) + math.log1p(-self.negatives / self.labels)
        log_chance = jnp.where(active.ids == PAD, 0, jnp.log(-jnp.expm1(log_miss)))
        excluded = jnp.where(
            is_true, PAD, active.positive_slots
        )  # which are active whatever the batch's labels
        return active._replace(log_chance=log_chance.at[excluded].set(0, mode="drop"))
