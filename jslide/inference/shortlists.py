"""Hash tables that give each row a shortlist of labels, with no knowledge of its true ones."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jslide.lsh.families import digits_for, make_family
from jslide.lsh.family import HashFamily
from jslide.lsh.per_row import PerRowSampler
from jslide.lsh.tables import Tables
from jslide.ops.label_vectors import LabelVectors, directions
from jslide.ops.sparse import PAD, SparseRows, take

_CHUNK_VALUES = 1 << 22


class Shortlister(Protocol):
    """A frozen dataclass."""

    def build(self, vectors: LabelVectors, labels: jax.Array | int) -> Any:
        """Tables of the first `labels` rows, as a pytree of arrays."""

    def candidates(self, tables: Any, queries: jax.Array, k: int) -> jax.Array:
        """[rows, n] ids, distinct apart from `PAD`. Rows past `labels` may be among them."""


def choose_shortlister(settings: Mapping[str, Any], labels: int) -> Shortlister:
    """A per-row model learnt to rank only what its own hash finds, so it keeps that hash."""
    if settings.get("sampler") != "per_row":
        return NearestCentroids()
    name, capacity = settings.get("hash", "simhash"), settings.get("bucket_capacity") or 128
    shape = settings.get("bin_size", 8), settings.get("overlapping_digits", False)
    digits = settings.get("digits") or digits_for(name, 4 * labels / capacity, *shape)
    family = make_family(name, settings.get("tables") or 50, digits, *shape)
    return BucketUnion(family, capacity, settings.get("threshold", 1), settings.get("seed", 0))


@dataclass(frozen=True)
class BucketUnion:
    """What the per-row sampler finds for a row with no true labels, with no trimming and no random fill."""

    family: HashFamily
    bucket_capacity: int
    threshold: int
    seed: int

    def build(self, vectors: LabelVectors, labels: jax.Array | int) -> Tables:
        return self._sampler(len(vectors.table)).build(jax.random.key(self.seed), vectors.table)

    def candidates(self, tables: Tables, queries: jax.Array, k: int) -> jax.Array:
        none = SparseRows.from_padded(jnp.full((len(queries), 1), PAD))
        sampler, real = self._sampler(len(tables.bucket_of)), jnp.ones(len(queries), bool)
        return sampler.sample(tables, jax.random.key(self.seed), queries, none, real).ids

    def _sampler(self, labels: int) -> PerRowSampler:
        capacity = min(self.family.tables * self.bucket_capacity, labels)
        return PerRowSampler(labels, self.family, self.bucket_capacity, capacity, self.threshold)


class CentroidTable(NamedTuple):
    means: jax.Array  # [buckets, width]: a row's product with one, plus its shift, ranks that bucket
    shifts: jax.Array  # [buckets]: -inf for an empty bucket
    offsets: jax.Array  # [buckets + 1]
    labels: jax.Array  # [rows], by bucket


@dataclass(frozen=True)
class NearestCentroids:
    """A label's code is the nearest of some learned directions (spherical k-means).

    A row reads whole buckets, the most promising first, until it has its share. No label is ever evicted.
    Building costs buckets x labels and a query buckets + reads, so both grow as the root of the labels.
    """

    buckets_per_root: float = 2.0
    reads_per_root: float = 12.0
    rounds: int = 6
    samples_per_bucket: int = 32

    def build(self, vectors: LabelVectors, labels: jax.Array | int) -> CentroidTable:
        rows, width = vectors.table.shape
        buckets = min(math.ceil(self.buckets_per_root * math.sqrt(rows)), rows)
        samples = min(buckets * self.samples_per_bucket, rows)
        spread = (jnp.arange(samples, dtype=jnp.float32) / samples * jnp.float32(labels)).astype(jnp.int32)
        sample = directions(take(vectors.table, spread))
        centre = sample.mean(axis=0, keepdims=True)
        sample = directions(sample - centre)

        def improve(_: jax.Array, centroids: jax.Array) -> jax.Array:
            codes = jax.lax.map(lambda x: jnp.argmax(centroids @ x), sample, batch_size=size)
            return directions((1e-3 * centroids).at[codes].add(sample))  # an empty bucket stays put

        size = min(max(_CHUNK_VALUES // max(buckets, width), 1024), rows)
        centroids = jax.lax.fori_loop(0, self.rounds, improve, sample[:: samples // buckets][:buckets])

        def assign(chunk: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            ids = chunk * size + jnp.arange(size, dtype=jnp.int32)
            part = take(vectors.table, ids).astype(jnp.float32)
            code = jnp.argmax((directions(part) - centre) @ centroids.T, axis=1).astype(jnp.int32)
            code = jnp.where(ids < labels, code, buckets)
            if vectors.factors is not None:
                part *= take(vectors.factors, ids)[:, None]
            return state[0].at[ids].set(code, mode="drop"), state[1].at[code].add(part, mode="drop")

        start = jnp.zeros(rows, jnp.int32), jnp.zeros((buckets, width), jnp.float32)
        codes, sums = jax.lax.fori_loop(0, -(-rows // size), assign, start)
        sizes = jnp.zeros(buckets, jnp.int32).at[codes].add(1, mode="drop")
        counts, shifts = jnp.maximum(sizes, 1).astype(jnp.float32), jnp.zeros(buckets, jnp.float32)
        if vectors.bias is not None:
            shifts = shifts.at[codes].add(vectors.bias.astype(jnp.float32), mode="drop") / counts
        offsets = jnp.pad(jnp.cumsum(sizes), (1, 0))
        order = jnp.argsort(codes).astype(jnp.int32)
        return CentroidTable(sums / counts[:, None], jnp.where(sizes > 0, shifts, -jnp.inf), offsets, order)

    def candidates(self, tables: CentroidTable, queries: jax.Array, k: int) -> jax.Array:
        rows, buckets = len(tables.labels), len(tables.means)
        reads = min(max(math.ceil(self.reads_per_root * math.sqrt(rows)), 8 * k), rows)
        # Enough to fill the share even from buckets of a quarter of the mean size.
        probes = min(math.ceil(4 * reads * buckets / rows), buckets)
        _, chosen = jax.lax.top_k(queries @ tables.means.T + tables.shifts[None], probes)
        ends = jnp.cumsum(jnp.diff(tables.offsets)[chosen], axis=1)
        place = jnp.arange(reads, dtype=jnp.int32)

        def read(chosen: jax.Array, ends: jax.Array) -> jax.Array:
            probe = jnp.cumsum(jnp.zeros(reads, jnp.int32).at[ends].add(1, mode="drop"))
            position = place + take(tables.offsets[chosen + 1] - ends, probe)
            return take(tables.labels, jnp.where(probe < probes, position, PAD), PAD)

        return jax.vmap(read)(chosen, ends)
