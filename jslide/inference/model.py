"""A trained network, and what it predicts."""

from __future__ import annotations

import contextlib
import logging
import numbers
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from jslide.config.keys import check_value
from jslide.data.schema import Schema
from jslide.errors import ConfigError, DataError, ModelError
from jslide.inference import placement, programs
from jslide.inference.batching import Batch, bucket
from jslide.inference.neighbours import Voters, with_neighbours
from jslide.inference.pipeline import Then, run_batches
from jslide.inference.requests import as_exclusions, as_label_ids, check_k, check_search
from jslide.inference.shortlists import Shortlister, choose_shortlister
from jslide.io.arrays import as_features
from jslide.io.matrices import with_width
from jslide.nn.architecture import ROW_WEIGHTS, Architecture
from jslide.ops.backend import uses_kernels
from jslide.ops.gather import TINY_SQUARE
from jslide.ops.label_vectors import LabelVectors
from jslide.ops.shards import make_mesh
from jslide.ops.sparse import PAD
from jslide.saved import folder as storage

logger = logging.getLogger("jslide")

_HOST_CHUNK = 1 << 20
# Programs with collectives deadlock if two threads start them in different orders on different devices.
_mesh_lock = threading.RLock()


class _Network(NamedTuple):
    encoder: dict[str, jax.Array]
    vectors: LabelVectors


class Model:
    """A trained network. Threads may share one.

    `weights` are named as in `Architecture.shapes`. They are not copied, so they must not be changed or
    donated while the model is in use. Row weights may end in padding, and may be sharded over `make_mesh`. If
    that spans processes, each must make the same calls. `extras` are further arrays to save with the model,
    such as the training rows whose vote is part of the score.
    """

    def __init__(
        self,
        architecture: Architecture,
        weights: Mapping[str, np.ndarray | jax.Array],
        schema: Schema,
        label_counts: np.ndarray,
        training_rows: int,
        settings: Mapping[str, Any],
        extras: Mapping[str, np.ndarray | jax.Array] | None = None,
        *,
        _voters: Voters | None = None,  # those of `extras`, if training has made them ready
    ) -> None:
        self.architecture, self.weights, self.schema = architecture, dict(weights), schema
        self.label_counts, self.training_rows = np.asarray(label_counts), int(training_rows)
        self.settings, self.extras = dict(settings), dict(extras or {})
        self._check_shapes()
        self._voters = _voters or Voters.from_extras(self.extras, schema)
        self._mesh = placement.mesh_of(self.weights)
        self._lock = threading.RLock()
        self._network: _Network | None = None
        self._tables: tuple[Shortlister, Any] | None = None
        self._warned_of_width = False

    def __repr__(self) -> str:
        return f"Model({self.architecture})"

    def __reduce__(self) -> tuple[type[Model], tuple[Any, ...]]:
        """For `pickle` and `copy`, as scikit-learn's tools use them. The copy is on the host."""
        weights = {
            n: placement.to_host(self.weights[n])[: s[0]] for n, s in self.architecture.shapes().items()
        }
        extras = {name: placement.to_host(array) for name, array in self.extras.items()}
        return type(self), tuple(self._saved()._replace(weights=weights, extras=extras))

    @property
    def label_names(self) -> Sequence[str] | None:
        """The name of each label id, or None if the labels were numbers."""
        return self.schema.label_names

    def predict(
        self, X: Any, k: int = 5, *, exclude: Any = None, search: str = "exact"
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's best labels, best first: int32 ids and float32 scores, both [rows, min(k, labels)].

        `X` is a sparse or dense matrix, or a list of strings for a model trained on text. Columns that the
        model lacks are ignored, and missing ones are zero.

        A score is the label's logit: `scale` times the cosine of the row's hidden vector and the label's
        (their dot product, for a dot head), plus any bias. To that is added a bonus if the row's nearest
        training rows have the label. It is no probability: see `probabilities`.

        `exclude` names labels that a row must not get: a sparse [rows, labels] matrix, or a list of ids or
        names for each row. `search` is "exact", which scores every label, or "tables", which scores those
        that have a bonus or that hash tables find; the tables are built at first use. Where exclusions
        or tables leave too few labels, a row ends in ids of -1, with scores of -inf. A string with no
        known word gets no labels, so it has only those.
        """
        k = min(check_k(k), self.architecture.labels)
        check_search(search)
        features, blank = self._rows(X)
        ids, scores = self._rank(features, k, as_exclusions(exclude, features.shape[0], self.schema), search)
        ids[blank], scores[blank] = -1, -np.inf
        return ids, scores

    def probabilities(self, X: Any, ids: Any = None) -> np.ndarray:
        """For `ids` [rows, n] as `predict` gives them, or for all labels: from 0 to 1, and 0 at -1.

        It is 1 - (1 - p) ** m, where p is the softmax of the scores of all labels and m is the mean number of
        labels in a training row: the chance that m draws include the label. With one label a row it is p,
        and sums to 1. It keeps the order of the scores, and is not calibrated. For a string with no known
        word, all are 0.
        """
        (features, blank), labels = self._rows(X), self.architecture.labels
        ids = None if ids is None else as_label_ids(ids, features.shape[0], labels)
        columns = labels if ids is None else ids.shape[1]
        draws = max(float(self.label_counts.sum()) / max(self.training_rows, 1), 1.0)
        vectors, padded_columns = self._prepared().vectors, columns if ids is None else _columns(columns)

        def score(hidden: jax.Array, batch: Batch, votes: programs.Votes | None) -> jax.Array:
            wanted = None
            if ids is not None:
                wanted, own = (
                    np.full((len(hidden), padded_columns), PAD, np.int32),
                    ids[batch.start : batch.stop],
                )
                wanted[: len(own), :columns] = np.where(own < 0, PAD, own)
            return programs.log_softmax(self._mesh, labels, vectors, hidden, wanted, votes)

        result = np.empty((features.shape[0], columns), np.float32)
        with self._turn():
            for rows, logs in self._run(features, score, padded_columns, self._voters):
                _check_finite(~np.isnan(logs).any(axis=1), range(rows.start, rows.stop))
                with np.errstate(divide="ignore"):
                    result[rows] = 0 - np.expm1(draws * np.log1p(-np.exp(logs[:, :columns])))
        result[blank] = 0
        return result

    def encode(self, X: Any) -> np.ndarray:
        """[rows, width] float32, whose products with `label_vectors` are the logits, with no bonus."""
        features, architecture = self._features(X), self.architecture
        width = architecture.hidden[-1]
        result = np.ones((features.shape[0], width + architecture.output_bias), np.float32)
        with self._turn():
            for rows, hidden in self._run(features, lambda hidden, *_: hidden, width, None):
                result[rows, :width] = (
                    hidden if architecture.scale is None else architecture.scale * _unit(hidden)
                )
        return result

    def label_vectors(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """[labels, width] float32, or a slice of its rows, for an index that searches by inner product.

        They have length 1 for a cosine head. An output bias is one more column, in which `encode` has 1.
        """
        architecture = self.architecture
        wanted, width = slice(*slice(start, stop).indices(architecture.labels)), architecture.hidden[-1]
        table = placement.to_host(self.weights["label_table"])[wanted]
        result = np.empty((len(table), width + architecture.output_bias), np.float32)
        step = max(_HOST_CHUNK // width, 1)
        for first in range(0, len(table), step):
            part = table[first : first + step].astype(np.float32)
            result[first : first + step, :width] = part if architecture.scale is None else _unit(part)
        if architecture.output_bias:
            result[:, width] = placement.to_host(self.weights["label_bias"])[wanted]
        return result

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Other files in `folder` stay, and so does its old model if the save fails."""
        storage.write_model(folder, self._saved(), overwrite)

    def _saved(self) -> storage.Saved:
        counts = self.label_counts.astype(np.int64, copy=False)
        return storage.Saved(
            self.architecture,
            self.weights,
            self.schema,
            counts,
            self.training_rows,
            self.settings,
            self.extras,
        )

    def _check_shapes(self) -> None:
        shapes = self.architecture.shapes()
        if self.weights.keys() != shapes.keys():
            raise ValueError(f"the weights are {sorted(self.weights)}, but must be {sorted(shapes)}")
        for name, shape in shapes.items():
            given = self.weights[name].shape
            if given != shape and not (name in ROW_WEIGHTS and given[1:] == shape[1:] and given > shape):
                raise ValueError(f"{name} has the shape {given}, but must have {shape}")
        sizes = self.architecture.features, self.architecture.labels
        if (self.schema.features, self.schema.labels) != sizes or self.label_counts.shape != sizes[1:]:
            raise ValueError(
                f"{self.schema} and {self.label_counts.shape} counts do not fit {self.architecture}"
            )

    def _rows(self, X: Any) -> tuple[sparse.csr_matrix, np.ndarray]:
        """The features, and the rows that are text with no known word, be it given as strings or counts."""
        features = self._features(X)
        is_blank = (np.diff(features.indptr) == 0) & (self.schema.featurizer is not None)
        return features, np.flatnonzero(is_blank)

    def _features(self, X: Any) -> sparse.csr_matrix:
        width, featurizer = self.architecture.features, self.schema.featurizer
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

    def _rank(
        self, features: sparse.csr_matrix, k: int, exclude: sparse.csr_matrix | None, search: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """A row fetches enough labels to have k left after its exclusions."""
        count, labels = features.shape[0], self.architecture.labels
        ids, scores = np.full((count, k), -1, np.int32), np.full((count, k), -np.inf, np.float32)
        extra = np.zeros(count, np.int64) if exclude is None else np.diff(exclude.indptr).astype(np.int64)
        distinct, kinds = np.unique(extra, return_inverse=True)
        fetches = np.array([min(_columns(k + n), labels) for n in distinct.tolist()], np.int64)[kinds]
        with self._turn():
            vectors = self._prepared().vectors
            shortlister, tables = self._hash_tables() if search == "tables" else (None, None)
            for fetch in np.unique(fetches).tolist():
                chosen = np.flatnonzero(fetches == fetch)

                def best(
                    hidden: jax.Array, _: Batch, votes: programs.Votes | None, fetch: int = fetch
                ) -> Any:
                    return programs.search(
                        self._mesh, labels, fetch, shortlister, vectors, tables, hidden, votes
                    )

                part = features if len(chosen) == count else features[chosen]
                for places, (found, logits, finite) in self._run(part, best, fetch, self._voters):
                    rows = chosen[places]
                    _check_finite(finite, rows)
                    if exclude is not None:
                        found, logits = _without(found, logits, exclude[rows])
                    found, logits = found[:, :k], logits[:, :k]
                    ids[rows, : found.shape[1]] = np.where(found == PAD, -1, found)
                    scores[rows, : found.shape[1]] = logits
        return ids, scores

    def _run(
        self, features: sparse.csr_matrix, then: Then, columns: int, voters: Voters | None
    ) -> Iterator[tuple[slice, Any]]:
        encoder = self._prepared().encoder
        return run_batches(self._mesh, self.architecture, encoder, features, then, columns, voters)

    def _turn(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._mesh is None else _mesh_lock

    def _prepared(self) -> _Network:
        with self._lock:
            if self._network is None:
                weights, scale = placement.place(self.weights, self._mesh), self.architecture.scale
                table, bias = weights.pop("label_table"), weights.pop("label_bias", None)
                factors = None if scale is None else programs.factors(self._mesh, scale, table)
                rounded = placement.rounded_copy(table, self._mesh) if uses_kernels() else None
                self._network = _Network(weights, LabelVectors(table, factors, bias, rounded))
            return self._network

    def _hash_tables(self) -> tuple[Shortlister, Any]:
        with self._lock:
            if self._tables is None:
                labels, vectors = self.architecture.labels, self._prepared().vectors
                shortlister = choose_shortlister(self.settings, labels)
                self._tables = shortlister, programs.build_tables(self._mesh, labels, shortlister, vectors)
            return self._tables


def load(folder: str | os.PathLike[str], devices: int = 1, neighbours: int | None = None) -> Model:
    """The model that training saved in `folder`, with its rows spread over `devices` devices.

    The files are checked and then mapped into memory, so on a CPU processes share one copy of the weights.
    `neighbours` replaces the number of training rows that vote on a row's labels; 0 leaves the network alone.
    """
    return from_saved(storage.read_model(folder), devices, neighbours)


def from_saved(saved: storage.Saved, devices: int = 1, neighbours: int | None = None) -> Model:
    if isinstance(devices, bool) or not isinstance(devices, numbers.Integral) or devices < 1:
        raise ConfigError(f"devices must be a whole number of at least 1; got {devices!r}.")
    if devices > 1:
        saved = saved._replace(weights=placement.place(saved.weights, make_mesh(devices)))
    if (neighbours := check_value("neighbours", neighbours)) is not None:
        settings = {**saved.settings, "neighbours": neighbours}
        saved = saved._replace(settings=settings, extras=with_neighbours(saved.extras, neighbours))
    try:
        return Model(*saved)
    except (ValueError, LookupError, TypeError) as error:
        raise ModelError(f"the saved model is damaged ({error}). Train it anew.") from None


def _columns(wanted: int) -> int:
    return 8 if wanted <= 8 else bucket(wanted, 16)


def _is_text(X: Any) -> bool:
    if isinstance(X, str):
        return True
    if not (isinstance(X, list | tuple) or (getattr(X, "ndim", None) == 1 and not sparse.issparse(X))):
        return False
    return any(isinstance(item, str) for item in X)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.square(vectors).sum(axis=1, keepdims=True) + TINY_SQUARE)


def _check_finite(finite: np.ndarray, rows: Sequence[int] | np.ndarray) -> None:
    if not finite.all():
        raise DataError(
            f"the scores of row {rows[int(finite.argmin())]} (from 0) are not finite. Scale its values down; "
            "or, if training diverged, lower learning_rate."
        )


def _without(
    ids: np.ndarray, scores: np.ndarray, exclude: sparse.csr_matrix
) -> tuple[np.ndarray, np.ndarray]:
    """Closes the gaps that excluded labels leave."""
    rows = np.arange(len(ids)) << 32
    gone = np.isin(rows[:, None] + ids, np.repeat(rows, np.diff(exclude.indptr)) + exclude.indices)
    order = np.argsort(gone, axis=1, kind="stable")
    ids, scores = np.where(gone, PAD, ids), np.where(gone, -np.inf, scores)
    return np.take_along_axis(ids, order, axis=1), np.take_along_axis(scores, order, axis=1)
