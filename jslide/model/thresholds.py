"""From probabilities to a yes or a no for each label."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from jslide.data.schema import Schema
from jslide.errors import ConfigError

USUAL_THRESHOLD = 0.5


def check_share(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) <= 1:
        raise ConfigError(f"{name} must be above 0 and at most 1; got {value!r}.")
    return float(value)


def as_thresholds(threshold: Any, schema: Schema, usual: float) -> np.ndarray:
    """[labels] float32, from one number, one for each label, or a mapping whose other labels get `usual`."""
    if isinstance(threshold, Mapping):
        thresholds = np.full(schema.labels, usual, np.float32)
        for label, value in threshold.items():
            is_id = isinstance(label, numbers.Integral) and 0 <= int(label) < schema.labels
            if not is_id and label not in schema.label_ids:
                raise ConfigError(f"threshold names {label!r}, which is none of the model's labels.")
            thresholds[label if is_id else schema.label_ids[label]] = check_share("each threshold", value)
        return thresholds
    if not np.ndim(threshold):
        return np.broadcast_to(np.float32(check_share("threshold", threshold)), schema.labels)
    thresholds = np.asarray(threshold)
    if (
        thresholds.shape != (schema.labels,)
        or thresholds.dtype.kind not in "fiu"
        or not ((thresholds > 0) & (thresholds <= 1)).all()
    ):
        raise ConfigError(
            f"threshold must be one number, or one for each of {schema.labels} labels: above 0 and at most 1."
        )
    return thresholds.astype(np.float32)


def passing(
    ids: np.ndarray, probabilities: np.ndarray, thresholds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The labels that reach their thresholds, in their order, and then -1 with a probability of 0."""
    passes = (ids >= 0) & (probabilities >= thresholds[ids])
    order = np.argsort(~passes, axis=1, kind="stable")
    kept = np.where(passes, ids, -1), np.where(passes, probabilities, 0)
    return np.take_along_axis(kept[0], order, axis=1), np.take_along_axis(kept[1], order, axis=1)
