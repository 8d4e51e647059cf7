"""Checks that a sampler keeps the protocol, and that its weights are unbiased."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jslide.errors import ConfigError
from jslide.lsh.active import Active, Sampler
from jslide.ops.sparse import PAD, SparseRows

_ERRORS = 6.0  # standard errors: a fair sampler passes even with thousands of labels tested
_ROUNDING = 1e-4  # of a weight in float32
_LEAST_HITS = 10
_GROUPS = 8
_DRAWS_AT_ONCE = 250


def check_sampler(
    sampler: Sampler,
    table: jax.Array,
    hidden: jax.Array,
    *,
    mask: jax.Array | None = None,
    draws: int = 4000,
    seed: int = 0,
) -> None:
    """Raises AssertionError, naming the cause, unless `sampler` is sound for this `table` and `hidden`.

    A label's weight is 1 / probability if it is active, and 0 if not. If each weight averages 1, the
    sampled partition function is unbiased whatever the logits. So this builds tables once, samples `draws`
    times, and tests the mean weight of each label, and of groups of labels, in which a smaller bias shows.

    Args:
        sampler: Any `Sampler`.
        table: [labels, width]. Each label must be drawn often enough to judge, so use a few hundred.
        hidden: [rows, width].
        mask: [rows], false for padding.
        draws: More find a smaller bias.
        seed: Of the draws.
    """
    table, hidden = jnp.asarray(table), jnp.asarray(hidden)
    if table.ndim != 2 or hidden.ndim != 2 or table.shape[1] != hidden.shape[1] or draws < 100:
        raise ConfigError(
            "the check needs a [labels, width] table, [rows, width] hidden vectors and at least 100 draws; "
            f"got {table.shape}, {hidden.shape} and {draws}."
        )
    labels, rows = len(table), len(hidden)
    if (sampled := getattr(sampler, "labels", labels)) != labels:
        raise ConfigError(f"the table has {labels} labels, but the sampler has {sampled}.")
    real = np.ones(rows, bool) if mask is None else np.asarray(mask, bool)
    # A true label is always active, which would hide its bias, so they are few, and change halfway.
    choices = np.random.default_rng(seed).permutation(labels)[np.arange(4) % labels].reshape(2, 2)
    first, second = jax.random.split(jax.random.key(seed))
    tables = jax.jit(sampler.build)(first, table, hidden)

    @jax.jit
    def sample(tables: Any, start: int, positives: SparseRows) -> Active:
        def one(number: jax.Array) -> Active:
            return sampler.sample(
                tables, jax.random.fold_in(second, number), hidden, positives, jnp.asarray(real)
            )

        return jax.lax.map(one, start + jnp.arange(_DRAWS_AT_ONCE, dtype=jnp.int32))

    parts = []
    for start in range(0, draws, _DRAWS_AT_ONCE):
        true = np.stack([choices[int(2 * start >= draws), np.arange(rows) % 2], np.full(rows, -1)], axis=1)
        positives = SparseRows.from_padded(jnp.asarray(np.where(real[:, None], true, -1)))
        parts.append(_weights(sample(tables, start, positives), positives, real, labels))
    for weights in np.concatenate(parts)[:draws].swapaxes(0, 1):
        _check_labels(weights)
        _check_groups(weights)


def _weights(active: Active, positives: SparseRows, real: np.ndarray, labels: int) -> np.ndarray:
    """[draws, sets, labels], from the active sets of several draws, whose form it checks."""
    ids, log_chance, slots = map(np.asarray, active[:3])
    true_ids, count = np.asarray(positives.ids), len(ids)
    _require(ids.dtype == np.int32, f"the ids must be int32; got {ids.dtype}.")
    _require(
        log_chance.shape == ids.shape and ids.shape[1:-1] in ((), real.shape) and ids.ndim > 1,
        "ids and log_chance must both be [slots], or both [rows, slots].",
    )
    _require(
        slots.shape[1:] == true_ids.shape, "positive_slots must be shaped like the ids of the positives."
    )
    shared, present = ids.ndim == 2, true_ids != PAD
    ids, log_chance = (array.reshape(count, -1, array.shape[-1]) for array in (ids, log_chance))
    used, ordered = ids != PAD, np.sort(ids, axis=2)
    _require(np.all((ids[used] >= 0) & (ids[used] < labels)), f"an id is neither PAD nor 0 to {labels - 1}.")
    repeats = (ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] != PAD)
    _require(not repeats.any(), "an id is in a set twice. jslide.active_set removes repeats.")
    _require(np.isfinite(log_chance).all(), "a log_chance is not finite.")

    owners, positions = 0 if shared else np.asarray(positives.rows)[present], slots[:, present]
    _require(
        np.all(slots[:, ~present] == PAD)
        and np.all((positions >= 0) & (positions < ids.shape[2]))
        and np.all(ids[np.arange(count)[:, None], owners, positions] == true_ids[present]),
        "positive_slots must give each true label's slot, and PAD for an empty slot.",
    )
    weights = np.zeros((*ids.shape[:2], labels), np.float32)
    weights[(*np.nonzero(used)[:2], ids[used])] = np.exp(-log_chance[used])
    return weights if shared else weights[:, real]


def _check_labels(weights: np.ndarray) -> None:
    weights, hits = weights.astype(np.float64), np.count_nonzero(weights, axis=0)
    means = weights.mean(axis=0)
    # A weight w has the variance w - 1 if it is unbiased. The observed one is too low for an unlucky label.
    expected = np.mean(weights**2, axis=0) / np.maximum(means, 1e-30) - 1
    scores = _scores(means, np.maximum(expected, weights.var(axis=0)), len(weights))
    worst, rarest = np.argmax(np.where(hits >= _LEAST_HITS, scores, 0)), np.argmin(hits)
    _require(hits[worst] < _LEAST_HITS or scores[worst] <= _ERRORS, _biased(f"label {worst}", means[worst]))
    _require(
        hits[rarest] >= _LEAST_HITS,
        f"label {rarest} was active in {hits[rarest]} of {len(weights)} draws. One that is never drawn is "
        "a bias. If it is only rare, check with more draws or fewer labels.",
    )


def _check_groups(weights: np.ndarray) -> None:
    # The draws that rank the labels must not judge them too, or the lucky ones would look biased.
    ranking, judged = weights[::8], np.delete(weights, np.s_[::8], axis=0)
    by_id, by_hits = np.arange(weights.shape[1]), np.argsort(np.count_nonzero(ranking, axis=0), kind="stable")
    groups = {"all labels": (weights, by_id)}
    for kind, order in (("by id", by_id), ("from rarest to commonest", by_hits)):
        for number, members in enumerate(np.array_split(order, min(_GROUPS, len(order))), 1):
            groups[f"group {number} of the labels, {kind},"] = judged, members
    for name, (draws, members) in groups.items():
        means = draws[:, members].mean(axis=1, dtype=np.float64)
        # Events too rare to have been seen at all can move a mean by about 1 / draws.
        score = _scores(means.mean(), means.var() + 1 / len(means), len(means))
        _require(score <= _ERRORS, _biased(name, means.mean()))


def _scores(means: Any, variances: Any, draws: int) -> Any:
    return np.abs(means - 1) / (np.sqrt(variances / draws) + _ROUNDING)


def _biased(what: str, mean: float) -> str:
    return (
        f"the sampler is biased: the weight of {what} averages {mean:.3f}, not 1. log_chance must be the log "
        "of the probability that a label is in the set at least once, and 0 for the batch's true labels."
    )


def _require(holds: Any, failure: str) -> None:
    if not holds:
        raise AssertionError(failure)
