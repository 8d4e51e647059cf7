"""Rows of sparse features with their labels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_matrix

SMALL_ROWS, FEW_LABELS = 25_000, 8192


@dataclass(frozen=True)
class Dataset:
    """Two CSR matrices with the same rows: float32 values, and int32 ids that are sorted and distinct."""

    features: csr_matrix  # [rows, features]
    labels: csr_matrix  # [rows, labels], every stored value 1
    declared: bool = False  # the file stated its sizes, rather than implying them by its largest ids
    # Where the largest ids stand in the file, to point at a stray one. None if unknown.
    largest_feature_line: int | None = None
    largest_label_line: int | None = None
    unknown_labels: Sequence[str] = ()  # of a test set: the names of the ids past a model's own
    row_ids: Sequence[str] | None = None  # from the id column
    label_features: csr_matrix | None = None  # [labels, features]: what the labels mean
    # For a pretrained encoder: what the rows' features were made from, and the labels'.
    texts: Sequence[str] | None = None
    label_texts: Sequence[str] | None = None

    @property
    def unlabelled(self) -> Featurized:
        return Featurized(self.features, self.row_ids, self.texts)


@dataclass(frozen=True)
class Featurized:
    """Rows as a model takes them, once they have been read."""

    features: csr_matrix
    row_ids: Sequence[str] | None = None
    texts: Sequence[str] | None = None

    def __len__(self) -> int:
        return self.features.shape[0]

    def take(self, rows: np.ndarray) -> Featurized:
        strings = (each and [each[row] for row in rows.tolist()] for each in (self.row_ids, self.texts))
        return Featurized(self.features[rows], *strings)


def take_rows(data: Dataset, rows: np.ndarray) -> Dataset:
    taken = data.unlabelled.take(rows)
    return Dataset(taken.features, data.labels[rows], row_ids=taken.row_ids, texts=taken.texts)


def is_small(data: Dataset) -> bool:
    """Small data has defaults of its own, in training and in the vote."""
    return data.labels.shape[0] < SMALL_ROWS and data.labels.shape[1] <= FEW_LABELS
