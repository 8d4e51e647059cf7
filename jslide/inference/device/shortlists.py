"""Hash tables that give each row a shortlist of labels, with no knowledge of its true ones."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jslide.lsh.families import digits_for, make_family
from jslide.lsh.family import HashFamily
from jslide.lsh.per_row import PerRowSampler
from jslide.lsh.tables import Tables
from jslide.ops.block_dots import block_dots
from jslide.ops.gather_dot import gather_dot
from jslide.ops.label_vectors import LabelVectors, as_logits, directions
from jslide.ops.sparse import PAD, SparseRows, take
from jslide.ops.top_k import best_of

_CHUNK_VALUES = 1 << 22
_BLOCK = 32  # a bucket's labels are stored and read in blocks of this many
_LEAST_BUCKET = 40  # the mean size below which blocks would be mostly padding
_LEAST_READS = 1024


class Found(NamedTuple):
    ids: jax.Array  # [rows, n], distinct apart from `PAD`
    dots: jax.Array  # [rows, n]: each one's product with the query


class Shortlister:
    """A frozen dataclass."""

    def build(self, vectors: LabelVectors, labels: jax.Array | int) -> Any:
        """Tables of the first `labels` rows, as a pytree of arrays."""
        raise NotImplementedError

    def candidates(self, tables: Any, queries: jax.Array, table: jax.Array, k: int) -> Found:
        """Rows of `table` past `labels` may be among them."""
        raise NotImplementedError

    def __call__(self, queries: jax.Array, vectors: LabelVectors, k: int, labels: Any, tables: Any) -> Any:
        """As `best_labels`, among the candidates."""
        found, dots = self.candidates(tables, queries, vectors.table, k)
        return best_of(found, as_logits(dots, vectors, found, labels), k)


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
class BucketUnion(Shortlister):
    """What the per-row sampler finds for a row with no true labels, with no trimming and no random fill."""

    family: HashFamily
    bucket_capacity: int
    threshold: int
    seed: int

    def build(self, vectors: LabelVectors, labels: jax.Array | int) -> Tables:
        return self._sampler(len(vectors.table)).build(jax.random.key(self.seed), vectors.table)

    def candidates(self, tables: Tables, queries: jax.Array, table: jax.Array, k: int) -> Found:
        none = SparseRows.from_padded(jnp.full((len(queries), 1), PAD))
        sampler, real = self._sampler(len(table)), jnp.ones(len(queries), bool)
        ids = sampler.sample(tables, jax.random.key(self.seed), queries, none, real).ids
        return Found(ids, gather_dot(queries, table, ids))

    def _sampler(self, labels: int) -> PerRowSampler:
        capacity = min(self.family.tables * self.bucket_capacity, labels)
        return PerRowSampler(labels, self.family, self.bucket_capacity, capacity, self.threshold)


class CentroidTable(NamedTuple):
    means: jax.Array  # [buckets, width]: a row's product with one, plus its shift, ranks that bucket
    shifts: jax.Array  # [buckets]: -inf for an empty bucket
    offsets: jax.Array  # [buckets + 1]: where each bucket's blocks start
    blocks: jax.Array  # [blocks, _BLOCK] label ids. A bucket's last block may end in `PAD`


@dataclass(frozen=True)
class NearestCentroids(Shortlister):
    """A label's code is the nearest of some learned directions (spherical k-means).

    A row reads whole buckets, the most promising first, until it has its share. No label is ever evicted.
    A query costs its buckets plus its reads, so both are set in proportion to the root of the labels.
    """

    buckets_per_root: float = 8.0
    reads_per_root: float = 16.0
    rounds: int = 2
    samples_per_bucket: int = 16

    def build(self, vectors: LabelVectors, labels: jax.Array | int) -> CentroidTable:
        rows, width = vectors.table.shape
        buckets = min(math.ceil(self.buckets_per_root * math.sqrt(rows)), -(-rows // _LEAST_BUCKET))
        size = min(max(_CHUNK_VALUES // max(buckets, width), 1024), rows)
        samples = min(buckets * self.samples_per_bucket, rows)
        spread = (jnp.arange(samples, dtype=jnp.float32) / samples * jnp.float32(labels)).astype(jnp.int32)
        sample = directions(take(vectors.table, spread))
        centre = sample.mean(axis=0, keepdims=True)
        sample = directions(sample - centre)

        def improve(_: jax.Array, centroids: jax.Array) -> jax.Array:
            codes = jax.lax.map(lambda x: jnp.argmax(centroids @ x), sample, batch_size=size)
            return directions((1e-3 * centroids).at[codes].add(sample))  # an empty bucket stays put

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
        shifts = jnp.where(sizes > 0, shifts, -jnp.inf)
        return CentroidTable(sums / counts[:, None], shifts, *_in_blocks(codes, sizes))

    def candidates(self, tables: CentroidTable, queries: jax.Array, table: jax.Array, k: int) -> Found:
        labels_read = max(self.reads_per_root * math.sqrt(len(table)), 32 * k, _LEAST_READS)
        reads = min(math.ceil(labels_read / _BLOCK), len(tables.blocks))
        # Enough to fill the share even from buckets of a quarter of the mean size.
        probes = min(math.ceil(4 * reads * len(tables.means) / len(tables.blocks)), reads, len(tables.means))
        _, buckets = jax.lax.top_k(queries @ tables.means.T + tables.shifts[None], probes)

        def read(buckets: jax.Array) -> jax.Array:
            ends = jnp.cumsum(jnp.diff(tables.offsets)[buckets])
            probe = jnp.cumsum(jnp.zeros(reads, jnp.int32).at[ends].add(1, mode="drop"))
            blocks = jnp.arange(reads, dtype=jnp.int32) + take(tables.offsets[buckets + 1] - ends, probe)
            return jnp.where(probe < probes, blocks, PAD)

        chosen = jax.vmap(read)(buckets)
        ids = take(tables.blocks, chosen, PAD).reshape(len(queries), -1)
        return Found(ids, block_dots(queries, table, tables.blocks, chosen))


def _in_blocks(codes: jax.Array, sizes: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`CentroidTable`'s offsets and blocks. A code past the last bucket leaves its label out."""
    spans = -(-sizes // _BLOCK)
    gaps = spans * _BLOCK - sizes
    ranks = jnp.arange(len(codes), dtype=jnp.int32)
    codes, labels = jax.lax.sort((codes, ranks), num_keys=1)
    places = jnp.where(codes < len(sizes), ranks + take(jnp.cumsum(gaps) - gaps, codes), PAD)
    slots = jnp.full((len(codes) // _BLOCK + len(sizes)) * _BLOCK, PAD, jnp.int32)
    return jnp.pad(jnp.cumsum(spans), (1, 0)), slots.at[places].set(labels, mode="drop").reshape(-1, _BLOCK)
