"""Each row's likely labels, and the numbers that the ranker judges them by."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jslide.inference.ranking import Scores
from jslide.inference.requests import Rows
from jslide.inference.signals.protocol import Evidence

NETWORK_LABELS = 32  # the network's best, which are always on the shortlist
_BLOCK_ROWS = 256


class Shortlist(NamedTuple):
    ids: np.ndarray  # [rows, n] int32, distinct apart from -1
    logits: np.ndarray  # the network's; -inf at -1
    cutoff: np.ndarray  # [rows, 1]: no label off the list has a higher logit
    evidence: Sequence[Evidence]
    leaders: Scores  # the network's best

    @classmethod
    def of(
        cls,
        rows: Rows,
        evidence: Sequence[Evidence],
        backend: Any,
        search: str = "exact",
        leaders: Scores | None = None,
    ) -> Shortlist:
        """The `leaders` of another list of these rows spare the search of all labels."""
        proposed = np.concatenate([each.proposed for each in evidence], axis=1)
        count = 0 if leaders else min(NETWORK_LABELS, backend.labels)
        found = backend.score(rows.inputs, count, proposed, search=search)
        leaders = leaders or found
        rows.check_finite(leaders.finite & (leaders.logits < np.inf).all(axis=1))
        ids = np.concatenate([leaders.ids, proposed], axis=1)
        order = np.arange(len(ids))[:, None], ids.argsort(axis=1, kind="stable")
        ids, logits = ids[order], np.concatenate([leaders.logits, found.wanted_logits], axis=1)[order]
        ids[:, 1:][ids[:, 1:] == ids[:, :-1]] = -1
        ids[ids == rows.own[:, None]] = -1
        cutoff = np.where(leaders.ids < 0, np.inf, leaders.logits).min(axis=1, keepdims=True)
        return cls(ids, np.where(ids < 0, -np.inf, logits), cutoff, evidence, leaders)

    def blocks(self) -> list[slice]:
        return [slice(start, start + _BLOCK_ROWS) for start in range(0, len(self.ids), _BLOCK_ROWS)]

    def features(self, rows: slice) -> np.ndarray:
        """[listed labels of these rows, features]."""
        return self.features_by_place(rows)[self.ids[rows] >= 0]

    def features_by_place(self, rows: slice) -> np.ndarray:
        """[rows, n, features]: each signal's numbers, each less its row's largest, and the label's rank."""
        ids, logits = self.ids[rows], self.logits[rows]
        listed, order = ids >= 0, (-logits).argsort(axis=1, kind="stable")
        # An empty place takes the label of its row's first rank, which changes no largest value.
        first = np.arange(len(ids))[:, None], order[:, :1]
        ids, top = np.where(listed, ids, np.maximum(ids[first], 0)), np.where(listed[first], logits[first], 0)
        columns = [np.where(listed, logits, top), *(c for each in self.evidence for c in each.at(rows, ids))]
        features = np.empty((len(ids), 2 * len(columns) + 2, ids.shape[1]), np.float32)
        for number, column in enumerate(columns):
            features[:, number] = column
        own, relative = features[:, : len(columns)], features[:, len(columns) : -2]
        np.subtract(own, own.max(axis=2, keepdims=True), out=relative)
        features[:, -2] = relative[:, 0] - np.log(np.maximum(np.exp(logits - top).sum(1, keepdims=True), 1))
        features[first[0], -1, order] = np.log1p(np.arange(ids.shape[1]))
        return features.transpose(0, 2, 1)
