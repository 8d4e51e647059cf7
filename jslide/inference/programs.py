"""The jitted parts of prediction. They hold no weights, so models of one shape share their compilations.

Each runs on every shard of a mesh and merges the results, or on one device if the mesh is None.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from jslide.inference.placement import spec_of
from jslide.inference.shortlists import Shortlister
from jslide.nn.architecture import Architecture
from jslide.nn.encoder import SparseEncoder
from jslide.ops import shards
from jslide.ops.backend import NO_TUNING
from jslide.ops.label_vectors import (
    LabelVectors,
    all_logits,
    as_logits,
    cosine_factors,
    log_partition,
    logits_at,
)
from jslide.ops.sparse import PAD, SparseRows
from jslide.ops.top_k import best_labels, best_of

_SPLIT, _WHOLE = PartitionSpec(shards.AXIS), PartitionSpec()


class Votes(NamedTuple):
    ids: jax.Array  # [rows, n] int32, distinct apart from `PAD`
    bonuses: jax.Array  # [rows, n] float32, never negative: what each adds to its logit


def _program(*static: int) -> Callable[[Callable[..., Any]], Any]:
    return functools.partial(jax.jit, static_argnums=static, compiler_options=NO_TUNING)


@_program(0, 1)
def encode(
    mesh: Mesh | None, architecture: Architecture, weights: dict[str, jax.Array], rows: SparseRows
) -> jax.Array:
    def run(axis: str | None, weights: dict[str, jax.Array], rows: SparseRows) -> jax.Array:
        with jax.default_matmul_precision("highest"):  # so that a card and a CPU agree
            return SparseEncoder.from_weights(architecture, weights)(rows, axis=axis)

    return _on_shards(run, mesh, ({name: spec_of(name) for name in weights}, _WHOLE))(weights, rows)


@_program(0, 1)
def factors(mesh: Mesh | None, scale: float, table: jax.Array) -> jax.Array:
    return _on_shards(lambda _, table: cosine_factors(table, scale), mesh, (_SPLIT,), _SPLIT)(table)


@_program(0, 1, 2)
def build_tables(mesh: Mesh | None, labels: int, shortlister: Shortlister, vectors: LabelVectors) -> Any:
    """Each array has a first axis of shards."""

    def run(axis: str | None, vectors: LabelVectors) -> Any:
        return jax.tree.map(lambda x: x[None], shortlister.build(vectors, _real_rows(vectors, labels, axis)))

    return _on_shards(run, mesh, (_SPLIT,), _SPLIT)(vectors)


@_program(0, 1, 2, 3)
def search(
    mesh: Mesh | None,
    labels: int,
    k: int,
    shortlister: Shortlister | None,
    vectors: LabelVectors,
    tables: Any,
    hidden: jax.Array,
    votes: Votes | None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Ids and scores [rows, at most k], best first, and whether each row's numbers were all finite."""

    def run(
        axis: str | None, vectors: LabelVectors, tables: Any, hidden: jax.Array, votes: Votes | None
    ) -> tuple[jax.Array, ...]:
        queries, real = vectors.queries(hidden), _real_rows(vectors, labels, axis)
        if shortlister is None:
            ids, scores = best_labels(queries, vectors, k, real)
        else:
            own = jax.tree.map(lambda x: x[0], tables)
            found, dots = shortlister.candidates(own, queries, vectors.table, k)
            ids, scores = best_of(found, as_logits(dots, vectors, found, real), k)
        if votes is not None:
            voted = shards.local_ids(votes.ids, len(vectors.table), axis)
            again = (ids[:, :, None] == voted[:, None, :]).any(axis=2)
            raised = logits_at(queries, vectors, voted, real) + votes.bonuses
            ids, scores = best_of(
                jnp.hstack([ids, voted]),
                jnp.hstack([jnp.where(again, -jnp.inf, scores), raised]),
                min(k, len(vectors.table)),
            )
        if axis is not None:
            ids = jnp.where(ids == PAD, PAD, ids + shards.first_row(len(vectors.table), axis))
            ids, scores = jax.lax.all_gather((ids, scores), axis, axis=1, tiled=True)
            ids, scores = best_of(ids, scores, k)
        finite = jnp.isfinite(jnp.square(hidden).sum(axis=1)) & (scores < jnp.inf).all(axis=1)
        return ids, scores, finite

    return _on_shards(run, mesh, (_SPLIT, _SPLIT, _WHOLE, _WHOLE))(vectors, tables, hidden, votes)


@_program(0, 1)
def log_softmax(
    mesh: Mesh | None,
    labels: int,
    vectors: LabelVectors,
    hidden: jax.Array,
    ids: jax.Array | None,
    votes: Votes | None,
) -> jax.Array:
    """Of `ids`, with -inf at `PAD`; or of all labels."""

    def run(
        axis: str | None, vectors: LabelVectors, hidden: jax.Array, ids: jax.Array | None, votes: Votes | None
    ) -> jax.Array:
        queries, real = vectors.queries(hidden), _real_rows(vectors, labels, axis)
        if ids is None:
            logits = all_logits(queries, vectors)
            if axis is not None:
                logits = jax.lax.all_gather(logits, axis, axis=1, tiled=True)
            if votes is not None:
                logits = logits.at[jnp.arange(len(logits))[:, None], votes.ids].add(
                    votes.bonuses, mode="drop"
                )
            return jax.nn.log_softmax(logits[:, :labels], axis=1)
        logits = logits_at(queries, vectors, shards.local_ids(ids, len(vectors.table), axis), real)
        total = log_partition(queries, vectors, real)
        if votes is not None:
            logits += jnp.where(ids[:, :, None] == votes.ids[:, None, :], votes.bonuses[:, None, :], 0).sum(
                axis=2
            )
            voted = logits_at(queries, vectors, shards.local_ids(votes.ids, len(vectors.table), axis), real)
            total = jnp.logaddexp(total, jax.nn.logsumexp(voted + jnp.log(jnp.expm1(votes.bonuses)), axis=1))
        if axis is not None:
            logits, total = (
                jax.lax.pmax(logits, axis),
                jax.nn.logsumexp(jax.lax.all_gather(total, axis), axis=0),
            )
        return jnp.minimum(logits - total[:, None], 0)  # the two are rounded apart

    return _on_shards(run, mesh, (_SPLIT, _WHOLE, _WHOLE, _WHOLE))(vectors, hidden, ids, votes)


def _on_shards(
    function: Callable[..., Any], mesh: Mesh | None, specs: tuple[Any, ...], out: PartitionSpec = _WHOLE
) -> Callable[..., Any]:
    if mesh is None:
        return functools.partial(function, None)
    run = functools.partial(function, shards.AXIS)
    return jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=out, check_vma=False)


def _real_rows(vectors: LabelVectors, labels: int, axis: str | None) -> jax.Array | int:
    rows = len(vectors.table)
    return labels if axis is None else jnp.clip(labels - shards.first_row(rows, axis), 0, rows)
