"""The active set, and the protocol of the samplers that choose it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jslide.ops.duplicates import first_places
from jslide.ops.sparse import PAD, SparseRows

ALIGNMENT = 16  # of a shared set's size, which keeps the rows of its matrix products aligned


class Active(NamedTuple):
    """The labels that a step scores: one set for the batch, or one for each row."""

    ids: jax.Array  # [slots] or [rows, slots] int32, distinct within a set; `PAD` in an empty slot
    log_chance: jax.Array  # shaped like ids: the log of the chance that each label was drawn
    positive_slots: jax.Array  # [positives] int32: each true label's slot in its set; `PAD` if it is empty
    trimmed: jax.Array | int = 0  # negatives that were drawn but found no room


class Sampler(Protocol):
    """Chooses the active set. It must be hashable, as a frozen dataclass is, and its methods pure."""

    def build(self, key: jax.Array, table: jax.Array, queries: jax.Array | None = None) -> Any:
        """Whatever `sample` reads, as a pytree, from the [labels, width] table and recent hidden vectors."""

    def sample(
        self, tables: Any, key: jax.Array, hidden: jax.Array, positives: SparseRows, row_mask: jax.Array
    ) -> Active:
        """An active set that has every id of `positives`. `hidden` is [rows, width] and `row_mask` [rows]."""


def active_set(
    positives: SparseRows, drawn: jax.Array, log_chance: Callable[[jax.Array], jax.Array], labels: int
) -> Active:
    """One shared set of the batch's true labels and the `drawn` ones, which may repeat, or be `PAD` or -1.

    `log_chance(ids)` is the log of the chance that each id is among `drawn` at least once.
    """
    count = positives.ids.shape[0]
    padding = jnp.full(-(count + drawn.shape[0]) % ALIGNMENT, PAD, jnp.int32)
    candidates = jnp.concatenate([positives.ids, jnp.where(drawn < 0, PAD, drawn).astype(jnp.int32), padding])
    first = first_places(candidates, labels)
    slots = jnp.arange(candidates.shape[0], dtype=jnp.int32)
    ids = jnp.where(first == slots, candidates, PAD)
    by_chance = (slots >= count) & (ids != PAD)
    chances = log_chance(jnp.minimum(candidates, labels - 1)).astype(jnp.float32)
    return Active(ids, jnp.where(by_chance, chances, 0.0), first[:count])
