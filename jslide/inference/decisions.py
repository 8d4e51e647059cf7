"""From probabilities to a yes or a no for each label."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jslide.data.schema import Schema
from jslide.errors import ConfigError

USUAL_THRESHOLD = 0.5
_POINTS = 512
_LEAST_CHOSEN = 30  # fewer tell too little of their precision


class Curve(NamedTuple):
    """What each threshold gave on held-out rows, from the highest threshold down. All are from 0 to 1."""

    thresholds: np.ndarray
    precisions: np.ndarray
    recalls: np.ndarray

    @classmethod
    def of(cls, probabilities: np.ndarray, hits: np.ndarray, true_labels: int) -> Curve:
        """From (row, label) pairs, and which are right. `true_labels` also counts those not among them."""
        order = np.argsort(-probabilities, kind="stable")
        chosen = np.unique(np.geomspace(min(_LEAST_CHOSEN, len(order)), len(order), _POINTS).astype(int))
        right = np.cumsum(hits[order])[chosen - 1]
        points = probabilities[order][chosen - 1], right / chosen, right / max(true_labels, 1)
        return cls(*(np.asarray(each, np.float32) for each in points))

    @property
    def balanced_threshold(self) -> float:
        """The one with the best micro F1."""
        f1 = self.precisions * self.recalls / np.maximum(self.precisions + self.recalls, 1e-9)
        return float(self.thresholds[f1.argmax()])

    def threshold_for(self, precision: Any) -> float:
        """The lowest that reached it."""
        if not len(
            reached := np.flatnonzero(self.precisions >= np.float32(check_share("precision", precision)))
        ):
            raise ConfigError(
                f"a precision of {precision} cannot be reached: the best on held-out rows was "
                f"{np.floor(self.precisions.max() * 1000) / 1000:.3f}. Ask for that or less."
            )
        return float(self.thresholds[reached[-1]])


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
