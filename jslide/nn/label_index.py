"""A head's labels, made ready to be searched."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jslide.ops.label_vectors import (
    LabelVectors,
    all_logits,
    cosine_factors,
    directions,
    log_partition,
    logits_at,
)
from jslide.ops.shards import WHOLE, Shards
from jslide.ops.top_k import best_labels, best_of

# search(queries, vectors, k, real rows, *more) gives the ids and logits of one shard's best labels.
Search = Callable[..., tuple[jax.Array, jax.Array]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LabelIndex:
    """Each method runs on every shard, and merges the results. Hidden vectors are [rows, width]."""

    vectors: LabelVectors
    labels: int = dataclasses.field(metadata={"static": True})
    shards: Shards = dataclasses.field(metadata={"static": True})
    is_cosine: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, table: jax.Array, bias: jax.Array | None, scale: Any, labels: int, shards: Shards
    ) -> LabelIndex:
        """`scale` is that of cosines, or None for dot products."""
        factors = None if scale is None else _factors(table, scale, shards)
        return cls(
            LabelVectors(table, factors, None if bias is None else bias[:, 0]),
            labels,
            shards,
            scale is not None,
        )

    def top_k_except(self, hidden: jax.Array, k: int, exclude: jax.Array | None) -> Any:
        """`top_k` without the ids `exclude` [rows, n]. It fetches enough to have `k` left."""
        if exclude is None:
            return self.top_k(hidden, k)
        ids, logits = self.top_k(hidden, min(k + exclude.shape[1], self.labels))
        return best_of(
            ids, jnp.where((ids[:, :, None] == exclude[:, None, :]).any(axis=2), -jnp.inf, logits), k
        )

    @functools.partial(jax.jit, static_argnums=(2, 3))
    def top_k(self, hidden: jax.Array, k: int, search: Search = best_labels, *more: Any) -> Any:
        """Ids and logits, best first, with `PAD` and -inf where too few were found. `more` are split."""

        def best(vectors: LabelVectors, queries: jax.Array, *more: Any) -> Any:
            ids, logits = search(queries, vectors, k, self.real_rows(), *self.shards.unstack(more))
            found = self.shards.join((self.shards.global_ids(ids, len(vectors.table)), logits), axis=1)
            return found if self.shards.axis is None else best_of(found[0], found[1], k)

        specs = self.shards.split, WHOLE, *(self.shards.split for _ in more)
        return self.shards.map(best, specs, WHOLE)(self.vectors, self._queries(hidden), *more)

    def logits(self, hidden: jax.Array, ids: jax.Array | None = None) -> jax.Array:
        """Those of `ids` [rows, n], with -inf for `PAD`; or of all labels."""

        def score(vectors: LabelVectors, queries: jax.Array, ids: jax.Array | None) -> jax.Array:
            if ids is None:
                return self.shards.join(all_logits(queries, vectors), axis=1)[:, : self.labels]
            own = self.shards.local_ids(ids, len(vectors.table))
            return self.shards.join(logits_at(queries, vectors, own, self.real_rows())[None]).max(axis=0)

        return self._map(score, hidden, ids)

    def log_partition(self, hidden: jax.Array) -> jax.Array:
        """[rows]: the logsumexp of all logits."""
        return self._map(lambda v, q: self.shards.logsumexp(log_partition(q, v, self.real_rows())), hidden)

    def real_rows(self) -> jax.Array | int:
        """Of this shard's block, the rest of which is padding."""
        block = self.shards.block(self.labels)
        return (
            self.labels
            if self.shards.axis is None
            else jnp.clip(self.labels - self.shards.index() * block, 0, block)
        )

    def _queries(self, hidden: jax.Array) -> jax.Array:
        return directions(hidden) if self.is_cosine else hidden.astype(jnp.float32)

    def _map(self, function: Callable[..., jax.Array], hidden: jax.Array, *more: Any) -> jax.Array:
        specs = self.shards.split, WHOLE, *(WHOLE for _ in more)
        return self.shards.map(function, specs, WHOLE)(self.vectors, self._queries(hidden), *more)


@functools.partial(jax.jit, static_argnums=2)
def _factors(table: jax.Array, scale: Any, shards: Shards) -> jax.Array:
    return shards.map(cosine_factors, (shards.split, WHOLE), shards.split)(
        table, jnp.asarray(scale, jnp.float32)
    )
