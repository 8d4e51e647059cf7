"""The active set, and the protocol of the samplers that choose it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jslide.ops.duplicates import first_indices
from jslide.ops.sparse import PAD, SparseRows, take

ALIGNMENT = 16  # of a shared set's size, which keeps the rows of its matrix products aligned


class Active(NamedTuple):
    """The labels that a step scores: one set for the batch, or one for each row.

    Attributes:
        ids: [slots] or [rows, slots] int32, distinct within a set, with `PAD` in an empty slot.
        log_chance: Shaped like `ids`: the log of the probability that each label was drawn.
        positive_slots: [positives] int32: each true label's slot in its set, and `PAD` for an empty slot.
        trimmed: How many negatives were drawn but found no room.
    """

    ids: jax.Array
    log_chance: jax.Array
    positive_slots: jax.Array
    trimmed: jax.Array | int = 0


class Sampler(Protocol):
    """Chooses the active set. Its methods must be pure, and it must not change once a head has it.

    `check_sampler` tests one. To divide its work when the labels are split over devices, it may also have a
    `for_shard(count)`, which gives the sampler for one of `count` equal blocks of the labels.
    """

    def build(self, key: jax.Array, table: jax.Array, queries: jax.Array | None = None) -> Any:
        """Makes whatever `sample` reads, as a pytree.

        Args:
            key: A random key.
            table: [labels, width], the label vectors.
            queries: [n, width], recent hidden vectors, of which some may be zero.
        """

    def sample(
        self, tables: Any, key: jax.Array, hidden: jax.Array, positives: SparseRows, row_mask: jax.Array
    ) -> Active:
        """Draws an active set.

        Args:
            tables: What `build` made.
            key: A random key.
            hidden: [rows, width].
            positives: The true labels, every one of which must be in the set.
            row_mask: [rows], false for padding.
        """


class ByIdentity:
    """Stands for a sampler that holds arrays, which `jax.jit` could neither hash nor compare."""

    def __init__(self, sampler: Sampler) -> None:
        self.__wrapped__ = sampler

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __hash__(self) -> int:
        return id(self.__wrapped__)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other.__wrapped__ is self.__wrapped__


def as_static(sampler: Sampler) -> Sampler:
    try:
        hash((sampler, *jax.tree.leaves(sampler)))
    except TypeError:
        return ByIdentity(sampler)
    return sampler


def active_set(
    positives: SparseRows, drawn: jax.Array, log_chance: Callable[[jax.Array], jax.Array], labels: int
) -> Active:
    """Makes one shared set of the batch's true labels and some drawn ones.

    Args:
        positives: The true labels.
        drawn: [n] ids, which may repeat, or be `PAD` or -1.
        log_chance: From ids to the log of the probability that each is among `drawn` at least once.
        labels: Their number.
    """
    count = positives.ids.shape[0]
    padding = jnp.full(-(count + drawn.shape[0]) % ALIGNMENT, PAD, jnp.int32)
    candidates = jnp.concatenate([positives.ids, jnp.where(drawn < 0, PAD, drawn).astype(jnp.int32), padding])
    first = first_indices(candidates, labels)
    slots = jnp.arange(candidates.shape[0], dtype=jnp.int32)
    ids = jnp.where(first == slots, candidates, PAD)
    # XLA would make the ids in one kernel with the probabilities, and the gather would wait for those.
    ids, positive_slots = jax.lax.optimization_barrier((ids, first[:count]))
    is_sampled = (slots >= count) & (ids != PAD)
    probabilities = log_chance(jnp.minimum(candidates, labels - 1)).astype(jnp.float32)
    return Active(ids, jnp.where(is_sampled, probabilities, 0.0), positive_slots)


def with_certain(active: Active, extra: jax.Array, labels: int) -> Active:
    """Adds [n] ids, or `PAD`, to a shared set. They are always there, so their probability is 1."""
    extra = jnp.pad(extra, (0, -len(extra) % ALIGNMENT), constant_values=PAD)
    candidates = jnp.concatenate([active.ids, extra])
    first = first_indices(candidates, labels)
    ids = jnp.where(first == jnp.arange(len(first), dtype=jnp.int32), candidates, PAD)
    log_chance = jnp.pad(active.log_chance, (0, len(extra))).at[first[len(active.ids) :]].set(0, mode="drop")
    return active._replace(ids=ids, log_chance=log_chance)


def packed(active: Active, labels: int) -> Active:
    """A shared set with its empty slots last, and no more slots than there are labels."""
    filled, slots = active.ids != PAD, min(len(active.ids), labels + -labels % ALIGNMENT)
    positions = jnp.where(filled, jnp.cumsum(filled, dtype=jnp.int32) - 1, PAD)
    return active._replace(
        ids=jnp.full(slots, PAD, jnp.int32).at[positions].set(active.ids, mode="drop"),
        log_chance=jnp.zeros(slots, jnp.float32).at[positions].set(active.log_chance, mode="drop"),
        positive_slots=take(positions, active.positive_slots, PAD),
    )
