"""Starting from an earlier model. New rows alone would wipe out what it knew, so old ones are rehearsed."""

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

from jslide.config import Config
from jslide.data.dataset import Dataset
from jslide.data.matrices import as_indicator, make_csr, offsets_of, with_width
from jslide.data.schema import Schema
from jslide.inference.model import from_saved
from jslide.inference.neighbours import kept_rows
from jslide.inference.storage import Saved
from jslide.nn.architecture import Architecture

logger = logging.getLogger("jslide")

_WORDS = 32  # of a label's strongest, from which its made-up rows are drawn
_KEEP = 0.5
_MIX = 0.0
_TOP = 1.0
_MARGIN = 1e9


@dataclass(frozen=True)
class Lessons:
    """All that a run trains on. Its first `real_rows` are real, and any others are made up."""

    data: Dataset
    row_weights: np.ndarray | None
    real_rows: int
    stands_for: np.ndarray | None = None  # [labels]: the earlier mentions that made-up rows replace

    def real(self) -> tuple[Dataset, np.ndarray | None]:
        """The rows that may validate or be kept, and their weights."""
        if self.stands_for is None:
            return self.data, self.row_weights
        rows = slice(self.real_rows)
        weights = None if self.row_weights is None else self.row_weights[rows]
        return Dataset(self.data.features[rows], self.data.labels[rows]), weights

    def counts(self) -> tuple[np.ndarray, int]:
        """The rows that each label has been trained on, and the rows in all."""
        labels = self.data.labels
        counts = np.bincount(labels.indices[: labels.indptr[self.real_rows]], minlength=labels.shape[1])
        return counts if self.stands_for is None else counts + self.stands_for, labels.shape[0]


def lessons(data: Dataset, row_weights: np.ndarray | None, earlier: Saved | None, config: Config) -> Lessons:
    """`data`, then what the earlier model was trained on and `data` lacks."""
    rows = data.labels.shape[0]
    if earlier is None or not config.rehearse:
        return Lessons(data, row_weights, rows)
    if (kept := kept_rows(earlier.extras, earlier.schema)) is not None:
        known = set(_row_digests(data.features))  # a row that is given again has its new labels only
        missing = np.flatnonzero([digest not in known for digest in _row_digests(kept.features)])
        logger.info(f"Rehearsing {len(missing):,} rows that the earlier model kept and the new data lacks.")
        joined = _joined(data, row_weights, Dataset(kept.features[missing], kept.labels[missing]))
        return Lessons(*joined, rows + len(missing))
    ids, labels = data.labels.indices, earlier.architecture.labels
    lacking = np.maximum(earlier.label_counts - np.bincount(ids[ids < labels], minlength=labels), 0)
    if not lacking.any():
        return Lessons(data, row_weights, rows)
    made_up = _made_up_rows(earlier, lacking, config, data)
    logger.info(f"The earlier model kept no rows, so {made_up.labels.shape[0]:,} are made up to rehearse.")
    return Lessons(
        *_joined(data, row_weights, made_up), rows, np.pad(lacking, (0, data.labels.shape[1] - labels))
    )


def like_earlier(config: Config, earlier: Saved | None) -> Config:
    """Without the earlier rows, only new labels would get neighbours' votes."""
    if earlier and config.rehearse and config.neighbours is None and not earlier.extras:
        return dataclasses.replace(config, neighbours=0)
    return config


def _row_digests(features: sparse.csr_matrix) -> Iterator[bytes]:
    ids, values = features.indices.astype(np.int32, copy=False), features.data
    for start, stop in itertools.pairwise(features.indptr.tolist()):
        yield hashlib.blake2b(
            ids[start:stop].tobytes() + values[start:stop].tobytes(), digest_size=12
        ).digest()


def _joined(
    data: Dataset, row_weights: np.ndarray | None, more: Dataset
) -> tuple[Dataset, np.ndarray | None]:
    def stacked(first: sparse.csr_matrix, second: sparse.csr_matrix) -> sparse.csr_matrix:
        return sparse.vstack([first, with_width(second, first.shape[1])], format="csr")

    if row_weights is not None:
        row_weights = np.append(row_weights, np.full(more.labels.shape[0], row_weights.mean()))
    features, labels = stacked(data.features, more.features), stacked(data.labels, more.labels)
    return dataclasses.replace(data, features=features, labels=labels), row_weights


def _made_up_rows(earlier: Saved, lacking: np.ndarray, config: Config, data: Dataset) -> Dataset:
    """Rows of the words that speak most for a label, with the labels that the earlier model gives them."""
    rng, shape = np.random.default_rng(config.seed), earlier.architecture
    devices = config.devices or (jax.device_count() if jax.process_count() > 1 else 1)
    per_row = earlier.label_counts.sum() / earlier.training_rows
    count = max(1, round(lacking.sum() / per_row))
    # Evenly spaced, so that each label's share of the rows is as near its share of the mentions as can be.
    own = np.searchsorted(np.cumsum(lacking), (np.arange(count) + 0.5) * (lacking.sum() / count))
    distinct, places = np.unique(own, return_inverse=True)
    words, strengths = (part[places] for part in _strongest_words(earlier, distinct, devices))
    chosen = rng.random(words.shape) < _KEEP
    chosen[:, 0] |= ~chosen.any(axis=1)
    values = np.where(chosen, np.maximum(strengths, 1e-6), 0)
    values /= np.linalg.norm(values, axis=1, keepdims=True)
    features = make_csr(values[chosen], words[chosen], offsets_of(chosen.sum(axis=1)), shape.features)
    features.sort_indices()
    if _MIX:
        from jslide.data.batches import unit_rows

        features = features + np.float32(_MIX) * unit_rows(
            with_width(data.features[rng.integers(data.features.shape[0], size=count)], shape.features)
        )
    best, scores = from_saved(earlier, devices).predict(features, max(1, round(_TOP * per_row)))
    best = np.column_stack([own, best if _TOP else own])
    labels = make_csr(None, best.ravel(), offsets_of(np.full(count, best.shape[1])), shape.labels)
    return Dataset(features, as_indicator(labels))


def _strongest_words(earlier: Saved, labels: np.ndarray, devices: int) -> tuple[np.ndarray, np.ndarray]:
    """Ids and scores, [labels, words]: the predictions of the network run backwards, with no activations."""
    shape, weights = earlier.architecture, earlier.weights
    depth, count = len(shape.hidden), shape.labels
    backwards = Architecture(count, shape.features, shape.hidden[::-1], scale=None, normalize=False)
    turned = {name: np.zeros(size, np.float32) for name, size in backwards.shapes().items() if "bias" in name}
    turned |= {f"kernel_{depth - layer}": weights[f"kernel_{layer}"].T for layer in range(1, depth)}
    turned |= {"input_table": weights["label_table"], "label_table": weights["input_table"]}
    model = Saved(backwards, turned, Schema(count, shape.features), np.zeros(shape.features), 0, {}, {})
    one_each = make_csr(None, labels, np.arange(len(labels) + 1), count)
    return from_saved(model, devices).predict(one_each, _WORDS)
