"""Finds the rows that are copies or near copies of each other."""

from __future__ import annotations

import itertools

import numpy as np
from scipy.sparse import coo_matrix, csr_matrix

from jslide.io.matrices import column_counts, row_sizes, row_slices, unit
from jslide.io.parallel import map_blocks

_NEAR = 0.9  # the cosine from which two rows are near copies
_HASHES, _SKETCH = 4, 32
_LARGEST_SHARE = 0.01  # of the rows. A larger group is a chain of similar rows, and no row with its copies


def first_copies(features: csr_matrix) -> np.ndarray:
    """For each row, the first that has exactly its features."""
    directions = np.random.default_rng(0).standard_normal((features.shape[1], 2), np.float32)
    keys = _product(features, directions).view(np.int64)[:, 0]
    _, firsts, positions = np.unique(keys, return_index=True, return_inverse=True)
    return firsts[positions]


def near_copies(features: csr_matrix, firsts: np.ndarray | None = None) -> np.ndarray:
    """For each row, the first of its group of near copies. Pass `first_copies`' result if it is at hand.

    Rows are sorted by pairs of MinHashes that favour rare features, and each is compared with the next.
    """
    from scipy.sparse.csgraph import connected_components  # slow to import

    firsts = first_copies(features) if firsts is None else firsts
    (count, width), rng = features.shape, np.random.default_rng(0)
    rarity = np.square(1 + np.log(count / np.maximum(column_counts(features), 1)), dtype=np.float32)
    hashes = [_least(features, rng.standard_exponential(width, np.float32) / rarity) for _ in range(_HASHES)]
    sketches = unit(_product(features, rng.choice(np.array([-1, 1], np.float32), (width, _SKETCH))))
    by_sketch = sketches[:, 0].argsort()

    def neighbours(pair: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        keys = np.stack(pair, axis=1).view(np.int64)[:, 0]
        order = by_sketch[keys[by_sketch].argsort(kind="stable")]
        links = np.stack([order[:-1], order[1:]])[:, keys[order[:-1]] == keys[order[1:]]]
        return links[:, np.vecdot(sketches[links[0]], sketches[links[1]]) >= _NEAR]

    found = map_blocks(neighbours, list(itertools.combinations(hashes, 2)))
    links = np.hstack([np.stack([np.arange(count), firsts]), *found])
    _, groups = connected_components(
        coo_matrix((np.ones(links.shape[1], bool), tuple(links)), (count, count))
    )
    _, smallest, sizes = np.unique(groups, return_index=True, return_counts=True)
    return np.where(sizes[groups] > max(_LARGEST_SHARE * count, 20), firsts, smallest[groups])


def _product(features: csr_matrix, dense: np.ndarray) -> np.ndarray:
    return np.concatenate(map_blocks(lambda part: part @ dense, list(row_slices(features)) or [features]))


def _least(features: csr_matrix, values: np.ndarray) -> np.ndarray:
    """For each row, the least of its features' `values`."""

    def least(part: csr_matrix) -> np.ndarray:
        result, filled = np.zeros(part.shape[0], np.float32), row_sizes(part) > 0
        result[filled] = np.minimum.reduceat(values.take(part.indices), part.indptr[:-1][filled])
        return result

    return np.concatenate(map_blocks(least, list(row_slices(features))))
