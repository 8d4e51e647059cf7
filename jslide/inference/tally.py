"""Numbers for some of the labels of each row. A row and a label make one integer, for one search to find."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from jslide.io.matrices import make_csr

_LABEL_BITS = 32


class Tally(NamedTuple):
    pairs: np.ndarray  # [n] int64, sorted and distinct
    sums: np.ndarray  # [channels, n] float32

    @classmethod
    def of(cls, rows: np.ndarray, labels: np.ndarray, *channels: np.ndarray) -> Tally:
        """Adds up each channel's values by their row and label."""
        pairs, places = np.unique((rows << _LABEL_BITS) + labels, return_inverse=True)
        return cls(pairs, np.array([np.bincount(places, each, len(pairs)) for each in channels], np.float32))

    @classmethod
    def stacked(cls, tallies: Sequence[Tally], sizes: Sequence[int]) -> Tally:
        """One under the other. `sizes` are their rows."""
        if len(tallies) == 1:
            return tallies[0]
        firsts = np.cumsum([0, *sizes[:-1]]) << _LABEL_BITS
        pairs = [each.pairs + first for each, first in zip(tallies, firsts, strict=True)]
        return cls(np.concatenate(pairs), np.hstack([each.sums for each in tallies]))

    def at(self, rows: slice, ids: np.ndarray) -> np.ndarray:
        """[channels, rows, m]: the sums of `ids` [rows, m], with 0 where there are none."""
        if not len(self.pairs):
            return np.zeros((len(self.sums), *ids.shape), np.float32)
        wanted = _pairs(ids, rows.start)
        places = self.pairs.searchsorted(wanted)
        return self.sums.take(places, 1, mode="clip") * (self.pairs.take(places, mode="clip") == wanted)

    def matrix(self, channel: int, rows: int, labels: int) -> csr_matrix:
        offsets = self.pairs.searchsorted(np.arange(rows + 1) << _LABEL_BITS)
        return make_csr(self.sums[channel], self.pairs & (1 << _LABEL_BITS) - 1, offsets, labels)


def look_up(known: np.ndarray, values: np.ndarray, ids: np.ndarray, otherwise: Any) -> np.ndarray:
    """For each of `ids` [rows, m]: its value if it is among its row's `known` [rows, n], and is not -1."""
    if not known.size:
        return np.full(ids.shape, otherwise, values.dtype)
    pairs, wanted = _pairs(known).ravel(), _pairs(ids)
    order = pairs.argsort()
    places = order.take(pairs[order].searchsorted(wanted), mode="clip")
    return np.where((pairs[places] == wanted) & (ids >= 0), values.take(places), otherwise)


def _pairs(ids: np.ndarray, first_row: int = 0) -> np.ndarray:
    return (np.arange(first_row, first_row + len(ids)) << _LABEL_BITS)[:, None] + ids
