"""Which rows are held out to fit the ranker on. Each fold takes a pass of training without its rows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from jslide.config import Config
from jslide.io.matrices import column_counts
from jslide.training.defaults import REFIT_SHARE, resolve
from jslide.training.retraining import TrainingSet
from jslide.training.validation import hold_out

LEAST_ROWS = 500  # that have labels. With fewer, a ranker would learn mostly noise
_MOST_FOLDS = 5
_RUN_ROWS, _LEAST_RUNS, _MORE_UNSEEN = 80, 50, 0.05
_HIDDEN_SHARE = 0.02  # of the rows, which leave a pass with the labels that it is not to see


class Fold(NamedTuple):
    rows: np.ndarray  # to train on
    held: np.ndarray  # in a random order


def folds_of(rows: TrainingSet, is_retraining: bool) -> tuple[list[Fold], bool]:
    """Rows that an earlier model has seen cannot be held out, and a few new ones are no sample of all."""
    labels, fresh = rows.data.labels, rows.fresh_rows
    if not (rows.config.ranker and rows.rows) or (
        is_retraining and (fresh is None or 2 * len(fresh) < labels.shape[0])
    ):
        return [], False
    among = np.arange(labels.shape[0]) if fresh is None else fresh
    hides_labels = rows.data.label_features is not None and not is_retraining
    return plan_folds(labels, resolve(rows.config, rows.data), among, hides_labels)


def plan_folds(
    labels: csr_matrix, config: Config, among: np.ndarray, hides_labels: bool
) -> tuple[list[Fold], bool]:
    """Folds of the rows `among`, and whether a last pass must train on all rows.

    Small data is cross-fitted, unless there is a pretrained encoder, which is trained only once.
    Held rows are a random sample, and so have labels that their pass never saw as often as new rows will.
    With `hides_labels`, some more labels lose all their rows, like those known only by their text.
    """
    assert config.ranker_rows
    rng, every = np.random.default_rng([config.seed, 1]), np.arange(labels.shape[0], dtype=np.int32)
    among = among[np.diff(labels.indptr)[among] > 0]
    if len(among) < LEAST_ROWS:
        return [], False
    size = min(
        max(min(len(among) // _MOST_FOLDS, config.ranker_rows), config.valid_rows or 0), len(among) // 2
    )
    can_spare = size <= REFIT_SHARE * len(every) and not hides_labels  # if no label loses its last row
    if can_spare and len(held := hold_out(labels, size, config.seed, among)) == size:
        return [Fold(np.delete(every, held), rng.permutation(held))], False
    count = 1 if config.encoder else min(-(-config.ranker_rows // size), len(among) // size)
    order = _shuffled_in_runs(among, labels, size, rng)[: count * size]
    folds = [Fold(np.delete(every, held), rng.permutation(held)) for held in order.reshape(count, size)]
    return [_hiding(fold, labels, rng) for fold in folds] if hides_labels else folds, True


def _shuffled_in_runs(
    among: np.ndarray, labels: csr_matrix, size: int, rng: np.random.Generator
) -> np.ndarray:
    """Adjacent rows often share a source, which new rows will not, so they stay together.

    In a file that is sorted by label, that would take all the rows of many labels, so there they are parted.
    """

    def unseen_share(order: np.ndarray) -> float:
        held = labels[order[:size]].indices
        return float((np.bincount(held)[held] == np.bincount(labels.indices)[held]).mean())

    runs = np.arange(len(among)) // max(1, min(_RUN_ROWS, size // _LEAST_RUNS))
    together, apart = (
        among[np.argsort(rng.permutation(runs[-1] + 1)[runs], kind="stable")],
        rng.permutation(among),
    )
    return together if unseen_share(together) < unseen_share(apart) + _MORE_UNSEEN else apart


def _hiding(fold: Fold, labels: csr_matrix, rng: np.random.Generator) -> Fold:
    own, budget = labels[fold.rows], _HIDDEN_SHARE * len(fold.rows)
    counts = column_counts(own)
    order = rng.permutation(np.flatnonzero(counts <= budget / 4))
    is_hidden = np.zeros(labels.shape[1], np.float32)
    is_hidden[order[np.cumsum(counts[order]) <= budget]] = 1
    return fold._replace(rows=fold.rows[own @ is_hidden == 0])
