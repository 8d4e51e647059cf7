"""Joins the network's logits and the vote's bonuses into scores."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy import special
from scipy.sparse import csr_matrix

from jslide.inference.neighbours import Voters
from jslide.inference.requests import Rows
from jslide.saved.parts import Saved


class Scores(NamedTuple):
    """What a back end's `score` gives, with a row for each input row; None where it was not asked for."""

    finite: Any  # whether the row's hidden vector is
    ids: Any  # the best labels, best first, and then -1
    logits: Any  # theirs, and -inf for -1
    wanted_logits: Any
    log_partition: Any  # the logsumexp of all logits


class Votes(NamedTuple):
    ids: np.ndarray  # [rows, n] int32, distinct apart from -1
    bonuses: np.ndarray  # [rows, n] float32, never negative: what each adds to its logit

    @classmethod
    def none(cls, rows: int) -> Votes:
        return cls(np.zeros((rows, 0), np.int32), np.zeros((rows, 0), np.float32))

    @classmethod
    def of(cls, matrix: csr_matrix, width: int) -> Votes:
        filled = np.arange(width) < np.diff(matrix.indptr)[:, None]
        ids, bonuses = np.full(filled.shape, -1, np.int32), np.zeros(filled.shape, np.float32)
        ids[filled], bonuses[filled] = matrix.indices, matrix.data
        return cls(ids, bonuses)

    def at(self, ids: np.ndarray) -> np.ndarray:
        """The bonuses of `ids` [rows, any number]."""
        found = np.zeros(ids.shape, np.float32)
        for own, bonus in zip(self.ids.T, self.bonuses.T, strict=True):
            np.copyto(found, bonus[:, None], where=ids == own[:, None])
        return found


def padded_size(wanted: Any) -> Any:
    """8, or 16 times a power of four, so that calls share a few compiled programs."""
    return np.where(wanted <= 8, 8, 4 ** np.ceil(np.log2(np.maximum(wanted, 16)) / 2).astype(np.int64))


class VoteRanking:
    """For a model with no ranker. A score is a logit plus any bonus, and probabilities are not calibrated."""

    curve = None

    def __init__(self, saved: Saved) -> None:
        self._voters = Voters.of(saved)
        self._most_draws = saved.needed("label_counts").config.get("most_labels", 0)
        self._draws = max(float(saved.label_counts.sum()) / max(saved.training_rows, 1), 1.0)

    def best(self, rows: Rows, backend: Any, k: int, fetch: int, search: str, probabilities: bool) -> Any:
        """The ids and scores of each row's best `k`. `fetch` of the network's best suffice to find them."""
        votes = self._votes(rows, backend)
        found = backend.score(rows.inputs, fetch, votes.ids, search=search)
        rows.check_finite(found.finite & (found.logits < np.inf).all(axis=1))
        unvoted = np.where(votes.at(found.ids) > 0, -np.inf, found.logits)
        scores = np.hstack([unvoted, found.wanted_logits + votes.bonuses])
        ids, scores = top_scores(np.hstack([found.ids, votes.ids]), scores, rows.banned, k)
        return ids, self._chances(rows, backend, votes, ids) if probabilities else scores

    def probabilities(self, rows: Rows, backend: Any, ids: np.ndarray | None) -> np.ndarray:
        """Of `ids` [rows, n], with 0 for -1, or of all labels."""
        return self._chances(rows, backend, self._votes(rows, backend), ids)

    def _chances(self, rows: Rows, backend: Any, votes: Votes, ids: np.ndarray | None) -> np.ndarray:
        """That a label is among as many draws from the softmax as a training row has labels.

        A row whose n best labels share the softmax may well have n, so it gets more draws, up to a limit.
        """
        logs, draws = log_softmax(backend, rows.inputs, votes, ids), np.float32(self._draws)
        if self._most_draws > self._draws:
            first = self.best(rows._replace(banned=None), backend, 1, 1, "exact", probabilities=False)[0]
            sharing = np.exp(-log_softmax(backend, rows.inputs, votes, first))
            draws = np.clip(sharing, draws, np.float32(self._most_draws))
        rows.check_finite(~np.isnan(logs).any(axis=1))
        with np.errstate(divide="ignore"):
            return 0 - np.expm1(draws * np.log1p(-np.exp(logs)))

    def _votes(self, rows: Rows, backend: Any) -> Votes:
        if self._voters is None:
            return Votes.none(rows.features.shape[0])
        return Votes.of(self._voters.bonuses(rows.features, backend), self._voters.rule.labels)


def top_scores(
    ids: np.ndarray, scores: np.ndarray, banned: csr_matrix | None, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's best `k` that are not `banned`, best first. A score of -inf gets the id -1."""
    if banned is not None:
        rows = np.arange(len(ids)) << 32
        pairs = np.repeat(rows, np.diff(banned.indptr)) + banned.indices
        scores = np.where(np.isin(rows[:, None] + ids, pairs), -np.inf, scores)
    order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    ids, scores = (np.take_along_axis(array, order, axis=1) for array in (ids, scores))
    return np.where(scores == -np.inf, -1, ids), scores


def log_softmax(backend: Any, inputs: Any, votes: Votes, ids: np.ndarray | None) -> np.ndarray:
    """Of the scores of all labels: at `ids`, with -inf for -1, or everywhere."""
    if ids is None:
        scores = backend.logits(inputs)
        np.add.at(scores, (np.arange(len(scores))[:, None], votes.ids), votes.bonuses)
        return special.log_softmax(scores, axis=1)
    count, voted = ids.shape[1], votes.ids.shape[1]
    padding = np.full((len(ids), padded_size(count) - count), -1, np.int32)
    found = backend.score(inputs, wanted=np.hstack([votes.ids, ids, padding]), total=True)
    with np.errstate(divide="ignore"):
        gains = found.wanted_logits[:, :voted] + np.log(np.expm1(votes.bonuses))
    total = special.logsumexp(np.hstack([found.log_partition[:, None], gains]), axis=1, keepdims=True)
    # The logits and their total are rounded apart.
    return np.minimum(found.wanted_logits[:, voted : voted + count] + votes.at(ids) - total, 0)
