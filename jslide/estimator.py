"""The scikit-learn front: matrices and labels in memory, in the forms that the caller has them."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix, issparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from jslide.config.keys import FILE_KEYS, Config
from jslide.data.dataset import Dataset
from jslide.data.label_forms import LabelForm, read_labels
from jslide.data.schema import Schema
from jslide.errors import ConfigError, DataError
from jslide.io.arrays import as_features
from jslide.io.matrices import make_csr, offsets_of

_SHARED_KEYS = ("hidden", "epochs", "batch_size", "learning_rate", "dropout", "active_labels")
_FIRST_FETCH = 8  # labels a row. Rows that have more above the threshold are asked again
_BLOCK_ROWS = 16_384


class SlideClassifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier for very many labels, with one or several a row.

    scikit-learn cannot stratify lists of labels, so with those give its searches a splitter, such as
    `cv=KFold(3, shuffle=True)`. Where the first six arguments are None, they are derived from the data.

    Args:
        hidden: The widths of the hidden layers.
        epochs: Passes over the rows.
        batch_size: Rows a step.
        learning_rate: Adam's, at the start.
        dropout: The share of the last hidden layer's units that training drops.
        active_labels: How many a step scores.
        threshold: The probability from which `predict` gives a label, where rows have several. None gives
            each row its best label, and any others from 0.5.
        random_state: The seed.
        settings: Any other config keys of training, as in `{"head": "dot"}`.

    Attributes:
        classes_: The labels.
        model_: The `jslide.Model`, whose label ids are places in `classes_`.
        history_: Each epoch's loss and precision.

    Example:
        >>> classifier = jslide.SlideClassifier().fit(X, [["tea"], ["pot", "tea"], ["cup"]])
        >>> labels, chances = classifier.predict_top_k(X, k=2, probabilities=True)
    """

    def __init__(
        self,
        *,
        hidden: int | Sequence[int] | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        dropout: float | None = None,
        active_labels: int | None = None,
        threshold: float | None = None,
        random_state: int | np.random.RandomState | None = 0,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.hidden = hidden
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.dropout = dropout
        self.active_labels = active_labels
        self.threshold = threshold
        self.random_state = random_state
        self.settings = settings

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> SlideClassifier:
        """Trains a new model.

        Args:
            X: A sparse or dense matrix.
            y: A 0/1 matrix, a list of ids or names for each row, or one label a row.
            sample_weight: Multiplies each row's loss.
        """
        config, features = self._config(), as_features(X)
        if 0 in features.shape:
            noun = "feature" if features.shape[0] else "sample"
            raise DataError(f"X has 0 {noun}(s) (shape={features.shape}) while a minimum of 1 is required.")
        labels, form = read_labels(y)
        _check_rows(features, labels)
        self._check_threshold(form)
        weights = _row_weights(sample_weight, features.shape[0])
        if weights is not None and not weights.all():
            features, labels, weights = (part[weights > 0] for part in (features, labels, weights))
        if not labels.nnz:
            raise DataError("no row of y has a label, so there is nothing to learn.")
        schema = Schema(features.shape[1], labels.shape[1], _names(form.classes))

        from jslide.training.job import Job, train

        model, progress = train(Job(config, Dataset(features, labels), schema, row_weights=weights))
        validate_data(self, X if hasattr(X, "columns") else features, skip_check_array=True)
        self.model_, self.classes_, self.history_, self._form = model, form.classes, progress.history, form
        self._had_blank_rows = bool(_is_blank(features).any())
        return self

    def predict(self, X: Any) -> Any:
        """Each row's labels, in the form that `y` had in `fit`. Lists have the best label first.

        Where rows have several labels, an all-zero row of a sparse `X` gets none, unless `fit` had such rows.
        Otherwise a row with no features gets what the model favours by itself, usually the commonest labels.
        """
        features = self._features(X)
        self._check_threshold(self._form)
        if self._form.kind == "single":
            return self.classes_[self.model_.predict(features, 1)[0][:, 0]]
        starts = range(0, features.shape[0], _BLOCK_ROWS)
        rows = [ids for start in starts for ids in self._likely(features[start : start + _BLOCK_ROWS])]
        if issparse(X) and not self._had_blank_rows:
            rows = [ids[:0] if blank else ids for ids, blank in zip(rows, _is_blank(features), strict=True)]
        offsets = offsets_of(np.array([len(ids) for ids in rows], np.int64))
        ids = np.concatenate([np.empty(0, np.int32), *rows])
        return self._form.write(make_csr(None, ids, offsets, len(self.classes_)))

    def predict_top_k(
        self, X: Any, k: int = 5, *, probabilities: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's best labels, best first, and their scores: both [rows, min(k, labels)].

        Args:
            X: As for `fit`.
            k: Labels a row.
            probabilities: Give those in place of the scores.
        """
        features = self._features(X)
        ids, scores = self.model_.predict(features, k)
        return self.classes_[ids], self.model_.probabilities(features, ids) if probabilities else scores

    def predict_proba(self, X: Any) -> np.ndarray:
        """Dense [rows, labels], as in `Model.probabilities`. For many labels use `predict_top_k`."""
        features = self._features(X)
        return self.model_.probabilities(features)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """P@1, from 0 to 1: the share of rows whose best label is true. For one label a row, accuracy.

        Args:
            X: As for `fit`.
            y: Likewise. Labels that `fit` never saw are misses.
            sample_weight: Of each row in the mean.
        """
        features = self._features(X)
        labels, form = read_labels(y, lists_may_be_matrix=self._form.kind != "lists")
        _check_rows(features, labels)
        weights = _row_weights(sample_weight, features.shape[0])
        if not features.shape[0]:
            raise DataError("there are no rows to score.")
        best = self._columns_in(form)[self.model_.predict(features, 1)[0][:, 0]]
        rows = np.repeat(np.arange(len(best)), np.diff(labels.indptr))
        hits = np.bincount(rows[labels.indices == best[rows]], minlength=len(best))
        return float(np.average(hits, weights=weights))

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Writes the model and its label names, without pickle, for `jslide.load` and the commands.

        Args:
            folder: It is made if need be.
            overwrite: Replace a model that is there.
        """
        check_is_fitted(self)
        self.model_.save(folder, overwrite)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.classifier_tags.multi_label = True
        return tags

    def _config(self) -> Config:
        if not isinstance(self.settings, Mapping | None):
            raise ConfigError(f'settings must be a dict, as in {{"head": "dot"}}; got {self.settings!r}.')
        settings = dict(self.settings or {})
        for key in settings:
            if key in FILE_KEYS:
                raise ConfigError(
                    f"{key} is for the train command, which has files. Take it out of settings."
                )
            if key == "seed" or (key in _SHARED_KEYS and getattr(self, key) is not None):
                argument = "random_state" if key == "seed" else key
                raise ConfigError(f"the argument {argument} sets {key}. Take it out of settings.")
        seed = self.random_state
        if seed is None or isinstance(seed, np.random.RandomState):
            seed = check_random_state(seed).randint(1 << 30)
        elif isinstance(seed, numbers.Integral) and seed >= 0:
            seed = int(seed) % (2**31 - 1)  # scikit-learn's seeds go up to 2 ** 32
        else:
            raise ConfigError(
                f"random_state must be a whole number from 0, a RandomState or None; got {seed!r}."
            )
        return Config.from_settings(
            {key: getattr(self, key) for key in _SHARED_KEYS} | settings | {"seed": seed}
        )

    def _check_threshold(self, form: LabelForm) -> None:
        threshold = self.threshold
        if threshold is None:
            return
        if (
            isinstance(threshold, bool)
            or not isinstance(threshold, numbers.Real)
            or not 0 < float(threshold) <= 1
        ):
            raise ConfigError(f"threshold must be above 0 and at most 1, or None; got {threshold!r}.")
        if form.kind == "single":
            raise ConfigError(
                "with one label a row, predict always gives one, so threshold has no use. To get none for "
                "unsure rows, give y as lists: [[label] for label in y]."
            )

    def _features(self, X: Any) -> csr_matrix:
        check_is_fitted(self)
        # A data frame is checked as it is, for the names of its columns.
        X = X if hasattr(X, "columns") else as_features(X)
        return as_features(validate_data(self, X, reset=False, skip_check_array=True))

    def _likely(self, features: csr_matrix, k: int = _FIRST_FETCH) -> list[np.ndarray]:
        ids, _ = self.model_.predict(features, k)
        counts = (self.model_.probabilities(features, ids) >= (self.threshold or 0.5)).sum(axis=1)
        rows = [
            row[:count] for row, count in zip(ids, np.maximum(counts, self.threshold is None), strict=True)
        ]
        if k < len(self.classes_) and len(full := np.flatnonzero(counts == k)):
            for row, more in zip(full, self._likely(features[full], 8 * k), strict=True):
                rows[row] = more
        return rows

    def _columns_in(self, form: LabelForm) -> np.ndarray:
        """For each of `classes_`, its column in labels of `form`, or -1."""
        own, theirs = self.classes_.tolist(), form.classes.tolist()
        are_comparable = not theirs or isinstance(own[0], str) == isinstance(theirs[0], str)
        if form.kind == "matrix" and (self._form.kind == "matrix" or not are_comparable):
            if len(theirs) != len(own):
                raise DataError(f"y has {len(theirs):,} columns, but the model has {len(own):,} labels.")
            if not are_comparable:
                return np.arange(len(own))
        if not are_comparable:
            raise DataError(f"y has labels such as {theirs[0]!r}, but those of fit were such as {own[0]!r}.")
        columns = {label: column for column, label in enumerate(theirs)}
        return np.array([columns.get(label, -1) for label in own])


def _is_blank(features: csr_matrix) -> np.ndarray:
    return np.diff((features != 0).indptr) == 0


def _check_rows(features: csr_matrix, labels: csr_matrix) -> None:
    if features.shape[0] != labels.shape[0]:
        raise DataError(
            f"X has {features.shape[0]:,} rows, but y has {labels.shape[0]:,}. Give y one for each."
        )


def _row_weights(given: Any, rows: int) -> np.ndarray | None:
    if given is None:
        return None
    weights = np.full(rows, given, np.float64) if np.isscalar(given) else np.array(given, np.float64)
    if weights.shape != (rows,):
        raise DataError(
            f"sample_weight has the shape {weights.shape}, but needs one number for each of {rows} rows."
        )
    if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
        raise DataError("sample_weight must be finite, not negative, and not all zero.")
    return weights / weights.max()


def _names(classes: np.ndarray) -> list[str] | None:
    """None where each label is its own id."""
    if classes.dtype.kind in "iuf":
        ids = [int(label) for label in classes.tolist()]
        return None if ids == list(range(len(ids))) else list(map(str, ids))
    return classes.astype(str).tolist() if classes.dtype.kind == "S" else list(map(str, classes.tolist()))
