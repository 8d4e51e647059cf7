"""Joins the network's logits and the vote's bonuses into scores."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from jslide.inference.logs import logsumexp
from jslide.inference.neighbours import Voters
from jslide.inference.requests import Rows
from jslide.inference.tally import look_up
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
        return look_up(self.ids, self.bonuses, ids, 0)


def padded_size(wanted: int) -> int:
    """8, or 16 times a power of four, so that calls share a few compiled programs."""
    return 8 if wanted <= 8 else 4 ** (((wanted - 1).bit_length() + 1) // 2)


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
        found = backend.score(rows.inputs, fetch, votes.ids, search=search, total=probabilities)
        rows.check_finite(found.finite & (found.logits < np.inf).all(axis=1))
        ids, scores = rows.only.best(rows.inputs, backend, fetch) if rows.only else (found.ids, found.logits)
        if votes.ids.size:
            scores = np.hstack(
                [np.where(votes.at(ids) > 0, -np.inf, scores), found.wanted_logits + votes.bonuses]
            )
            ids = np.hstack([ids, votes.ids])
        ids, scores = top_allowed(rows, ids, scores, k)
        return ids, self._chances(rows, scores, *_top_and_total(found, votes)) if probabilities else scores

    def probabilities(self, rows: Rows, backend: Any, ids: np.ndarray | None) -> np.ndarray:
        """Of `ids` [rows, n], with 0 for -1, or of all labels."""
        votes = self._votes(rows, backend)
        if ids is None:
            scores = backend.logits(rows.inputs)
            np.add.at(scores, (np.arange(len(scores))[:, None], votes.ids), votes.bonuses)
            rows.check_finite(np.isfinite(top := scores.max(axis=1, keepdims=True))[:, 0])
            return self._chances(rows, scores, top, logsumexp(scores))
        count, voted = ids.shape[1], votes.ids.shape[1]
        padding = np.full((len(ids), padded_size(count) - count), -1, np.int32)
        found = backend.score(rows.inputs, 1, np.hstack([votes.ids, ids, padding]), total=True)
        scores = found.wanted_logits[:, voted : voted + count] + votes.at(ids)
        return self._chances(rows, scores, *_top_and_total(found, votes))

    def _chances(self, rows: Rows, scores: np.ndarray, top: np.ndarray, total: np.ndarray) -> np.ndarray:
        """That a label is among as many draws from the softmax as a training row has labels.

        A row whose n best labels share the softmax may well have n, so it gets more draws, up to a limit.
        `top` and `total` [rows, 1] are the largest of all labels' scores, and their logsumexp.
        """
        rows.check_finite(np.isfinite(total[:, 0]))
        draws: Any = np.float32(self._draws)
        if self._most_draws > self._draws:
            draws = np.minimum(np.maximum(np.exp(total - top), draws), np.float32(self._most_draws))
        with np.errstate(divide="ignore"):
            # The logits and their total are rounded apart.
            return 0 - np.expm1(draws * np.log1p(-np.exp(np.minimum(scores - total, 0))))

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
    order = np.arange(len(ids))[:, None], (-scores).argsort(axis=1, kind="stable")[:, :k]
    scores = scores[order]
    return np.where(scores == -np.inf, -1, ids[order]), scores


def top_allowed(rows: Rows, ids: np.ndarray, scores: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """`top_scores`, of the labels that these rows may get."""
    return top_scores(
        ids, np.where(rows.only.holds(ids), scores, -np.inf) if rows.only else scores, rows.banned, k
    )


def _top_and_total(found: Scores, votes: Votes) -> tuple[np.ndarray, np.ndarray]:
    """Of the scores of all labels. The first of `found`'s wanted logits are those of the votes."""
    top, total = found.logits[:, :1], found.log_partition[:, None]
    if not votes.ids.size:
        return top, total
    voted = found.wanted_logits[:, : votes.ids.shape[1]]
    with np.errstate(divide="ignore", invalid="ignore"):
        total = logsumexp(np.hstack([total, voted + np.log(np.expm1(votes.bonuses))]))
    return np.maximum(top, (voted + votes.bonuses).max(axis=1, keepdims=True)), total
