"""Rows of sparse features with their labels."""

from __future__ import annotations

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


def take_rows(data: Dataset, rows: np.ndarray) -> Dataset:
    return Dataset(data.features[rows], data.labels[rows])


def is_small(data: Dataset) -> bool:
    """Small data has defaults of its own, in training and in the vote."""
    return data.labels.shape[0] < SMALL_ROWS and data.labels.shape[1] <= FEW_LABELS
