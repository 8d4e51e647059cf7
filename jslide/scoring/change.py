"""A change of a model's labels, which each component follows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from jslide.data.schema import Schema
from jslide.io.matrices import make_csr, merge_columns, rows_between, stacked, with_width


class Change(NamedTuple):
    moves: np.ndarray  # [old labels]: each one's new id, or -1 if it is removed
    texts: list[str]  # of the added labels, which have the last ids
    features: csr_matrix | None  # of those texts
    schema: Schema  # the new one. Any words that only those texts have come last

    @property
    def kept(self) -> int:
        return self.schema.labels - len(self.texts)

    @property
    def is_renaming(self) -> bool:
        """Whether each label stays the label that it was."""
        return not self.texts and self.kept == len(self.moves)

    def summed(self, counts: np.ndarray) -> np.ndarray:
        """From a number for each old label to one for each new."""
        return np.bincount(self.moves + 1, counts, self.schema.labels + 1)[1:]

    def firsts(self) -> np.ndarray:
        """[kept]: the first of the old labels that each was."""
        ids, firsts = np.unique(self.moves, return_index=True)
        return firsts[ids >= 0]

    def mergers(self) -> dict[int, list[int]]:
        """The old labels of each new one that has several."""
        found: dict[int, list[int]] = {}
        sizes = np.append(self.summed(np.ones(len(self.moves))), 0)
        for old in np.flatnonzero(sizes[self.moves] > 1).tolist():
            found.setdefault(int(self.moves[old]), []).append(old)
        return found

    def columns(self, matrix: csr_matrix) -> csr_matrix:
        """For a matrix with a column a label. Merged labels get the largest of their values."""
        return merge_columns(matrix, self.moves, self.schema.labels)

    def rows(self, matrix: csr_matrix) -> csr_matrix:
        """For a matrix with a row a label. Merged labels get the sum of theirs, and added ones nothing."""
        moves = make_csr(None, self.moves + 1, np.arange(len(self.moves) + 1), self.schema.labels + 1)
        return (moves.T.tocsr()[1:] @ matrix).sorted_indices()

    def label_features(self, old: csr_matrix) -> csr_matrix:
        """Merged labels have all their texts, and added ones their own."""
        kept = rows_between(self.rows(with_width(old, self.schema.features)), 0, self.kept)
        return kept if self.features is None else stacked([kept, self.features])
