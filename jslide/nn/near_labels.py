"""Hard negatives for very many labels: those nearest to an example's own.

A uniform draw then seldom meets a label's near duplicates, so nothing teaches the network to tell them apart.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from jslide.lsh import mining
from jslide.nn.label_index import LabelIndex
from jslide.nn.variables import TrainingState, split_over
from jslide.ops.chunks import in_chunks
from jslide.ops.label_vectors import LabelVectors, cosine_factors, directions, logits_at
from jslide.ops.shards import WHOLE, Shards
from jslide.ops.sparse import PAD, SparseRows, take
from jslide.ops.top_k import best_distinct, best_of

_TABLES = 2  # few, since each epoch's search adds to the last


class NearLabels(nnx.Module):
    """Holds `count` of them for each label, and none until `mine` is called."""

    def __init__(self, labels: int, count: int, shards: Shards) -> None:
        self.shards = shards
        none = shards.map(lambda: jnp.zeros((shards.block(labels), count), jnp.int32), (), shards.split)()
        self._numbers = TrainingState(none, **split_over(shards))  # ids plus 1, since padding is zero

    def __call__(self, targets: SparseRows, step: jax.Array | int) -> jax.Array:
        """[rows, count] ids, or -1: the neighbours of one true label of each row. The step picks which."""
        sizes, shards = jnp.diff(targets.offsets), self.shards
        places = jnp.where(sizes > 0, targets.offsets[:-1] + step % jnp.maximum(sizes, 1), PAD)

        def look_up(numbers: jax.Array, ids: jax.Array) -> jax.Array:
            return shards.sum(take(numbers, shards.local_ids(ids, len(numbers)))) - 1

        ids = take(targets.ids, places, PAD)
        return shards.map(look_up, (shards.split, WHOLE), WHOLE)(self._numbers.get_value(), ids)

    def mine(self, index: LabelIndex, key: jax.Array) -> None:
        """Keeps the nearest among those that it has, and those that new hash tables find."""
        self._numbers.set_value(_nearest(index, self._numbers.get_value(), key))


@jax.jit
def _nearest(index: LabelIndex, numbers: jax.Array, key: jax.Array) -> jax.Array:
    """Each shard hashes its own labels, and searches them for those of all shards. It copies no table."""
    shards, block, count = index.shards, index.shards.block(index.labels), numbers.shape[1]
    family = dataclasses.replace(mining.default_family(block), tables=_TABLES)

    def on_shard(table: jax.Array, numbers: jax.Array, key: jax.Array) -> jax.Array:
        tables = mining.hash_labels(family, key, table, table)
        vectors = LabelVectors(table, cosine_factors(table, 1.0))

        def search(rows: jax.Array) -> jax.Array:
            own = directions(table[rows]), shards.global_ids(rows, block), numbers[rows]
            queries, selves, known = shards.join(own)
            known = shards.local_ids(jnp.where(known > 0, known - 1, PAD), block)
            ids = jnp.hstack([mining.bucket_union(family, tables, queries), known])
            cosines, ids = logits_at(queries, vectors, ids, index.real_rows()), shards.global_ids(ids, block)
            best, cosines = best_distinct(ids, jnp.where(ids == selves[:, None], -jnp.inf, cosines), count)
            if shards.axis is not None:
                best = shards.own(best_of(shards.join(best, 1), shards.join(cosines, 1), count)[0])
            return jnp.where(best == PAD, 0, best + 1)

        return in_chunks(search, jnp.arange(block, dtype=jnp.int32), shards.block(mining.rows_at_once()))

    specs = shards.split, shards.split, WHOLE
    return shards.map(on_shard, specs, shards.split)(index.vectors.table, numbers, key)
