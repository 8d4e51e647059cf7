"""What a signal is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy.sparse import csr_matrix

from jslide.inference.requests import Rows
from jslide.inference.row_index import largest
from jslide.io.matrices import row_sizes


class Evidence(NamedTuple):
    proposed: np.ndarray  # [rows, n] int32: labels for the shortlist, with -1 in empty places
    # From a slice of the rows and their label ids [rows, m], none of them -1, to arrays of that shape, or
    # of one column.
    at: Callable[[slice, np.ndarray], list[np.ndarray]]


class Signal(Protocol):
    def read(self, rows: Rows, backend: Any) -> Evidence:
        """What it gives a row must not depend on the others."""


def padded_ids(matrix: csr_matrix, width: int) -> np.ndarray:
    """The columns that each row stores, of which it has at most `width`."""
    ids = np.full((matrix.shape[0], width), -1, np.int32)
    ids[np.arange(width) < row_sizes(matrix)[:, None]] = matrix.indices
    return ids


def leading_ids(matrix: csr_matrix, count: int) -> np.ndarray:
    """[rows, count]: the columns of each row's largest values, in any order, or -1."""
    return padded_ids(largest(matrix, count, ordered=False), count)
