"""Fills in the settings that were left to the data. They follow its statistics, and the kind of device."""

from __future__ import annotations

import math
from typing import Any

import jax
import numpy as np

from jslide.config.keys import Config, Resolved
from jslide.data.batches import batch_capacity
from jslide.data.dataset import FEW_LABELS, SMALL_ROWS, Dataset
from jslide.loop.engine import LAUNCH_STEPS

REFIT_SHARE = 0.02  # holding out more of the rows than this costs accuracy that a last pass on all wins back
_RANKER_ROWS = 8000
_LEAST_STEPS = 200  # so that tiny data is learned too
_LEAN_DIVISOR = 4  # of the active labels, on a CPU
_SPARSE_SHARE = 0.1
_MANY_LABELS, _SMALL_SHARE = 1_000_000, 0.01  # either way, draws seldom meet the labels near a row's own
_COMMON_ROWS, _SCARCE_ROWS = 30, 8  # for the mean label
_WIDE_BYTES = 185e6  # of both tables, as they are saved


class _Choices:
    """The settings that are decided so far."""

    def __init__(self, config: Config, data: Dataset) -> None:
        self.config, self.chosen = config, dict[str, Any]()
        self.labelled_rows, self.has_synonyms, data = data.labels.shape[0], bool(data.synonyms), data.examples
        (self.rows, self.features), self.labels = data.features.shape, data.labels.shape[1]
        self.label_counts, uses = np.diff(data.labels.indptr), data.labels.nnz
        self.has_label_text, self.is_text = data.label_features is not None, data.words is not None
        is_own = config.sampler != "per_row"
        self.is_sparse = data.features.nnz < _SPARSE_SHARE * self.rows * self.features
        self.is_small = is_own and data.is_small
        self.has_common_labels = self.is_small and self.is_sparse and uses >= _COMMON_ROWS * self.labels
        self.has_scarce_labels = is_own and uses < min(1.5 * self.rows, _SCARCE_ROWS * self.labels)
        device = self.default("defaults_for", "cpu" if jax.default_backend() == "cpu" else "gpu")
        self.is_large = is_own and self.rows >= SMALL_ROWS and self.labels > FEW_LABELS
        # A GPU's settings would keep a CPU busy for many minutes, for a few points of P@1.
        is_large_vocabulary = is_own and self.has_synonyms and self.labels > FEW_LABELS // _LEAN_DIVISOR
        self.is_lean = device == "cpu" and (self.is_large or is_large_vocabulary)

    def default(self, key: str, value: Any) -> Any:
        given = getattr(self.config, key)
        return self.chosen.setdefault(key, value if given is None else given)


def resolve(config: Config, data: Dataset) -> Resolved:
    """`config` with no setting of the model or its training left as None."""
    run = _Choices(config, data)
    run.default("single_label", False)
    config.check_sizes(run.features, run.labels)
    for choose in (_network, _schedule, _sampler, _optimizer):
        choose(run)
    return Resolved(**vars(config) | run.chosen)


def _network(run: _Choices) -> None:
    narrow = 384 if run.is_text else 512  # words and subwords take a large table, and gain little from more
    widths = (1024, 896, 768) if run.labels > 10_000 else ()
    wide = next((width for width in widths if width * (run.features + run.labels) <= _WIDE_BYTES), narrow)
    run.default("hidden", (320 if run.is_lean else wide,))
    # A true label must be able to outweigh all the others, whose sum grows with their number.
    scale = max(8.0, 5 + 0.95 * math.log(run.labels))
    run.default("scale", round(scale * (1.25 if run.has_common_labels else 1), 1))
    # Roots keep one rare or repeated word from ruling its row. Dense vectors stay as given.
    run.default("value_power", 0.5 if run.is_sparse and run.config.normalize else 1.0)
    run.default("dropout", 0.15 if run.is_lean else 0.2 if run.has_common_labels else 0.3)
    run.default("input_dropout", 0.0)
    run.default("neighbours", 0)
    run.default("loss", "decoupled" if run.is_small else "softmax")


def _schedule(run: _Choices) -> None:
    most_rows, epochs = (256, 4) if run.is_lean else (1024, 10)
    batch_size = run.default("batch_size", min(most_rows, max(32, _power_of_two(run.rows / 32))))
    epochs = run.default("epochs", max(epochs, math.ceil(_LEAST_STEPS / math.ceil(run.rows / batch_size))))
    run.default("patience", min(10, max(3, epochs // 2)))
    run.default("valid_rows", 0 if run.config.epochs or run.config.valid else _valid_rows(run.labelled_rows))
    held = _RANKER_ROWS
    if run.is_lean and not run.has_label_text:  # so few need no second pass, unless labels must be hidden
        held = min(held, int(REFIT_SHARE * run.rows))
    elif run.is_lean and run.has_synonyms:  # one fold, since each would train on all the synonyms again
        held = min(held, max(run.labelled_rows // 5, 100))
    elif run.chosen["defaults_for"] == "gpu" and run.rows < SMALL_ROWS:  # where a fold takes under a second
        held = max(held, run.rows)
    run.default("ranker_rows", held)
    rate = 4e-3 * (min(max(batch_size, 128), 1024) / 1024) ** (2 / 3)
    rate *= 0.6 if run.has_common_labels else 1
    # With no cosine to scale them up, logits grow only as the weights do.
    run.default("learning_rate", 0.01 if run.config.head == "dot" else round(rate, 4))


def _sampler(run: _Choices) -> None:
    batch_size, labels = run.chosen["batch_size"], run.labels
    run.default("weigh_draws", not run.has_label_text)
    if run.config.sampler == "per_row":
        run.default("hard_negatives", 0)
        stored = run.default("tables", 50) * run.default("bucket_capacity", 128)
        negatives = max(run.default("min_active_labels", 1500), stored)
        run.default("active_labels", min(labels, negatives + int(run.label_counts.max())))
        run.default("reshuffle_rows", 20 * run.default("rebuild_rows", 25 * batch_size))
        return
    run.default("tables", 4)
    run.default("bucket_capacity", 64)
    positives = batch_capacity(run.label_counts, batch_size)
    fewer = _LEAN_DIVISOR if run.is_lean else 1
    wanted = max(min(max(labels // 15, FEW_LABELS), 32_768) // fewer, positives + min(positives, 16_384))
    active = run.default("active_labels", _rounded_up(wanted, 1024 // fewer))
    needs_hard = run.config.sampler == "shared" and (labels >= _MANY_LABELS or active < _SMALL_SHARE * labels)
    run.default("hard_negatives", 4 if needs_hard and run.chosen["epochs"] > 1 else 0)
    # A rebuild reads every label, so it must grow rarer with them to stay a small share of the time.
    steps = max(25, _rounded_up(8 * labels // active, LAUNCH_STEPS))
    run.default("reshuffle_rows", run.default("rebuild_rows", batch_size * steps))


def _optimizer(run: _Choices) -> None:
    # Momentum spreads a gradient over the next few touches of its row, which a rare label waits long for.
    # So does a rare feature, which matters in small data, and where few rows have each label.
    is_rare = run.config.sampler == "shared" and run.labels > 16 * run.chosen["active_labels"]
    usual = 0.9 if run.config.sampler == "per_row" else 0.8  # per_row touches every row at every step
    b1 = run.default("b1", 0.0 if is_rare or run.is_small or run.has_scarce_labels or run.is_lean else usual)
    # The second moment starts at zero, so a rare row's first step is (1 - b1) / sqrt(1 - b2) times the rate.
    run.default("b2", 0.99 if b1 or run.is_lean else 0.9)
    run.default("eps", 1e-6 if is_rare else 5e-5)
    run.default("second_moment", "row" if run.is_large else "element")
    run.default("mixed_precision", run.is_large and not run.is_lean)


def _valid_rows(rows: int) -> int:
    """Small data gives up a tenth and is then refitted; large data gives up too little to matter."""
    if rows < SMALL_ROWS:
        return rows // 10 if rows >= 1000 else 0
    return min(2000, max(500, rows // 100))


def _power_of_two(size: float) -> int:
    return 1 << max(0, round(math.log2(size)))


def _rounded_up(size: int, multiple: int) -> int:
    return size + -size % multiple
