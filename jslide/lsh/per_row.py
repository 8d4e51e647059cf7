"""SLIDE's sampler: each row has an active set of its own."""

from __future__ import annotations

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from jslide.errors import ConfigError
from jslide.lsh.active import Active
from jslide.lsh.family import HashFamily
from jslide.lsh.tables import Tables, build_tables, query_codes
from jslide.ops import noise
from jslide.ops.sparse import PAD, SparseRows


@dataclass(frozen=True)
class PerRowSampler:
    """SLIDE's sampler: each row gets its true labels, then those from its buckets, then random ones.

    The loss is not corrected for how labels were chosen: `log_chance` is 0.

    Args:
        labels: Their number.
        family: The hash functions.
        bucket_capacity: Labels a bucket.
        capacity: Of a row's set. Past it, labels from the buckets are trimmed uniformly at random. It
            must hold any row's true labels, or the loss is NaN.
        threshold: How many of a row's buckets a label must be in.
        min_active: Random labels fill a set up to this.
    """

    labels: int
    family: HashFamily
    bucket_capacity: int
    capacity: int
    threshold: int = 1
    min_active: int = 0

    def __post_init__(self) -> None:
        if not 1 <= self.threshold <= self.family.tables:
            raise ConfigError(
                f"threshold must be from 1 to the number of tables, {self.family.tables}; "
                f"got {self.threshold}."
            )

    def for_shard(self, count: int) -> PerRowSampler:
        labels, capacity, least = (-(-n // count) for n in (self.labels, self.capacity, self.min_active))
        return replace(self, labels=labels, capacity=capacity, min_active=least)

    def build(self, key: jax.Array, table: jax.Array, queries: jax.Array | None = None) -> Tables:
        """Tables under new hash functions."""
        return self._hash(self.family.draw(noise.fold_in(key, 0), table.shape[1]), key, table)

    def rebuild(
        self, tables: Tables, key: jax.Array, table: jax.Array, queries: jax.Array | None = None
    ) -> Tables:
        """Tables of the current weights, under the same hash functions."""
        return self._hash(tables.functions, key, table)

    def sample(
        self, tables: Tables, key: jax.Array, hidden: jax.Array, positives: SparseRows, row_mask: jax.Array
    ) -> Active:
        rows, row_mask = hidden.shape[0], row_mask.astype(bool)
        least = min(self.min_active, self.labels, self.capacity)
        codes = query_codes(self.family, tables, jax.lax.stop_gradient(hidden))
        stored = tables.slots[jnp.arange(self.family.tables)[None, :], codes].reshape(rows, -1)
        drawn = noise.distinct(noise.fold_in(key, 0), (rows, least), self.labels)
        candidates, found, spare = _merge(stored, drawn, self.threshold)

        true_ids = jnp.where(row_mask[positives.rows], positives.ids, PAD)
        true_slots, true_counts = _slots_in_rows(true_ids, positives.rows, rows)
        negative = row_mask[:, None] & ~_first_mentions(candidates, true_ids, positives.rows)

        found &= negative
        found_slots, kept = _choose(noise.fold_in(key, 1), found, true_counts, self.capacity)
        slots = found_slots
        if least:
            spare_slots, _ = _choose(noise.fold_in(key, 2), spare & negative, true_counts + kept, least)
            slots = jnp.minimum(found_slots, spare_slots)

        ids = jnp.full((rows, self.capacity), PAD, jnp.int32)
        ids = ids.at[jnp.arange(rows)[:, None], slots].set(candidates, mode="drop")
        ids = ids.at[positives.rows, true_slots].set(true_ids, mode="drop")
        trimmed = found.sum(dtype=jnp.int32) - kept.sum(dtype=jnp.int32)
        log_chance = jnp.where(true_counts > self.capacity, jnp.nan, 0).astype(jnp.float32)
        return Active(ids, jnp.broadcast_to(log_chance[:, None], ids.shape), true_slots, trimmed)

    def _hash(self, functions: object, key: jax.Array, table: jax.Array) -> Tables:
        real = table[: self.labels]
        return build_tables(
            self.family, functions, noise.fold_in(key, 1), real, self.bucket_capacity, centred=False
        )


def _merge(stored: jax.Array, drawn: jax.Array, threshold: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each row's ids in order, and two masks over the first mention of each.

    One marks the ids stored at least `threshold` times, and the other those drawn ids that are not.
    """
    # The low bit sorts an id's one draw ahead of its stored copies. uint32 has room for it beside `PAD`.
    one = np.uint32(1)
    keys = jnp.concatenate([drawn.astype(jnp.uint32) << one, stored.astype(jnp.uint32) << one | one], axis=1)
    keys = jax.lax.sort(keys, dimension=1, is_stable=False)

    def ahead(steps: int) -> jax.Array:
        return jnp.pad(keys[:, steps:], ((0, 0), (0, steps)))

    ids = (keys >> one).astype(jnp.int32)
    first = (ids != PAD) & (ids != jnp.pad(ids[:, :-1], ((0, 0), (1, 0)), constant_values=PAD))
    was_drawn = keys & one == 0
    enough = jnp.where(was_drawn, ahead(threshold), ahead(threshold - 1)) == keys | one
    return ids, first & enough, was_drawn & ~enough


def _slots_in_rows(ids: jax.Array, rows: jax.Array, row_count: int) -> tuple[jax.Array, jax.Array]:
    """Each entry's rank among its row's distinct ids (`PAD` for `PAD`), and each row's number of them."""
    entries = jnp.arange(ids.shape[0], dtype=jnp.int32)
    rows, ids, entries = jax.lax.sort((rows, ids, entries), num_keys=2, is_stable=False)
    repeated = (rows == jnp.roll(rows, 1)) & (ids == jnp.roll(ids, 1)) & (jnp.arange(ids.shape[0]) > 0)
    new = ((ids != PAD) & ~repeated).astype(jnp.int32)
    counts = jnp.zeros(row_count, jnp.int32).at[rows].add(new)
    ranks = jnp.cumsum(new) - 1 - (jnp.cumsum(counts) - counts)[rows]
    return jnp.zeros_like(ids).at[entries].set(jnp.where(ids == PAD, PAD, ranks), unique_indices=True), counts


def _first_mentions(candidates: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Marks where each id first stands in its row of the sorted `candidates`.

    A search keeps the true labels out of the sort, in which every row would need room for the longest.
    """
    width = candidates.shape[1]
    positions = jnp.zeros_like(ids)  # grows to the number of smaller candidates
    for bit in reversed(range(width.bit_length())):
        further = positions + (1 << bit)
        smaller = candidates.at[rows, further - 1].get(mode="fill", fill_value=PAD) < ids
        positions = jnp.where(smaller, further, positions)
    present = candidates.at[rows, positions].get(mode="fill", fill_value=PAD) == ids
    return (
        jnp.zeros(candidates.shape, bool)
        .at[rows, jnp.where(present, positions, width)]
        .set(True, mode="drop")
    )


def _choose(key: jax.Array, offered: jax.Array, start: jax.Array, stop: int) -> tuple[jax.Array, jax.Array]:
    """Slots from each row's `start` up to `stop` for the entries `offered`, else `PAD`; and how many got one.

    Those kept are a run of the offered, taken as a circle, from a random start: all are equally likely.
    They stay in order of id, which makes the gathers that follow reuse the cache.
    """
    ranks = jnp.cumsum(offered, axis=1, dtype=jnp.int32) - 1
    count = ranks[:, -1:] + 1
    kept = jnp.clip(stop - start[:, None], 0, count)
    first = noise.below(key, count.shape, jnp.maximum(count, 1))
    wrapped = jnp.maximum(first + kept - count, 0)
    chosen = offered & ((ranks < wrapped) | ((ranks >= first) & (ranks < first + kept)))
    slots = start[:, None] + jnp.where(ranks < wrapped, ranks, ranks - first + wrapped)
    return jnp.where(chosen, slots, PAD), kept[:, 0]
