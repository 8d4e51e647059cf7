"""Small groups of similar rows. In one batch, the true labels of each are hard negatives for the others."""

from __future__ import annotations

import functools

import numpy as np

from jslide.io.parallel import map_blocks

GROUP_ROWS = 8  # few, so that a batch is still a fair sample of the data
_BLOCK_ROWS = 4096
_CHOICES = 4  # the nearest that a row's negatives are drawn from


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


def draw_negatives(
    nearest: np.ndarray, true: np.ndarray, groups: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """[rows, count]: for each row in turn, some of the first of its `nearest` labels that its group lacks.

    Similar rows are near the same labels, and one that their batch holds anyway would waste a position.
    Each array has -1 in its empty slots.
    """
    nearest, true = (np.pad(ids, ((0, 1), (0, 0)), constant_values=-1) for ids in (nearest, true))  # row -1
    held, drawn = true[groups].reshape(len(groups), -1), np.empty((len(nearest), count), np.int32)
    for rows in groups.T:
        near = nearest[rows]
        is_new = (near[:, :, None] != held[:, None]).all(axis=2)
        choices = np.where(is_new & (is_new.cumsum(axis=1) <= _CHOICES), near, -1)
        shuffled = (rng.random(near.shape) + (choices < 0)).argsort(axis=1)  # with empty slots last
        drawn[rows] = np.take_along_axis(choices, shuffled[:, :count], axis=1)
        held = np.hstack([held, drawn[rows]])
    return drawn[:-1]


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
