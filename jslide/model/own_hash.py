"""The search of a model trained with the per-row sampler, which ranks only what its hash finds."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jslide.lsh.families import digits_for, make_family
from jslide.lsh.family import HashFamily
from jslide.lsh.per_row import PerRowSampler
from jslide.nn.label_index import LabelIndex
from jslide.ops.label_vectors import LabelVectors, logits_at
from jslide.ops.sparse import PAD, SparseRows
from jslide.ops.top_k import best_of
from jslide.scoring.arrays import Array, LabelTable
from jslide.scoring.jax_ops import JaxOps


@dataclass(frozen=True)
class _BucketUnion:
    """What the sampler finds for a row with no true labels, with no trimming and no random fill."""

    family: HashFamily
    bucket_capacity: int
    threshold: int
    seed: int

    def __call__(self, queries: jax.Array, vectors: LabelVectors, k: int, labels: Any, tables: Any) -> Any:
        none, real = SparseRows.from_padded(jnp.full((len(queries), 1), PAD)), jnp.ones(len(queries), bool)
        ids = (
            self.sampler(len(vectors.table))
            .sample(tables, jax.random.key(self.seed), queries, none, real)
            .ids
        )
        return best_of(ids, logits_at(queries, vectors, ids, labels), k)

    def sampler(self, labels: int) -> PerRowSampler:
        capacity = min(self.family.tables * self.bucket_capacity, labels)
        return PerRowSampler(labels, self.family, self.bucket_capacity, capacity, self.threshold)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OwnHash:
    tables: Any
    union: _BucketUnion = dataclasses.field(metadata={"static": True})

    @classmethod
    def build(cls, ops: JaxOps, labels: LabelTable, settings: Mapping[str, Any]) -> OwnHash:
        """`labels` are on the devices."""
        name, capacity = settings.get("hash", "simhash"), settings.get("bucket_capacity") or 128
        shape = settings.get("bin_size", 8), settings.get("overlapping_digits", False)
        digits = settings.get("digits") or digits_for(name, 4 * len(labels) / capacity, *shape)
        family = make_family(name, settings.get("tables") or 50, digits, *shape)
        union = _BucketUnion(family, capacity, settings.get("threshold", 1), settings.get("seed", 0))
        with ops.running():
            return cls(_tables(ops.index(labels), union), union)

    def search(self, ops: JaxOps, queries: Array, labels: LabelTable, k: int) -> tuple[Array, Array]:
        return ops.best_labels(queries, labels, k, self.union, self.tables)


@functools.partial(jax.jit, static_argnums=1)
def _tables(index: LabelIndex, union: _BucketUnion) -> Any:
    def build(vectors: LabelVectors) -> Any:
        table = vectors.table  # a hash ignores a row's length, and so its scale
        return shards.stack(union.sampler(len(table)).build(jax.random.key(union.seed), table))

    shards = index.shards
    return shards.map(build, shards.split, shards.split)(index.vectors)
