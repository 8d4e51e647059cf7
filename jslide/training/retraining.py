"""Starting from an earlier model. Training on new rows alone would wipe out what it knew.

The rows that it kept are trained on again. If it kept none, the new weights are averaged with its own.
"""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import numpy as np
from scipy import sparse

from jslide.config.keys import Config
from jslide.data.dataset import Dataset
from jslide.errors import counted
from jslide.inference.neighbours import kept_rows
from jslide.io.matrices import column_counts, with_width
from jslide.nn.network import Network
from jslide.saved.packed import is_packed
from jslide.saved.parts import Part, Saved

logger = logging.getLogger("jslide")

_MOST_EARLIER_SHARE = 0.75  # of an average. Beyond it the new labels lose more than the old ones gain


@dataclass(frozen=True)
class TrainingSet:
    """All that a run trains on, and what it takes over from an earlier model in place of rows."""

    config: Config
    data: Dataset
    row_weights: np.ndarray | None
    absent_counts: np.ndarray | int = 0  # of each label, in the earlier rows that `data` lacks
    absent_rows: int = 0
    fresh_rows: np.ndarray | None = None  # those that the earlier model has not seen; None for all

    def label_counts(self) -> np.ndarray:
        return column_counts(self.data.labels) + self.absent_counts

    @property
    def rows(self) -> int:
        return self.data.labels.shape[0] + self.absent_rows

    @property
    def earlier_share(self) -> float:
        return min(self.absent_rows / self.rows, _MOST_EARLIER_SHARE)


def training_set(
    config: Config, data: Dataset, row_weights: np.ndarray | None, earlier: Saved | None
) -> TrainingSet:
    if earlier is None or not config.rehearse:
        return TrainingSet(config, data, row_weights)
    if (kept := kept_rows(earlier)) is not None:
        if is_packed(earlier.parts[1].arrays["label_table"]) and not config.append:
            logger.warning("A compact model's rows are rounded, so a row that is given again replaces none.")
        return _joined(config, data, row_weights, kept)
    # Only the counts of its labels tell how much of the earlier data the new data repeats.
    known, labels = earlier.label_counts, data.labels
    counts = np.bincount(labels.indices[labels.indices < len(known)], minlength=len(known))
    absent = known if config.append else np.maximum(known - counts, 0)
    rows = round(earlier.training_rows * int(absent.sum()) / max(int(known.sum()), 1))
    if rows and config.neighbours is None:  # only the new rows could vote
        config = dataclasses.replace(config, neighbours=0)
    return TrainingSet(config, data, row_weights, np.pad(absent, (0, labels.shape[1] - len(known))), rows)


def inherit(network: Network, earlier: Saved) -> None:
    """Replaces the first rows of each array by the earlier model's. New labels' text gets the old words."""
    network.encoder.load_part(_blended(network.encoder.to_part(), earlier.parts[0], 1.0))
    network.load_head(_blended(network.head_part(), earlier.parts[1], 1.0))


def averaged(parts: list[Part], earlier: Saved, share: float, counts: np.ndarray) -> list[Part]:
    """`share` of the earlier weights, and the rest of those in `parts`.

    `counts` are the labels' in the new data. A label that only one of the models saw takes that one's row.
    """
    logger.info(
        f"The earlier model kept no rows to rehearse, so its weights are averaged in, at {share:.0%}."
    )
    known = earlier.label_counts
    label_shares = np.where(counts[: len(known)] > 0, share, 1) * (known > 0)
    return [_blended(parts[0], earlier.parts[0], share), _blended(parts[1], earlier.parts[1], label_shares)]


def _blended(part: Part, old: Part, shares: float | np.ndarray) -> Part:
    """`shares` are of the old arrays' rows. Each array of `part` is freed as its copy is made."""
    arrays = {}
    for name, new in part.arrays.items():
        blocks, earlier = [], np.asarray(old.arrays[name])
        by_row = np.broadcast_to(np.float32(shares), len(earlier)).reshape(-1, *[1] * (earlier.ndim - 1))
        for shard in new.addressable_shards:
            block, known, share = np.array(shard.data), earlier[shard.index[0]], by_row[shard.index[0]]
            block[: len(known)] = (1 - share) * block[: len(known)].astype(np.float32) + share * known.astype(
                np.float32
            )
            blocks.append(jax.device_put(block, shard.device))
        arrays[name] = jax.make_array_from_single_device_arrays(new.shape, new.sharding, blocks)
        new.delete()
    return dataclasses.replace(part, arrays=arrays)


def _joined(config: Config, data: Dataset, weights: np.ndarray | None, kept: Dataset) -> TrainingSet:
    """`data`, then the kept rows. Unless it is to append, a row given again has only its new labels."""
    given, known = (np.fromiter(_digests(part.features), "S12") for part in (data, kept))
    rows = np.flatnonzero(config.append | ~np.isin(known, given))
    replaced, repeats = len(known) - len(rows), np.count_nonzero(np.isin(given, known))
    logger.log(
        logging.WARNING if replaced > repeats else logging.INFO,
        f"Rehearsing {counted(len(rows), 'row')} that the earlier model kept. "
        f"{counted(replaced, 'more is', 'more are')} replaced by new rows with the same features."
        f"{' To keep those too, set append=true.' * bool(replaced)}",
    )
    features, labels = (
        sparse.vstack([new, with_width(old[rows], new.shape[1])], format="csr")
        for new, old in ((data.features, kept.features), (data.labels, kept.labels))
    )
    if weights is not None:
        weights = np.append(weights, np.full(len(rows), weights.mean()))
    row_ids = None if data.row_ids is None else [*data.row_ids, *[""] * len(rows)]
    joined = dataclasses.replace(data, features=features, labels=labels, row_ids=row_ids)
    return TrainingSet(config, joined, weights, fresh_rows=np.flatnonzero(~np.isin(given, known)))


def _digests(features: sparse.csr_matrix) -> Iterator[bytes]:
    ids, values = features.indices.astype(np.int32, copy=False), features.data
    for start, stop in itertools.pairwise(features.indptr.tolist()):
        row = ids[start:stop].tobytes() + values[start:stop].tobytes()
        yield hashlib.blake2b(row, digest_size=12).digest()
