"""Holds rows out, and judges from their score when to stop and which weights to keep."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from scipy.sparse import csr_matrix

from jslide.inference.device.backend import DeviceBackend
from jslide.inference.metrics import Scorer
from jslide.inference.ranking import top_scores
from jslide.io.matrices import column_counts
from jslide.nn.network import Network
from jslide.nn.variables import TrainingState
from jslide.training.feed import Examples

METRIC = "ndcg@5"  # steadier than P@1 on a few rows

Weights = Any  # an `nnx.State`


def hold_out(labels: csr_matrix, wanted: int, seed: int, among: np.ndarray | None = None) -> np.ndarray:
    """Up to `wanted` random rows `among` those given, sorted. Every label keeps a row in training."""
    remaining = column_counts(labels)
    among = np.arange(labels.shape[0]) if among is None else among
    wanted, held = min(wanted, len(among) // 2), []
    # Where nearly every row has a label of its own, the search is given up.
    for row in np.random.default_rng([seed, labels.shape[0]]).permutation(among)[: 100 * wanted]:
        own = labels.indices[labels.indptr[row] : labels.indptr[row + 1]]
        if len(own) and remaining[own].min() > 1:
            remaining[own] -= 1
            held.append(row)
            if len(held) == wanted:
                break
    return np.sort(np.array(held, np.int64))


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
    return score_with(DeviceBackend(network, {}), data)


def score_with(backend: DeviceBackend, data: Examples) -> dict[str, Any]:
    found, scorer = backend.score(data.inputs, 8), Scorer((1, 3, 5), np.zeros(1), 1)
    is_own = found.ids == (-1 if data.exclude is None else data.exclude)
    scorer.add(top_scores(found.ids, np.where(is_own, -np.inf, found.logits), None, 5)[0], data.labels)
    is_finite = found.finite.all() and (found.logits < np.inf).all()
    return {key: round(scorer.result()[key], 4) for key in ("p@1", "p@3", "p@5", METRIC) if is_finite}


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
    places = jax.tree.map(lambda weight: weight.sharding.with_memory_kind(memory_kind), weights)
    return jax.block_until_ready(jax.device_put(weights, places, may_alias=False))
