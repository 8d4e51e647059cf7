"""Pairs of adjacent words. A pair's key is one integer, which holds the ids of both."""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_matrix

from jslide.io.matrices import make_csr, row_numbers, row_slices, stacked
from jslide.io.parallel import map_blocks


def repeated_pairs(words: csr_matrix) -> np.ndarray:
    """The sorted keys of those that occur more than once."""
    keys = np.sort(_keys(words)[0])
    keys = keys[1:][keys[1:] == keys[:-1]]
    return keys[np.diff(keys, prepend=-1) != 0]


def pair_rows(words: csr_matrix, known: np.ndarray, weights: np.ndarray) -> csr_matrix:
    """[rows, known]: the `weights` of the pairs that each row has."""

    def find(words: csr_matrix) -> csr_matrix:
        keys, rows = _keys(words)
        keys, rows = keys[order := keys.argsort()], rows[order]  # in order, they are found far sooner
        ids = known.searchsorted(keys)
        is_known = known.take(ids, mode="clip") == keys if len(known) else ids < 0
        cells = np.sort((rows << 32 | ids)[is_known])
        cells = np.append(cells[:1], cells[1:][cells[1:] != cells[:-1]])
        ids, offsets = cells & 0xFFFFFFFF, cells.searchsorted(np.arange(words.shape[0] + 1) << 32)
        return make_csr(weights.take(ids), ids, offsets, len(known))

    return find(words) if words.shape[0] < 2 else stacked(map_blocks(find, list(row_slices(words, 2048))))


def words_of(key: int) -> np.ndarray:
    return np.array(divmod(key, 1 << 32))


def _keys(words: csr_matrix) -> tuple[np.ndarray, np.ndarray]:
    """And the row of each."""
    ids, rows = words.indices.astype(np.int64), row_numbers(words)
    is_pair = rows[1:] == rows[:-1]
    return (ids[:-1] << 32 | ids[1:])[is_pair], rows[1:][is_pair]
