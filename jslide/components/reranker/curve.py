"""The precision and recall that each threshold gave on held-out rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jslide.errors import ConfigError
from jslide.scoring.arrays import Array
from jslide.storage.trees import Stored

_POINTS = 512
_LEAST_CHOSEN = 30  # fewer tell too little of their precision
_DEVIATIONS = 1.645  # a one-sided bound of 95%


class Outcomes(NamedTuple):
    """Of some (row, label) pairs."""

    hits: Array  # whether each label is right
    weights: Array
    groups: Array  # a number that the pairs of one row, and of its near copies, share
    true_labels: float  # the weight of all right ones, also of those that are no pair here


@dataclass(frozen=True, eq=False)
class Curve(Stored):
    """From the highest threshold down. All are from 0 to 1."""

    thresholds: Array
    precisions: Array
    recalls: Array
    lower_bounds: Array  # of the precisions

    @classmethod
    def of(cls, probabilities: Array, outcomes: Outcomes) -> Curve:
        order = (-probabilities).argsort()
        ends = np.unique(np.geomspace(min(_LEAST_CHOSEN, len(order)), len(order), _POINTS).astype(int)) - 1
        chosen = outcomes.weights[order].astype(np.float64)
        right, groups = chosen * outcomes.hits[order], outcomes.groups[order]
        precisions = right.cumsum()[ends] / chosen.cumsum()[ends]
        bounds = _lower_bounds(precisions, _effective_sizes(precisions, chosen, right, groups, ends))
        points = (
            probabilities[order[ends]],
            precisions,
            right.cumsum()[ends] / max(outcomes.true_labels, 1e-9),
            bounds,
        )
        return cls(*(each.astype(np.float32) for each in points))

    @property
    def balanced_threshold(self) -> float:
        """The one with the best micro F1."""
        f1 = self.precisions * self.recalls / np.maximum(self.precisions + self.recalls, 1e-9)
        return float(self.thresholds[f1.argmax()])

    def threshold_for(self, precision: float) -> float:
        """The lowest whose lower bound reaches it."""
        if not len(reached := np.flatnonzero(self.lower_bounds >= np.float32(precision))):
            raise ConfigError(
                f"a precision of {precision} cannot be reached: the best that held-out rows vouch for is "
                f"{np.floor(self.lower_bounds.max() * 1000) / 1000:.3f}. Ask for that or less."
            )
        return float(self.thresholds[reached[-1]])


def sigmoid(log_odds: Array) -> Array:
    """`scipy.special` takes longer to import than this is worth."""
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-log_odds))


def _effective_sizes(precisions: Array, chosen: Array, right: Array, groups: Array, ends: Array) -> Array:
    """How many independent pairs would vary as much. A group's pairs tend to be right or wrong together."""
    order = (groups.astype(np.int64) << 32) + np.arange(len(groups))
    order = np.sort(order) & 0xFFFFFFFF
    firsts = np.maximum.accumulate(np.arange(len(order)) * (np.diff(groups[order], prepend=-1) != 0))

    def before(values: Array) -> Array:
        """The sum of the earlier pairs of each one's group."""
        sums, result = values[order].cumsum() - values[order], np.empty(len(order))
        result[order] = sums - sums[firsts]
        return result

    c, r = before(chosen), before(right)
    steps = chosen * (2 * c + chosen), right * (2 * r + right), right * c + chosen * (r + right)
    # Summed over the groups.
    chosen_squares, right_squares, products = (each.cumsum()[ends] for each in steps)
    totals = chosen.cumsum()[ends]
    errors = right_squares - 2 * precisions * products + precisions**2 * chosen_squares
    most = totals**2 / np.square(chosen).cumsum()[ends]
    # With no wrong pair there is no variance to measure, so each group counts once.
    sizes = totals**2 * np.where(
        errors > 1e-6, precisions * (1 - precisions) / np.maximum(errors, 1e-6), 1 / chosen_squares
    )
    return np.minimum(sizes, most)


def _lower_bounds(shares: Array, sizes: Array) -> Array:
    """Wilson's."""
    z2 = _DEVIATIONS**2 / sizes
    return (shares + z2 / 2 - np.sqrt(z2 * (shares * (1 - shares)).clip(0) + z2**2 / 4)) / (1 + z2)
