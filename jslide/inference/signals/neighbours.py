"""The labels of a row's nearest training rows, and those that one of its features gives away."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csr_matrix

from jslide.inference.cues import strongest_cues
from jslide.inference.neighbours import Voters
from jslide.inference.requests import Rows
from jslide.inference.row_index import largest
from jslide.inference.signals.protocol import Evidence, padded_ids
from jslide.io.matrices import make_csr, unit
from jslide.saved.parts import Part, Saved

_VOTED, _CUED = 16, 8  # labels that each proposes
_SHARPNESS = 15  # of the softmax over the neighbours' cosines in the network
_DIRECTIONS, _SAMPLE_ROWS = 64, 4096


def row_vectors_part(inputs: csr_matrix, backend: Any) -> Part:
    """The training rows' hidden vectors, along the directions in which they differ most."""
    sample = unit(backend.encode(inputs[:: -(-inputs.shape[0] // _SAMPLE_ROWS)]))
    directions = np.ascontiguousarray(np.linalg.eigh(sample.T @ sample)[1][:, -_DIRECTIONS:])
    vectors = np.round(127 * unit(backend.encode(inputs, directions))).astype(np.int8)
    return Part("row_vectors", {}, {"directions": directions, "vectors": vectors})


class NeighbourVotes:
    """Neighbours are found by their features. They vote by that cosine, and again by the network's."""

    def __init__(self, voters: Voters, directions: np.ndarray, vectors: np.ndarray) -> None:
        if vectors.shape != (voters.rows.labels.shape[0], directions.shape[1]):
            raise ValueError("the kept rows and their vectors have sizes that do not fit each other")
        self._voters, self._directions, self._vectors = voters, directions, vectors

    @classmethod
    def of(cls, saved: Saved) -> NeighbourVotes | None:
        if not ((part := saved.part("row_vectors")) and (voters := Voters.of(saved))):
            return None
        return cls(voters, np.asarray(part.arrays["directions"]), np.asarray(part.arrays["vectors"]))

    def read(self, rows: Rows, backend: Any) -> Evidence:
        hidden = unit(backend.encode(rows.inputs, self._directions)) / 127
        blocks = self._voters.map_nearest(
            lambda some, *given: self._tally(hidden[some], *given), rows.features, backend
        )
        proposed, of_rows = (np.concatenate([block[n] for block in blocks]) for n in (0, 1))
        channels = [
            sparse.vstack(parts, "csr") for parts in zip(*(block[2] for block in blocks), strict=True)
        ]

        def at(some: slice, ids: np.ndarray) -> list[np.ndarray]:
            places = np.arange(some.start, some.start + len(ids))[:, None]
            by_rank, by_network, nearest, cues = (channel[places, ids].toarray() for channel in channels)
            return [np.sqrt(by_rank), np.sqrt(by_network), nearest**0.125, cues, *of_rows[some].T[:, :, None]]

        return Evidence(proposed, at)

    def _tally(self, hidden: np.ndarray, queries: csr_matrix, near: csr_matrix) -> Any:
        """The proposals; each row's soft largest cosine and likely number of labels; each label's votes."""
        count, sizes = len(hidden), np.diff(near.indptr)
        row_of = np.arange(count).repeat(sizes)
        cosines = np.einsum("nd,nd->n", self._vectors[near.indices].astype(np.float32), hidden[row_of])
        powers = np.exp(_SHARPNESS * (cosines - 1))
        totals = np.bincount(row_of, powers, count)
        # The 8th root of a sum of 8th powers is nearly the largest.
        weights = (
            near.data / (3 + np.arange(near.nnz) - near.indptr[row_of]),
            powers / totals[row_of],
            near.data**8,
        )
        votes = [
            make_csr(w, near.indices, near.indptr, near.shape[1]) @ self._voters.rows.labels for w in weights
        ]
        cues = strongest_cues(self._voters.cues, queries)
        proposed = [
            padded_ids(largest(m, n, ordered=False), n) for m, n in ((votes[0], _VOTED), (cues, _CUED))
        ]
        of_rows = (
            (1 + np.log(totals + 1e-13) / _SHARPNESS).clip(0),
            np.log1p(np.asarray(votes[1].sum(axis=1)).ravel()),
        )
        return np.hstack(proposed), np.column_stack(of_rows), [*votes, cues]
