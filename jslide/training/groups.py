"""Small groups of similar rows. In one batch, the true labels of each are hard negatives for the others."""

from __future__ import annotations

import functools

import numpy as np

from jslide.io.parallel import map_blocks

GROUP_ROWS = 8  # few, so that a batch is still a fair sample of the data
_BLOCK_ROWS = 4096


def in_groups(order: np.ndarray) -> np.ndarray:
    """[groups, `GROUP_ROWS`]: `order`, and then -1."""
    return np.pad(order, (0, -len(order) % GROUP_ROWS), constant_values=-1).reshape(-1, GROUP_ROWS)


def similar_groups(vectors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Every row's number once, `in_groups`. Random planes halve the rows again and again."""
    order = rng.permutation(len(vectors)).astype(np.int32)
    for level in reversed(range((len(in_groups(order)) - 1).bit_length())):
        half = GROUP_ROWS << level
        whole, rest = np.split(order, [len(order) - len(order) % (2 * half)])
        runs, step = whole.reshape(-1, 2 * half), max(_BLOCK_ROWS // half, 1)
        blocks = [*(runs[start : start + step] for start in range(0, len(runs), step)), rest[None]]
        order = np.concatenate(map_blocks(functools.partial(_halved, vectors, half), blocks), axis=None)
    return in_groups(order)


def _halved(vectors: np.ndarray, half: int, runs: np.ndarray) -> np.ndarray:
    """`runs` [n, length], each with the `half` rows on one side of a plane first. Sides stay shuffled."""
    if runs.shape[1] <= half:
        return runs
    points = vectors[runs]

    def is_beyond(normals: np.ndarray) -> np.ndarray:
        return np.vecdot(points, normals).argsort(axis=1).argsort(axis=1) >= half

    # The plane lies first between two of the rows, and then between the means of the sides that this gives.
    sides = is_beyond(points[:, :1] - points[:, 1:2]).astype(np.float32)
    sides = is_beyond((sides - sides.mean(axis=1, keepdims=True))[:, None] @ points)
    return np.take_along_axis(runs, sides.argsort(axis=1, kind="stable"), axis=1)
