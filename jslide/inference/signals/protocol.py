"""What a signal is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy.sparse import csr_matrix


class Evidence(NamedTuple):
    proposed: np.ndarray  # [rows, n] int32: labels for the shortlist, with -1 in empty places
    # From a slice of the rows and their label ids [rows, m], none of them -1, to some arrays of that shape.
    at: Callable[[slice, np.ndarray], list[np.ndarray]]


class Signal(Protocol):
    def read(self, features: csr_matrix, backend: Any) -> Evidence:
        """For some rows. What it gives a row must not depend on the others."""


def padded_ids(matrix: csr_matrix, width: int) -> np.ndarray:
    """The columns that each row stores, of which it has at most `width`."""
    ids = np.full((matrix.shape[0], width), -1, np.int32)
    ids[np.arange(width) < np.diff(matrix.indptr)[:, None]] = matrix.indices
    return ids
