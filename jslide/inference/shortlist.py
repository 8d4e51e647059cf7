"""Each row's likely labels, and the numbers that the ranker judges them by."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from jslide.inference.requests import Rows
from jslide.inference.signals.protocol import Evidence

NETWORK_LABELS = 32  # the network's best, which are always on the shortlist
_BLOCK_ROWS = 256


class Shortlist(NamedTuple):
    ids: np.ndarray  # [rows, n] int32, distinct apart from -1
    logits: np.ndarray  # the network's; -inf at -1
    cutoff: np.ndarray  # [rows, 1]: no label off the list has a higher logit
    evidence: Sequence[Evidence]

    @classmethod
    def of(cls, rows: Rows, evidence: Sequence[Evidence], backend: Any, search: str = "exact") -> Shortlist:
        proposed = np.hstack([each.proposed for each in evidence])
        found = backend.score(rows.inputs, min(NETWORK_LABELS, backend.labels), proposed, search=search)
        rows.check_finite(found.finite & (found.logits < np.inf).all(axis=1))
        ids, logits = np.hstack([found.ids, proposed]), np.hstack([found.logits, found.wanted_logits])
        order = np.argsort(ids, axis=1, kind="stable")
        ids, logits = (np.take_along_axis(array, order, axis=1) for array in (ids, logits))
        ids = np.where((np.diff(ids, axis=1, prepend=-1) == 0) | (ids == rows.own[:, None]), -1, ids)
        cutoff = np.where(found.ids < 0, np.inf, found.logits).min(axis=1, keepdims=True)
        return cls(ids, np.where(ids < 0, -np.inf, logits), cutoff, evidence)

    def blocks(self) -> Iterator[slice]:
        return (slice(start, start + _BLOCK_ROWS) for start in range(0, len(self.ids), _BLOCK_ROWS))

    def features(self, rows: slice) -> np.ndarray:
        """[listed labels of these rows, features]: each signal's numbers, and each less its row's largest."""
        ids, logits = self.ids[rows], self.logits[rows]
        listed, ranks = ids >= 0, np.argsort(np.argsort(-logits, axis=1, kind="stable"), axis=1)
        # An empty place takes the label of its row's first rank, which changes no largest value.
        ids = np.where(listed, ids, np.take_along_axis(ids, logits.argmax(axis=1)[:, None], axis=1).clip(0))
        columns = [logits, *(column for each in self.evidence for column in each.at(rows, ids))]
        values = np.stack(np.broadcast_arrays(*columns), axis=1, dtype=np.float32)
        row_of, totals = np.nonzero(listed)[0], special.logsumexp(logits, axis=1)
        own = values.transpose(0, 2, 1)[listed]
        ranked = own[:, 0] - totals[row_of], np.log1p(ranks[listed])
        return np.column_stack([own, own - values.max(axis=2)[row_of], *ranked]).astype(np.float32)
