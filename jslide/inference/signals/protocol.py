"""What a signal is."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy.sparse import csr_matrix

from jslide.inference.requests import Rows
from jslide.inference.row_index import largest
from jslide.io.matrices import row_sizes

_MANY_ROWS = 2048  # fewer do not repay starting threads


class Evidence(NamedTuple):
    proposed: np.ndarray  # [rows, n] int32: labels for the shortlist, with -1 in empty places
    # From a slice of the rows and their label ids [rows, m], none of them -1, to arrays of that shape, or
    # of one column.
    at: Callable[[slice, np.ndarray], list[np.ndarray]]


class Signal(Protocol):
    def read(self, rows: Rows, backend: Any) -> Evidence:
        """What it gives a row must not depend on the others."""


def read_signals(signals: Iterable[Signal], rows: Rows, backend: Any) -> list[Evidence]:
    overlaps = len(rows.own) >= _MANY_ROWS and hasattr(backend, "overlap")
    return list((backend.overlap if overlaps else map)(lambda signal: signal.read(rows, backend), signals))


def padded_ids(matrix: csr_matrix, width: int) -> np.ndarray:
    """The columns that each row stores, of which it has at most `width`."""
    ids = np.full((matrix.shape[0], width), -1, np.int32)
    ids[np.arange(width) < row_sizes(matrix)[:, None]] = matrix.indices
    return ids


def leading_ids(matrix: csr_matrix, count: int) -> np.ndarray:
    """[rows, count]: the columns of each row's largest values, in any order, or -1."""
    return padded_ids(largest(matrix, count, ordered=False), count)
