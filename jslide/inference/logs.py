"""Sums and odds in log space. `scipy.special` takes longer to import, and to call, than they are worth."""

from __future__ import annotations

import numpy as np


def logsumexp(values: np.ndarray) -> np.ndarray:
    """[rows, 1], of [rows, n]. Each row must have a finite value."""
    top = values.max(axis=1, keepdims=True)
    return top + np.log(np.exp(values - top).sum(axis=1, keepdims=True))


def sigmoid(log_odds: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-log_odds))
