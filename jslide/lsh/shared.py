"""The default sampler: one active set for the whole batch, from hash tables and uniform draws."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from jslide.errors import ConfigError
from jslide.lsh.active import Active, active_set
from jslide.lsh.family import HashFamily
from jslide.lsh.full import FullSampler
from jslide.lsh.simhash import SimHash
from jslide.lsh.tables import Tables, build_tables, query_codes
from jslide.ops import noise
from jslide.ops.signs import MAX_DIGITS
from jslide.ops.sparse import PAD, SparseRows, take

TABLE_SHARE = 0.25  # of the negatives. The uniform rest bounds every label's weight


@dataclass(frozen=True)
class SharedSampler:
    """The batch's true labels and a sample of the others, each with the exact probability that it was drawn.

    Args:
        labels: Their number.
        negatives: The draws: a quarter from the buckets that the rows hash to, and the rest uniform. If they
            cover all labels, all are active.
        tables: Hash tables. With 0, every draw is uniform.
        bucket_capacity: Labels a bucket.
        family: Replaces the default `SimHash`, and its number of tables.
        weighted: False leaves out the logQ correction. That is biased: it pushes rare
            labels down less, which helps labels that are known mostly by their text.
    """

    labels: int
    negatives: int
    tables: int = 4
    bucket_capacity: int = 64
    family: HashFamily | None = None
    weighted: bool = True

    def __post_init__(self) -> None:
        if min(self.labels, self.negatives, self.bucket_capacity) < 1 or self.tables < 0:
            raise ConfigError(f"a sampler's sizes must be at least 1, and its tables at least 0; got {self}.")
        if (family := self._family()) and self.negatives <= family.tables:
            raise ConfigError(
                f"{self.negatives} negatives a device leave no room to read each of {family.tables} tables. "
                "Make the active set larger, or use fewer tables."
            )

    def for_shard(self, count: int) -> SharedSampler:
        return replace(self, labels=-(-self.labels // count), negatives=-(-self.negatives // count))

    def build(self, key: jax.Array, table: jax.Array, queries: jax.Array | None = None) -> Tables | None:
        """New hash functions, and tables of the labels. `queries` are recent hidden vectors, to centre on."""
        if (family := self._family()) is None:
            return None
        return self._hash(family, family.draw(noise.fold_in(key, 0), table.shape[1]), key, table, queries)

    def rebuild(
        self, tables: Tables | None, key: jax.Array, table: jax.Array, queries: jax.Array | None = None
    ) -> Tables | None:
        """Like `build`, but under the same hash functions."""
        if (family := self._family()) is None or tables is None:
            return None
        return self._hash(family, tables.functions, key, table, queries)

    def sample(
        self,
        tables: Tables | None,
        key: jax.Array,
        hidden: jax.Array,
        positives: SparseRows,
        row_mask: jax.Array,
    ) -> Active:
        if self.negatives >= self.labels:
            return FullSampler(self.labels).sample(None, key, hidden, positives, row_mask)
        read = jnp.zeros(0, jnp.int32)
        if (family := self._family()) is not None:
            assert tables is not None, "pass the tables that `build` made"
            codes = jnp.where(row_mask[:, None], query_codes(family, tables, hidden), PAD)
            read, probes, reads = self._read(tables, noise.fold_in(key, 0), codes)
        draws = self.negatives - read.shape[0]

        def log_chance(ids: jax.Array) -> jax.Array:
            log_miss = jnp.full(ids.shape, math.log1p(-draws / self.labels), jnp.float32)
            if tables is not None and family is not None:
                cells = _cells(tables, take(tables.bucket_of, ids))
                visits, fill = (take(x.ravel(), cells).astype(jnp.float32) for x in (probes, tables.fill))
                each = jnp.where(fill > reads, jnp.log1p(-reads / fill), -1e3)
                log_miss += jnp.sum(visits * each, axis=1)
            return jnp.log(-jnp.expm1(log_miss))

        drawn = jnp.concatenate([read, noise.distinct(noise.fold_in(key, 1), (draws,), self.labels)])
        return active_set(positives, drawn, log_chance if self.weighted else jnp.zeros_like, self.labels)

    def _family(self) -> HashFamily | None:
        if not self.tables or self.negatives >= self.labels:
            return None
        digits = round(math.log2(buckets_for(self.labels, self.bucket_capacity)))
        return self.family or SimHash(self.tables, min(digits, MAX_DIGITS))

    def _hash(
        self, family: HashFamily, functions: Any, key: jax.Array, table: jax.Array, queries: jax.Array | None
    ) -> Tables:
        key = noise.fold_in(key, 1)
        return build_tables(
            family, functions, key, table, self.bucket_capacity, centred=True, queries=queries
        )

    def _read(self, tables: Tables, key: jax.Array, codes: jax.Array) -> tuple[jax.Array, jax.Array, int]:
        """What the probes read, how many of them each bucket got, and the slots that each read."""
        rows, count = codes.shape
        budget = max(1, int(self.negatives * TABLE_SHARE) // count)  # of a table
        if budget < rows:
            first = noise.below(noise.fold_in(key, 0), (), rows)
            codes = take(codes, (first + jnp.arange(budget, dtype=jnp.int32)) % rows)
        reads = min(max(1, budget // rows), self.bucket_capacity)
        cells = _cells(tables, codes)
        fill = take(tables.fill.ravel(), cells)[..., None]
        stored, along = jnp.maximum(fill, 1), jnp.arange(reads, dtype=jnp.int32)[None, None, :]
        slots = (noise.below(noise.fold_in(key, 1), fill.shape, stored) + along) % stored
        buckets = tables.slots.reshape(-1, self.bucket_capacity)
        read = buckets.at[cells[..., None], slots].get(mode="fill", fill_value=PAD)
        probes = jnp.zeros(tables.fill.size, jnp.int32).at[cells].add(1, mode="drop")
        return read.ravel(), probes, reads


def buckets_for(labels: int, capacity: int) -> int:
    """Buckets that are half full on average, so that few overflow."""
    return max(2, 2 * labels // capacity)


def _cells(tables: Tables, codes: jax.Array) -> jax.Array:
    """[n, tables] codes as numbers among all tables' buckets. XLA fuses a gather by one index better."""
    count, buckets = tables.fill.shape
    return jnp.where(codes == PAD, PAD, codes + buckets * jnp.arange(count, dtype=jnp.int32)[None, :])
