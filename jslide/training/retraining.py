"""Starting from an earlier model. Training on new rows alone would wipe out what it knew.

The rows that it kept are trained on again. If it kept none, the new weights are averaged with its own.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from jslide.config.keys import Config
from jslide.data.dataset import Dataset
from jslide.errors import counted
from jslide.inference.neighbours import kept_rows
from jslide.io.matrices import with_width
from jslide.saved.folder import Saved
from jslide.training.state import with_old_rows
from jslide.training.validation import Weights

logger = logging.getLogger("jslide")

_MOST_EARLIER_SHARE = 0.75  # of an average. Beyond it the new labels lose more than the old ones gain


@dataclass(frozen=True)
class Lessons:
    """All that a run trains on, and what it takes over from an earlier model in place of rows."""

    config: Config
    data: Dataset
    row_weights: np.ndarray | None
    absent_counts: np.ndarray | int = 0  # of each label, in the earlier rows that `data` lacks
    absent_rows: int = 0
    fresh_rows: np.ndarray | None = None  # those that the earlier model has not seen; None for all

    def label_counts(self) -> np.ndarray:
        labels = self.data.labels
        return np.bincount(labels.indices, minlength=labels.shape[1]) + self.absent_counts

    @property
    def rows(self) -> int:
        return self.data.labels.shape[0] + self.absent_rows

    @property
    def earlier_share(self) -> float:
        return min(self.absent_rows / self.rows, _MOST_EARLIER_SHARE)


def lessons(config: Config, data: Dataset, row_weights: np.ndarray | None, earlier: Saved | None) -> Lessons:
    if earlier is None or not config.rehearse:
        return Lessons(config, data, row_weights)
    if (kept := kept_rows(earlier.extras, earlier.schema)) is not None:
        return _joined(config, data, row_weights, kept)
    # Only the counts of its labels tell how much of the earlier data the new data repeats.
    known, labels = earlier.label_counts, data.labels
    counts = np.bincount(labels.indices[labels.indices < len(known)], minlength=len(known))
    absent = np.maximum(known - counts, 0)
    rows = round(earlier.training_rows * int(absent.sum()) / max(int(known.sum()), 1))
    if rows and config.neighbours is None:  # only the new rows could vote
        config = dataclasses.replace(config, neighbours=0)
    return Lessons(config, data, row_weights, np.pad(absent, (0, labels.shape[1] - len(known))), rows)


def averaged(weights: Weights, earlier: Saved, share: float, counts: np.ndarray) -> Weights:
    """`share` of the earlier weights and the rest of `weights`, which it empties to make room.

    `counts` are the labels' in the new data. A label that only one of the models saw takes that one's row.
    """
    logger.info(
        f"The earlier model kept no rows to rehearse, so its weights are averaged in, at {share:.0%}."
    )
    known = earlier.label_counts
    label_shares = (np.where(counts[: len(known)] > 0, share, 1) * (known > 0)).astype(np.float32)

    def blend(name: str, part: np.ndarray, old: np.ndarray, rows: slice) -> None:
        by_label = name in ("label_table", "label_bias")
        shares = label_shares[rows] if by_label else np.full(len(old), share, np.float32)
        new = part.astype(np.float32, copy=False)
        part[:] = new + shares.reshape(-1, *[1] * (old.ndim - 1)) * (old - new)

    return {
        name: with_old_rows(weights.pop(name), earlier.weights[name], functools.partial(blend, name))
        for name in list(weights)
    }


def _joined(config: Config, data: Dataset, weights: np.ndarray | None, kept: Dataset) -> Lessons:
    """`data`, then the kept rows that it lacks. A row that is given again has only its new labels."""
    given, known = (np.fromiter(_digests(part.features), "S12") for part in (data, kept))
    rows = np.flatnonzero(~np.isin(known, given))
    logger.info(f"Rehearsing {counted(len(rows), 'row')} that the earlier model kept and the new data lacks.")
    features, labels = (
        sparse.vstack([new, with_width(old[rows], new.shape[1])], format="csr")
        for new, old in ((data.features, kept.features), (data.labels, kept.labels))
    )
    if weights is not None:
        weights = np.append(weights, np.full(len(rows), weights.mean()))
    joined = dataclasses.replace(data, features=features, labels=labels)
    return Lessons(config, joined, weights, fresh_rows=np.flatnonzero(~np.isin(given, known)))


def _digests(features: sparse.csr_matrix) -> Iterator[bytes]:
    ids, values = features.indices.astype(np.int32, copy=False), features.data
    for start, stop in itertools.pairwise(features.indptr.tolist()):
        row = ids[start:stop].tobytes() + values[start:stop].tobytes()
        yield hashlib.blake2b(row, digest_size=12).digest()
