"""Holds rows out, and judges from their score when to stop and which weights to keep."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import numpy as np
from scipy.sparse import csr_matrix

METRIC = "ndcg@5"  # steadier than P@1 on a few rows

Weights = dict[str, jax.Array]


def hold_out(labels: csr_matrix, wanted: int, seed: int, among: np.ndarray | None = None) -> np.ndarray:
    """Up to `wanted` random rows `among` those given, sorted. Every label keeps a row in training."""
    remaining = np.bincount(labels.indices, minlength=labels.shape[1])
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


def copy_to_host(weights: Weights) -> Weights:
    """Each process holds the rows of its own devices."""
    return _copy(weights, "pinned_host")


def copy_to_devices(weights: Weights) -> Weights:
    return _copy(weights, "device")


def _copy(weights: Weights, memory_kind: str) -> Weights:
    """It outlives the donation of `weights`."""
    places = {name: weight.sharding.with_memory_kind(memory_kind) for name, weight in weights.items()}
    return jax.block_until_ready(jax.device_put(weights, places, may_alias=False))
