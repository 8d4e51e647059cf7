"""Fills in the settings that were left to the data. Only the training set's statistics are used."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from jslide.config import Config
from jslide.data.batches import batch_capacity
from jslide.data.dataset import Dataset
from jslide.errors import ConfigError
from jslide.inference.neighbours import default_neighbours

_LEAST_STEPS = 200  # so that tiny data is learned too
_SPARSE_SHARE = 0.1
_SMALL_DATA = 25_000  # rows
_WIDE_ROWS = 1 << 18  # of both tables, up to which a width of 1,024 keeps the model within 1 GiB


def resolve(config: Config, data: Dataset) -> Config:
    """`config` with no setting of the model or its training left as None."""
    (rows, features), labels = data.features.shape, data.labels.shape[1]
    for key, given, found in (("features", config.features, features), ("labels", config.labels, labels)):
        if given is not None and given != found:
            raise ConfigError(
                f"the config gives {given} {key}, but the training data has {found}. Mend whichever is wrong."
            )
    chosen: dict[str, Any] = {}

    def default(key: str, value: Any) -> Any:
        given = getattr(config, key)
        return chosen.setdefault(key, value if given is None else given)

    default("hidden", (1024 if labels > 10_000 and features + labels <= _WIDE_ROWS else 512,))
    # A true label must be able to outweigh all the others, whose sum grows with their number.
    default("scale", round(max(8.0, 5 + 0.95 * math.log(labels)), 1))
    # Roots keep one rare or repeated word from ruling its row. Dense vectors stay as given.
    is_sparse = data.features.nnz < _SPARSE_SHARE * rows * features
    default("value_power", 0.5 if is_sparse and config.normalize else 1.0)
    default("dropout", 0.3)
    default("input_dropout", 0.0)
    default("neighbours", default_neighbours(data.features))

    batch_size = default("batch_size", min(1024, max(32, _power_of_two(rows / 32))))
    steps = math.ceil(rows / batch_size)
    epochs = default("epochs", max(10, math.ceil(_LEAST_STEPS / steps)))
    default("patience", min(10, max(3, epochs // 2)))
    default("valid_rows", 0 if config.epochs or config.valid else _valid_rows(rows))
    default("learning_rate", round(4e-3 * (min(max(batch_size, 128), 1024) / 1024) ** (2 / 3), 4))
    default("second_moment", "element")

    label_counts = np.diff(data.labels.indptr)
    tables = default("tables", 50 if config.sampler == "per_row" else 4)
    bucket_capacity = default("bucket_capacity", 128 if config.sampler == "per_row" else 64)
    if config.sampler == "per_row":
        least = default("min_active_labels", 1500)
        active = default(
            "active_labels", min(labels, max(least, tables * bucket_capacity) + int(label_counts.max()))
        )
        default("reshuffle_rows", 20 * default("rebuild_rows", 25 * batch_size))
    else:
        positives = batch_capacity(label_counts, batch_size)
        wanted = max(min(max(labels // 15, 8192), 32_768), positives + min(positives, 16_384))
        active = default("active_labels", _rounded_up(wanted, 1024))
        # A rebuild reads every label, so it must grow rarer with them to stay a small share of the time.
        default("reshuffle_rows", default("rebuild_rows", batch_size * max(25, 4 * labels // active)))

    # Momentum spreads a gradient over the next ten touches of its row, which a rare label waits long for.
    is_rare = config.sampler == "shared" and labels > 16 * active
    default("b1", 0.0 if is_rare else 0.9)
    # The second moment starts at zero, so a rare row's first step is (1 - b1) / sqrt(1 - b2) times the rate.
    default("b2", 0.99 if chosen["b1"] else 0.9)
    default("eps", 1e-6 if is_rare else 5e-5)
    return dataclasses.replace(config, **chosen)


def _valid_rows(rows: int) -> int:
    """Small data gives up a tenth and is then refitted; large data gives up too little to matter."""
    if rows < _SMALL_DATA:
        return rows // 10 if rows >= 1000 else 0
    return min(2000, max(500, rows // 100))


def _power_of_two(size: float) -> int:
    return 1 << max(0, round(math.log2(size)))


def _rounded_up(size: int, multiple: int) -> int:
    return size + -size % multiple
