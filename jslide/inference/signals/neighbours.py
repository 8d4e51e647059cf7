"""The labels of a row's nearest training rows, and those that one of its features gives away."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from jslide.inference.cues import strongest_cues
from jslide.inference.neighbours import Voters
from jslide.inference.requests import Rows
from jslide.inference.signals.protocol import Evidence, leading_ids
from jslide.inference.tally import Tally
from jslide.io.matrices import row_numbers, row_sizes, rows_at, unit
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
        proposed, of_rows, votes, cues = zip(*blocks, strict=True)
        sizes, of_row = list(map(len, proposed)), np.concatenate(of_rows, axis=1)
        voted, cued = Tally.stacked(votes, sizes), Tally.stacked(cues, sizes)

        def at(some: slice, ids: np.ndarray) -> list[np.ndarray]:
            (by_rank, by_network, nearest), (cue,) = voted.at(some, ids), cued.at(some, ids)
            return [np.sqrt(by_rank), np.sqrt(by_network), nearest**0.125, cue, *of_row[:, some, None]]

        return Evidence(np.concatenate(proposed), at)

    def _tally(self, hidden: np.ndarray, queries: csr_matrix, near: csr_matrix) -> Any:
        """The proposals; each row's soft largest cosine and likely number of labels; the votes; the cues."""
        count, row_of = len(hidden), row_numbers(near)
        labels = rows_at(self._voters.rows.labels, near.indices)
        cosines = np.vecdot(self._vectors[near.indices].astype(np.float32), hidden[row_of])
        powers = np.exp(_SHARPNESS * (cosines - 1))
        totals, sizes = np.bincount(row_of, powers, count), row_sizes(labels)
        by_rank = near.data / (3 + np.arange(len(row_of)) - near.indptr[row_of])
        by_network = powers / totals[row_of]
        # The 8th root of a sum of 8th powers is nearly the largest.
        weights = np.array([by_rank, by_network, near.data**8]).repeat(sizes, axis=1)
        votes = Tally.of(row_of.repeat(sizes), labels.indices, *weights)
        cues = strongest_cues(self._voters.cues, queries)
        proposed = [
            leading_ids(each.matrix(0, count, labels.shape[1]), n)
            for each, n in ((votes, _VOTED), (cues, _CUED))
        ]
        of_rows = (
            np.maximum(1 + np.log(totals + 1e-13) / _SHARPNESS, 0),
            np.log1p(np.bincount(row_of, by_network * sizes, count)),
        )
        return np.concatenate(proposed, axis=1), np.array(of_rows), votes, cues
