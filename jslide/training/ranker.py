"""Fits the ranker to what a network and the other signals said of rows that they never saw."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import special
from scipy.sparse import csr_matrix

from jslide.inference.decisions import Curve
from jslide.inference.ranker import log_odds, ranker_part
from jslide.inference.requests import Rows
from jslide.inference.shortlist import Shortlist
from jslide.inference.signals import NEED_NEIGHBOURS, signals_of
from jslide.inference.signals.protocol import read_signals
from jslide.io.parallel import ordered_map
from jslide.ops import noise
from jslide.ops.backend import NO_TUNING
from jslide.saved.parts import Part, Saved

# Each member leaves out its share of the rows, on which the curve of precision is then measured.
_MEMBERS, _WIDTH = 4, 32
_BATCH, _EPOCHS, _LEAST_STEPS = 1024, 8, 300
_RATE, _DECAY = 0.01, 0.1
_PRIOR = 100.0  # the weight of no recalibration, against the pairs'

# For each set of signals, under "NAME+NAME/": the listed labels' "features", "hits" and "rows", and "true".
Study = dict[str, np.ndarray]


def study(saved: Saved, backend: Any, rows: Rows, labels: csr_matrix) -> Study:
    """The shortlists of held-out `rows`, with all of a model's signals, and again without its neighbours."""
    signals = signals_of(saved)
    evidence = dict(zip(signals, read_signals(signals.values(), rows, backend), strict=True))
    found: Study = {}
    leaders = None
    for names in {tuple(evidence): 0, tuple(name for name in evidence if name not in NEED_NEIGHBOURS): 0}:
        shortlist = Shortlist.of(rows, [evidence[name] for name in names], backend, leaders=leaders)
        leaders = shortlist.leaders
        arrays = {
            "features": np.concatenate(list(ordered_map(shortlist.features, shortlist.blocks()))),
            "hits": hits_of(labels, shortlist.ids),
            "rows": np.nonzero(shortlist.ids >= 0)[0],
            "true": np.array([labels.nnz]),
        }
        found |= {f"{'+'.join(names)}/{name}": array for name, array in arrays.items()}
    return found


def fit_rankers(studies: Sequence[Mapping[str, np.ndarray]], seed: int) -> list[Part]:
    def fit(names: str) -> Part:
        features, hits, rows, true = (
            np.concatenate([each[f"{names}/{name}"] for each in studies])
            for name in ("features", "hits", "rows", "true")
        )
        weights, chances = _fit(features, hits, rows % _MEMBERS, seed)
        return ranker_part(names.split("+"), weights, Curve.of(chances, hits, int(true.sum())))

    return list(ordered_map(fit, sorted({name.partition("/")[0] for name in studies[0]})))


def hits_of(labels: csr_matrix, ids: np.ndarray) -> np.ndarray:
    """For each of `ids` [rows, n] that is not -1."""
    return np.asarray(labels[np.nonzero(ids >= 0)[0], ids[ids >= 0]]).ravel() > 0


def _fit(
    features: np.ndarray, hits: np.ndarray, left_out_by: np.ndarray, seed: int
) -> tuple[Any, np.ndarray]:
    """The weights, and each pair's probability under the member that did not learn from it."""
    mean, deviation = features.mean(axis=0, dtype=np.float64), features.std(axis=0, dtype=np.float64)
    factors = (deviation > 1e-6) / np.maximum(deviation, 1e-6)  # a constant tells nothing
    scaling = {"means": mean.astype(np.float32), "factors": factors.astype(np.float32)}
    features, count = (features - scaling["means"]) * scaling["factors"], len(hits)
    spare = (1 << count.bit_length()) - count  # so that data of like sizes shares a program
    data = [
        np.pad(x, [(0, spare)] + [(0, 0)] * (x.ndim - 1))
        for x in (features, np.float32(hits), np.int32(left_out_by))
    ]
    steps = max(_EPOCHS * count // _BATCH, _LEAST_STEPS)
    weights = jax.device_get(_train(_first_weights(features.shape[1], hits, seed), *data, count, steps, seed))
    odds = np.take_along_axis(log_odds(np, weights, features), left_out_by[None], axis=0)[0]
    slope, shift = _recalibration(odds, hits)
    weights |= {name: weights[name] * slope for name in ("kernel_2", "direct")}
    weights["bias_2"] = weights["bias_2"] * slope + shift
    return weights | scaling, special.expit(odds * slope + shift)


def _recalibration(odds: np.ndarray, hits: np.ndarray) -> np.ndarray:
    """The slope and shift that fit left-out log-odds best, by Newton's method, held a little towards none."""
    inputs, none = np.column_stack([odds, np.ones(len(odds))]), np.array([1.0, 0.0])
    line = none
    for _ in range(5):
        chances = special.expit(inputs @ line)
        curvature = (inputs.T * chances * (1 - chances)) @ inputs + _PRIOR * np.eye(2)
        line = line - np.linalg.solve(curvature, inputs.T @ (chances - hits) + _PRIOR * (line - none))
    return np.array([max(line[0], 0.5), line[1]], np.float32)


def _first_weights(inputs: int, hits: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    rng, shapes = np.random.default_rng(seed), [(inputs, _WIDTH), (_WIDTH, _WIDTH), (_WIDTH, 1)]
    weights = {
        f"kernel_{n}": rng.normal(0, shape[0] ** -0.5, (_MEMBERS, *shape)) for n, shape in enumerate(shapes)
    }
    weights |= {f"bias_{n}": np.zeros((_MEMBERS, 1, shape[1])) for n, shape in enumerate(shapes)}
    weights["bias_2"] += special.logit((hits.sum() + 1) / (len(hits) + 2))
    return {
        name: np.asarray(x, np.float32)
        for name, x in (weights | {"direct": np.zeros((_MEMBERS, inputs, 1))}).items()
    }


@functools.partial(jax.jit, compiler_options=NO_TUNING)
def _train(
    weights: Any, features: Any, hits: Any, left_out_by: Any, count: Any, steps: Any, seed: Any
) -> Any:
    def loss(weights: Any, pairs: jax.Array) -> jax.Array:
        losses = optax.sigmoid_binary_cross_entropy(
            log_odds(jnp, weights, features[pairs][None]), hits[pairs][None]
        )
        return jnp.where(
            left_out_by[pairs][None] == jnp.arange(_MEMBERS, dtype=jnp.int32)[:, None], 0, losses
        ).mean()

    def step(number: jax.Array, state: Any) -> Any:
        pairs = noise.below(noise.fold_in(jax.random.key(seed), number), (_BATCH,), count)
        changes, moments = adam.update(jax.grad(loss)(state[0], pairs), state[1], state[0])
        return optax.apply_updates(
            state[0], optax.tree.scale(1 - jnp.float32(number / steps), changes)
        ), moments

    adam = optax.adamw(_RATE, weight_decay=_DECAY, mask={name: "kernel" in name for name in weights})
    with jax.numpy_dtype_promotion("standard"):  # Optax raises floats to the power of an int
        return jax.lax.fori_loop(0, steps, step, (weights, adam.init(weights)))[0]
