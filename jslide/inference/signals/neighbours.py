"""The labels of a row's nearest training rows, and those that one of its features gives away."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csr_matrix

from jslide.inference.cues import strongest_cues
from jslide.inference.neighbours import Voters
from jslide.inference.row_index import largest
from jslide.inference.signals.protocol import Evidence, padded_ids
from jslide.io.matrices import make_csr
from jslide.saved.parts import Saved

_VOTED, _CUED = 16, 8  # labels that each proposes


class NeighbourVotes:
    def __init__(self, voters: Voters) -> None:
        self._voters = voters

    @classmethod
    def of(cls, saved: Saved) -> NeighbourVotes | None:
        return cls(voters) if (voters := Voters.of(saved)) else None

    def read(self, features: csr_matrix, backend: Any) -> Evidence:
        blocks = self._voters.map_nearest(self._tally, features, backend)
        channels = [
            sparse.vstack(parts, "csr") for parts in zip(*(tallies for _, tallies in blocks), strict=True)
        ]

        def at(rows: slice, ids: np.ndarray) -> list[np.ndarray]:
            places = np.arange(rows.start, rows.start + len(ids))[:, None]
            by_rank, by_cosine, nearest, cues = (channel[places, ids].toarray() for channel in channels)
            return [np.sqrt(by_rank), np.sqrt(by_cosine), nearest**0.125, cues]

        return Evidence(np.concatenate([proposed for proposed, _ in blocks]), at)

    def _tally(self, queries: csr_matrix, near: csr_matrix) -> tuple[np.ndarray, list[csr_matrix]]:
        """Votes that fall with the rank; a share of the votes; and nearly the nearest voter's cosine, to the 8th."""
        sizes = np.diff(near.indptr)
        ranks = np.arange(near.nnz) - np.repeat(near.indptr[:-1], sizes)
        squares = np.square(near.data)
        totals = np.repeat(np.bincount(np.repeat(np.arange(len(sizes)), sizes), squares, len(sizes)), sizes)
        tallies = [
            make_csr(votes, near.indices, near.indptr, near.shape[1]) @ self._voters.rows.labels
            for votes in (near.data / (3 + ranks), squares / (totals + 1e-12), squares**4)
        ]
        cues = strongest_cues(self._voters.cues, queries)
        proposed = [
            padded_ids(largest(m, n, ordered=False), n) for m, n in ((tallies[0], _VOTED), (cues, _CUED))
        ]
        return np.hstack(proposed), [*tallies, cues]
