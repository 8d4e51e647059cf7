"""A trained model, and what it predicts."""

from __future__ import annotations

import dataclasses
import logging
import numbers
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from jslide.config.keys import check_value
from jslide.data.batches import network_inputs
from jslide.data.schema import Schema
from jslide.errors import ConfigError, DataError, ModelError
from jslide.inference import ranking
from jslide.inference.neighbours import Voters, with_neighbours
from jslide.inference.requests import as_exclusions, as_label_ids, check_k, check_search
from jslide.io.arrays import as_features
from jslide.io.matrices import rows_between, with_width
from jslide.saved import folder as model_folder
from jslide.saved import format_1
from jslide.saved.parts import Saved

logger = logging.getLogger("jslide")

_BLOCK_ROWS, _BLOCK_VALUES = 16_384, 1 << 22  # the rows, and the results, that are worked on at once


class Model:
    """A trained model, from `jslide.load` or `SlideClassifier.model_`. Threads may share one.

    The constructor takes one as release 0.1 laid it out, which is how that release's pickles open. Weights
    are not copied, so they must not be changed or donated while the model is in use. If they span processes,
    each process must make the same calls, in the same order.

    Attributes:
        schema: What its feature and label ids mean.
        settings: The config of the run that trained it.
        label_counts: How many of the training rows had each label.
        training_rows: Their number.

    Example:
        >>> model = jslide.load("runs/shop")
        >>> ids, scores = model.predict(["a cup of clay"], k=2)
        >>> [model.label_names[i] for i in ids[0]]
    """

    def __init__(
        self,
        architecture: format_1.Architecture,
        weights: Mapping[str, Any],
        schema: Schema,
        label_counts: np.ndarray,
        training_rows: int,
        settings: Mapping[str, Any],
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        parts = format_1.to_parts(architecture, weights, label_counts, training_rows, extras or {})
        self.__setstate__(Saved(parts, schema, dict(settings)))

    def __setstate__(self, saved: Saved) -> None:
        self._saved, self.schema, self.settings = saved, saved.schema, saved.settings
        self.label_counts, self.training_rows = saved.label_counts, saved.training_rows
        self._head, self._voters = saved.needed("head"), Voters.of(saved)
        sizes = saved.parts[0].config["features"], self._head.config["labels"]
        if (self.schema.features, self.schema.labels) != sizes or self.label_counts.shape != sizes[1:]:
            raise ValueError(f"{self.schema} and {self.label_counts.shape} counts do not fit the weights")
        self._lock, self._devices, self._warned_of_width = threading.RLock(), 1, False
        self._started: Any = None

    def __getstate__(self) -> Saved:
        """For `pickle` and `copy`, as scikit-learn's tools use them. The copy is on the host."""
        parts = [
            dataclasses.replace(
                part, arrays={n: self._to_host(a)[: part.rows.get(n)] for n, a in part.arrays.items()}
            )
            for part in self._saved.parts
        ]
        return self._saved._replace(parts=parts)

    def __repr__(self) -> str:
        return f"Model({self.architecture})"

    @property
    def label_names(self) -> Sequence[str] | None:
        """The name of each label id, or None if the labels were numbers."""
        return self.schema.label_names

    @property
    def architecture(self) -> format_1.Architecture:
        """The network's sizes and settings."""
        return format_1.architecture_of(self._saved)

    @property
    def weights(self) -> dict[str, Any]:
        """The network's arrays by name. Tables that are split over devices end in padding."""
        return self._saved.parts[0].arrays | self._head.arrays

    @property
    def extras(self) -> dict[str, Any]:
        """The other arrays, such as the training rows that vote."""
        return part.arrays if (part := self._saved.part("vote") or self._saved.part("extras")) else {}

    def predict(
        self, X: Any, k: int = 5, *, exclude: Any = None, search: str = "exact"
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's best labels, best first.

        A score is the label's logit: `scale` times the cosine of the row's hidden vector and the label's
        (their dot product, for a dot head), plus any bias. To that is added a bonus if the row's nearest
        training rows have the label. It is no probability: see `probabilities`.

        Args:
            X: A sparse or dense matrix, or a list of strings for a model trained on text. Columns that the
                model lacks are ignored, and missing ones are zero.
            k: Labels a row.
            exclude: Labels that a row must not get: a sparse [rows, labels] matrix, or a list of ids or
                names for each row.
            search: "exact" scores every label. "tables" scores those that have a bonus or that hash tables
                find; the tables are built at first use.

        Returns:
            int32 ids and float32 scores, both [rows, min(k, labels)]. Where too few labels are left, a row
            ends in ids of -1, with scores of -inf. A string with no known word has only those.
        """
        k, features = min(check_k(k), self.schema.labels), self._features(X)
        check_search(search)
        count, exclude = features.shape[0], as_exclusions(exclude, features.shape[0], self.schema)
        ids, scores = np.full((count, k), -1, np.int32), np.full((count, k), -np.inf, np.float32)
        # A row fetches enough labels to have k left after its exclusions.
        needed = k + (np.zeros(count, int) if exclude is None else np.diff(exclude.indptr))
        fetches = np.minimum(ranking.padded_size(needed), self.schema.labels)
        for fetch in np.unique(fetches).tolist():
            for rows, part in _blocks(features, fetch, np.flatnonzero(fetches == fetch)):
                votes, banned = self._votes(part), None if exclude is None else exclude[rows]
                found = self._backend.score(self._inputs(part), fetch, votes.ids, search=search)
                _check_finite(found.finite & (found.logits < np.inf).all(axis=1), rows)
                best = ranking.best(found, votes, banned, k)
                ids[rows, : best[0].shape[1]], scores[rows, : best[0].shape[1]] = best
        ids[blank := self._blank(features)], scores[blank] = -1, -np.inf
        return ids, scores

    def probabilities(self, X: Any, ids: Any = None) -> np.ndarray:
        """A number from 0 to 1 for each label. It keeps the order of the scores, and is not calibrated.

        It is 1 - (1 - p) ** m, where p is the softmax of the scores of all labels and m is the mean number of
        labels in a training row: the chance that m draws include the label. With one label a row it is p.

        Args:
            X: As for `predict`. A string with no known word gets only zeros.
            ids: [rows, n], as `predict` gives them; -1 gets 0. Or None for all labels.
        """
        features, labels = self._features(X), self.schema.labels
        ids = None if ids is None else as_label_ids(ids, features.shape[0], labels)
        result = np.empty((features.shape[0], labels if ids is None else ids.shape[1]), np.float32)
        draws = max(float(self.label_counts.sum()) / max(self.training_rows, 1), 1.0)
        for rows, part in _blocks(features, result.shape[1]):
            own = None if ids is None else ids[rows]
            logs = ranking.log_softmax(self._backend, self._inputs(part), self._votes(part), own)
            _check_finite(~np.isnan(logs).any(axis=1), rows)
            with np.errstate(divide="ignore"):
                result[rows] = 0 - np.expm1(draws * np.log1p(-np.exp(logs)))
        result[self._blank(features)] = 0
        return result

    def encode(self, X: Any) -> np.ndarray:
        """[rows, width] float32, whose products with `label_vectors` are the logits, with no bonus.

        Args:
            X: As for `predict`.
        """
        features, head = self._features(X), self._head.config
        result = np.ones((features.shape[0], head["width"] + head["use_bias"]), np.float32)
        for rows, part in _blocks(features, head["width"]):
            hidden = self._backend.encode(self._inputs(part))
            result[rows, : head["width"]] = hidden if head["scale"] is None else head["scale"] * _unit(hidden)
        return result

    def label_vectors(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """[labels, width] float32, for an index that searches by inner product.

        They have length 1 for a cosine head. An output bias is one more column, in which `encode` has 1.

        Args:
            start: The first label.
            stop: One past the last.
        """
        wanted, head = slice(*slice(start, stop).indices(self.schema.labels)), self._head.config
        table, width = self._to_host(self._head.arrays["label_table"])[wanted], head["width"]
        result = np.empty((len(table), width + head["use_bias"]), np.float32)
        for first in range(0, len(table), step := max(_BLOCK_VALUES // width, 1)):
            part = table[first : first + step].astype(np.float32)
            result[first : first + step, :width] = part if head["scale"] is None else _unit(part)
        if head["use_bias"]:
            result[:, width] = self._to_host(self._head.arrays["label_bias"])[wanted]
        return result

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Writes the model. Other files in the folder stay, and so does its old model if the save fails.

        Args:
            folder: It is made if need be.
            overwrite: Replace a model that is there.
        """
        is_local = getattr(self._head.arrays["label_table"], "is_fully_addressable", self._devices == 1)
        group = None if is_local else self._backend.group
        model_folder.write_model(folder, self._saved, overwrite, group)

    @property
    def _backend(self) -> Any:
        with self._lock:
            if self._started is None:
                from jslide.inference.device.backend import DeviceBackend

                self._started = DeviceBackend.from_parts(self._saved.parts[:2], self.settings, self._devices)
            return self._started

    def _to_host(self, array: Any) -> np.ndarray:
        return array if isinstance(array, np.ndarray) else self._backend.to_host(array)

    def _inputs(self, features: sparse.csr_matrix) -> sparse.csr_matrix:
        return network_inputs(features, **self._saved.needed("input_scaling").config)

    def _votes(self, features: sparse.csr_matrix) -> ranking.Votes:
        if self._voters is None:
            return ranking.Votes.none(features.shape[0])
        return ranking.Votes.of(self._voters.bonuses(features, self._backend), self._voters.rule.labels)

    def _blank(self, features: sparse.csr_matrix) -> np.ndarray:
        """Marks the rows that are text with no known word, be it given as strings or counts."""
        return (np.diff(features.indptr) == 0) & (self.schema.featurizer is not None)

    def _features(self, X: Any) -> sparse.csr_matrix:
        width, featurizer = self.schema.features, self.schema.featurizer
        if isinstance(X, Iterator):
            X = list(X)
        if _is_text(X):
            if featurizer is None:
                raise DataError(
                    "the model was trained on numbered features, so it takes a matrix and not text."
                )
            return featurizer.transform(X if isinstance(X, str) else list(X))
        given = as_features(np.zeros((0, width)) if isinstance(X, list | tuple) and not X else X)
        features = with_width(given, width)
        if features.nnz < given.nnz and not self._warned_of_width:
            self._warned_of_width = True
            logger.warning(f"Features with ids from {width} up were not in training, and are ignored.")
        return features


def load(folder: str | os.PathLike[str], devices: int = 1, neighbours: int | None = None) -> Model:
    """Opens a saved model.

    The files are checked and then mapped into memory, so on a CPU processes share one copy of the weights.

    Args:
        folder: What training or `Model.save` wrote.
        devices: How many to spread its tables over.
        neighbours: Another number of training rows to vote on a row's labels; 0 leaves the network alone.

    Raises:
        ModelError: If the folder is missing, damaged, or from a newer release.
    """
    return from_saved(model_folder.read_model(folder), devices, neighbours)


def from_saved(saved: Saved, devices: int = 1, neighbours: int | None = None) -> Model:
    if isinstance(devices, bool) or not isinstance(devices, numbers.Integral) or devices < 1:
        raise ConfigError(f"devices must be a whole number of at least 1; got {devices!r}.")
    if (neighbours := check_value("neighbours", neighbours)) is not None:
        saved = with_neighbours(saved, neighbours)
    model = Model.__new__(Model)
    try:
        model.__setstate__(saved)
    except (ValueError, LookupError, TypeError) as error:
        raise ModelError(f"the saved model is damaged ({error}). Train it anew.") from None
    if devices > 1:
        model._devices = int(devices)
        _ = model._backend  # too many devices are refused now
    return model


def _blocks(
    features: sparse.csr_matrix, columns: int, rows: np.ndarray | None = None
) -> Iterator[tuple[np.ndarray, Any]]:
    """The `rows`, or all, and their features, in blocks whose results of `columns` columns stay small."""
    rows = np.arange(features.shape[0]) if rows is None else rows
    features = features if len(rows) == features.shape[0] else features[rows]
    for start in range(0, len(rows), step := min(max(_BLOCK_VALUES // max(columns, 1), 1), _BLOCK_ROWS)):
        yield rows[start : start + step], rows_between(features, start, start + step)


def _is_text(X: Any) -> bool:
    if isinstance(X, str):
        return True
    if not (isinstance(X, list | tuple) or (getattr(X, "ndim", None) == 1 and not sparse.issparse(X))):
        return False
    return any(isinstance(item, str) for item in X)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.square(vectors).sum(axis=1, keepdims=True) + 1e-12)


def _check_finite(finite: np.ndarray, rows: np.ndarray) -> None:
    if not finite.all():
        raise DataError(
            f"the scores of row {rows[int(finite.argmin())]} (from 0) are not finite. Scale its values down; "
            "or, if training diverged, lower learning_rate."
        )
