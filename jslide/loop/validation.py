"""Judges from the score of held-out rows when to stop and which weights to keep."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jslide.loop.feed import Examples
from jslide.metrics import RankingTotals
from jslide.nn.label_index import LabelIndex
from jslide.nn.network import Network
from jslide.nn.variables import TrainingState
from jslide.ops.backend import NO_TUNING
from jslide.ops.sparse import PAD
from jslide.scoring.batching import as_sparse_rows, map_batches

METRIC = "ndcg@5"  # steadier than P@1 on a few rows

Weights = Any  # an `nnx.State`


def is_best(scores: Sequence[float], rows: int) -> bool:
    """Whether the last score, in percent, is the highest, give or take its noise.

    Among scores that cannot be told apart the latest wins, since it was trained for longest.
    """
    peak = max(scores) / 100
    return scores[-1] / 100 >= peak - math.sqrt(peak * max(1 - peak, 0) / rows) / 2


def has_stalled(scores: Sequence[float], patience: int) -> bool:
    return 0 < patience <= len(scores) - 1 - int(np.argmax(scores))


def score(network: Network, data: Examples) -> dict[str, Any]:
    """The metrics of each epoch's line, or nothing if a score is not finite."""
    encoder = nnx.split(network.for_scoring().encoder)
    return score_with(functools.partial(_encode, *encoder), network.label_index(), data)


def score_with(encode: Callable[[Any], Any], index: LabelIndex, data: Examples) -> dict[str, Any]:
    def best(batch: Any) -> Any:
        return _best(index, encode(batch[0]), batch[1])

    ids, is_finite = map_batches(best, (data.inputs, data.exclude), index.shards, convert=as_sparse_rows)
    (totals := RankingTotals((1, 3, 5), np.zeros(1), 1)).add(ids, data.labels)
    return {key: round(totals.result()[key], 4) for key in ("p@1", "p@3", "p@5", METRIC) if is_finite.all()}


@functools.partial(jax.jit, static_argnums=0, compiler_options=NO_TUNING)
def _encode(graph: Any, state: Any, inputs: Any) -> jax.Array:
    return nnx.merge(graph, state)(inputs).astype(jnp.float32)


@functools.partial(jax.jit, compiler_options=NO_TUNING)
def _best(index: LabelIndex, hidden: jax.Array, exclude: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    ids, logits = index.top_k_except(hidden, 5, exclude)
    is_finite = jnp.isfinite(jnp.square(hidden).sum(axis=1)) & (logits < jnp.inf).all(axis=1)
    return jnp.where(ids == PAD, -1, ids), is_finite


def weights_of(network: Network) -> Weights:
    """What prediction needs."""
    return nnx.state(network, nnx.Not(TrainingState))


def copy_to_host(weights: Weights) -> Weights:
    """Each process holds the rows of its own devices."""
    return _copy(weights, "pinned_host")


def copy_to_devices(weights: Weights) -> Weights:
    return _copy(weights, "device")


def _copy(weights: Weights, memory_kind: str) -> Weights:
    """It outlives the donation of `weights`."""
    shardings = jax.tree.map(lambda weight: weight.sharding.with_memory_kind(memory_kind), weights)
    return jax.block_until_ready(jax.device_put(weights, shardings, may_alias=False))
