"""A trained model, and what it predicts."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import itertools
import logging
import numbers
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from jslide.config.keys import check_value
from jslide.data.batches import network_inputs
from jslide.data.dataset import Featurized
from jslide.data.memory import holds_text, to_features
from jslide.data.schema import Schema
from jslide.errors import ConfigError, DataError, ModelError
from jslide.inference.decisions import USUAL_THRESHOLD, Curve, as_thresholds, passing
from jslide.inference.explanations import Explainer, Explanation
from jslide.inference.hardware import check_not_forked, has_accelerator
from jslide.inference.host import buckets
from jslide.inference.host.backend import HostBackend
from jslide.inference.neighbours import with_neighbours
from jslide.inference.only import Only
from jslide.inference.ranker import KINDS, Ranker
from jslide.inference.ranking import VoteRanking, padded_size
from jslide.inference.relabelling import Change, relabelled
from jslide.inference.requests import Rows, as_exclusions, as_label_ids, as_label_set, check_k, check_search
from jslide.inference.warming import sample_rows
from jslide.io.arrays import as_features
from jslide.io.matrices import keep_values, make_csr, row_sizes, rows_at, rows_between, unit, with_width
from jslide.saved import folder as model_folder
from jslide.saved import format_1
from jslide.saved.parts import Part, Saved
from jslide.saved.transformer import encoder_alone, pretrained_of, tokenizer_of

logger = logging.getLogger("jslide")

_BLOCK_ROWS, _BLOCK_VALUES = 16_384, 1 << 22  # the rows, and the results, that are worked on at once
_FIRST_FETCH = 15  # labels a row. Rows that have more above a threshold are asked again


class Model:
    """A trained model, from `jslide.load` or `SlideClassifier.model_`. Threads may share one.

    On a CPU, a sparse model predicts with NumPy alone, and a process that holds one may fork. With a
    pretrained encoder, an accelerator or several devices, it predicts in JAX.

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
        self._head, self._ranking = saved.needed("head"), Ranker.of(saved) or VoteRanking(saved)
        self._tokenizer = tokenizer_of(pretrained_of(saved)) if saved.part("transformer") else None
        sizes = saved.parts[0].config.get("features", self.schema.features), self._head.config["labels"]
        if (self.schema.features, self.schema.labels) != sizes or self.label_counts.shape != sizes[1:]:
            raise ValueError(f"{self.schema} and {self.label_counts.shape} counts do not fit the weights")
        self._lock, self._devices, self._warned_of_width = threading.RLock(), 1, False
        self._needs_jax: dict[str, bool] = {}  # for each search
        self._started_host: HostBackend | None = None
        self._started_device: Any = None
        self._explainer: Explainer | None = None

    def __getstate__(self) -> Saved:
        """For `pickle` and `copy`, as scikit-learn's tools use them. The copy is on the host."""
        return self._saved._replace(parts=list(map(self._on_host, self._saved.parts)))

    def __repr__(self) -> str:
        if self._tokenizer:
            return f"Model({self.schema.labels} labels, encoder={self.settings.get('encoder')!r})"
        return f"Model({self.schema.features} features, {self.schema.labels} labels)"

    @property
    def label_names(self) -> Sequence[str] | None:
        """The name of each label id, or None if the labels were numbers."""
        return self.schema.label_names

    @property
    def is_calibrated(self) -> bool:
        """Whether it has a ranker, so that of the labels given a probability of 0.8, about 80% are right."""
        return self._ranking.curve is not None

    @property
    def precision_curve(self) -> Curve | None:
        """If it is calibrated: `thresholds`, with the `precisions` and `recalls` of each on held-out rows."""
        return self._ranking.curve

    def predict(
        self,
        X: Any,
        k: int = 5,
        *,
        exclude: Any = None,
        search: str = "exact",
        probabilities: bool = False,
        row_ids: Sequence[str] | None = None,
        only: Any = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's best labels, best first.

        A calibrated model's score is the log-odds that the label is right. Any other's is the label's logit,
        plus a bonus if the row's nearest training rows have the label.

        Args:
            X: A sparse or dense matrix; or for a model trained on text, strings or a table such as a
                DataFrame. Columns of a matrix that the model lacks are ignored, and missing ones are zero.
            k: Labels a row.
            exclude: Labels that a row must not get: a sparse [rows, labels] matrix, or a list of ids or
                names for each row.
            search: "exact" scores every label. "tables" scores those that the neighbours, the labels' text
                or hash tables find; the tables are built at first use, unless they were saved.
            probabilities: Give those in place of the scores.
            row_ids: For a model whose rows are labels too: each row's id, so that it never gets itself. By
                default they come from a table's id column.
            only: The names or ids of the labels that any row may get. Their scores stay as they are.

        Returns:
            int32 ids and float32 scores, both [rows, min(k, labels)]. Where too few labels are left, a row
            ends in ids of -1, with scores of -inf or probabilities of 0. A string with no known word has only
            those.
        """
        k, (given, own) = check_k(k), self._read(X, row_ids)
        check_search(search)
        return self._best(given, own, self._banned(exclude, own), self._only(only), k, search, probabilities)

    def select(
        self,
        X: Any,
        threshold: Any = None,
        *,
        precision: float | None = None,
        k: int | None = None,
        exclude: Any = None,
        search: str = "exact",
        row_ids: Sequence[str] | None = None,
        only: Any = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The labels whose probability reaches a threshold, best first.

        Args:
            X: As for `predict`.
            threshold: A number; or one for each label; or a mapping from some labels' names or ids, with the
                default for the others. The default is `threshold_for(precision)`.
            precision: The share of the selected labels that should be right.
            k: The most labels a row. By default, all that pass.
            exclude: As for `predict`.
            search: Likewise.
            row_ids: Likewise.
            only: Likewise.

        Returns:
            Ids and probabilities, both [rows, as many as any row has]. Rows end in ids of -1, at 0.

        Example:
            >>> ids, chances = model.select(texts, precision=0.9)
        """
        if not (threshold is None or precision is None or isinstance(threshold, Mapping)):
            raise ConfigError("give a threshold or a precision, and not both.")
        usual, most = self.threshold_for(precision), self.schema.labels if k is None else check_k(k)
        thresholds = as_thresholds(usual if threshold is None else threshold, self.schema, usual)
        given, own = self._read(X, row_ids)
        check_search(search)
        banned, rows, fetch, found = self._banned(exclude, own), np.arange(len(own)), _FIRST_FETCH, []
        limit = self._only(only)
        while len(rows):
            asked = given.take(rows), own[rows], None if banned is None else banned[rows]
            ids, chances = self._best(*asked, limit, fetch, search, probabilities=True)
            found.append((rows, *(kept := passing(ids, chances, thresholds))))
            may_have_more = (chances[:, -1] >= thresholds.min()) & ((kept[0] >= 0).sum(axis=1) < most)
            rows, fetch = rows[may_have_more & (fetch < self.schema.labels)], 8 * fetch
        width = min(max((int((part[1] >= 0).sum(axis=1).max()) for part in found), default=0), most)
        ids, chances = np.full((len(own), width), -1, np.int32), np.zeros((len(own), width), np.float32)
        for rows, some_ids, some_chances in found:
            ids[rows, : some_ids.shape[1]], chances[rows, : some_ids.shape[1]] = (
                some_ids[:, :width],
                some_chances[:, :width],
            )
        return ids, chances

    def threshold_for(self, precision: float | None = None) -> float:
        """The lowest threshold whose selected labels had this precision on held-out rows.

        Args:
            precision: From 0 to 1. With None, the threshold of the best micro F1; 0.5 if uncalibrated.

        Raises:
            ConfigError: If none had, or the model is not calibrated.
        """
        if curve := self._ranking.curve:
            return curve.balanced_threshold if precision is None else curve.threshold_for(precision)
        if precision is not None:
            raise ConfigError(
                "the model is not calibrated, so no threshold is known to give a precision. Give a "
                "threshold, or train it with a ranker, which takes 500 labelled rows."
            )
        return USUAL_THRESHOLD

    def probabilities(self, X: Any, ids: Any = None, *, row_ids: Sequence[str] | None = None) -> np.ndarray:
        """The chance that each label is right. It keeps the order of the scores.

        Unless `is_calibrated`, it is only 1 - (1 - p) ** m, where p is the softmax of the scores of all
        labels and m is the number of labels that the row is likely to have.

        Args:
            X: As for `predict`. A string with no known word gets only zeros.
            ids: [rows, n], as `predict` gives them; -1 gets 0. Or None for all labels.
            row_ids: As for `predict`.
        """
        (given, own), labels = self._read(X, row_ids), self.schema.labels
        ids = None if ids is None else as_label_ids(ids, len(own), labels)
        result = np.empty((len(own), labels if ids is None else ids.shape[1]), np.float32)
        for rows in self._blocks(given, own, None, result.shape[1]):
            wanted = None if ids is None else ids[rows.numbers]
            chances = self._ranking.probabilities(rows, self._backend, wanted)
            result[rows.numbers] = chances * (
                (np.arange(labels) if ids is None else wanted) != rows.own[:, None]
            )
        result[self._blank(given)] = 0
        return result

    def encode(self, X: Any) -> np.ndarray:
        """[rows, width] float32, whose products with `label_vectors` are the network's logits.

        Args:
            X: As for `predict`.
        """
        (given, own), head = self._read(X, None), self._head.config
        result = np.ones((len(own), head["width"] + head["use_bias"]), np.float32)
        for rows in self._blocks(given, own, None, head["width"]):
            hidden = self._backend.encode(rows.inputs)
            result[rows.numbers, : head["width"]] = (
                hidden if head["scale"] is None else head["scale"] * unit(hidden)
            )
        return result

    def label_vectors(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """[labels, width] float32, for an index that searches by inner product.

        They have length 1 for a cosine head. An output bias is one more column, in which `encode` has 1.

        Args:
            start: The first label.
            stop: One past the last.
        """
        wanted, head = slice(*slice(start, stop).indices(self.schema.labels)), self._head.config
        arrays, width = self._on_host(self._head).arrays, head["width"]
        ids = np.arange(wanted.start, wanted.stop)
        result = np.empty((len(ids), width + head["use_bias"]), np.float32)
        for first in range(0, len(ids), step := max(_BLOCK_VALUES // width, 1)):
            part = arrays["label_table"][ids[first : first + step]].astype(np.float32)
            result[first : first + step, :width] = part if head["scale"] is None else unit(part)
        if head["use_bias"]:
            result[:, width] = arrays["label_bias"][wanted]
        return result

    def explain(self, X: Any, ids: Any = None) -> list[list[Explanation]]:
        """What speaks for each of a row's labels.

        Args:
            X: As for `predict`.
            ids: [rows, n], as `predict` or `select` gives them. By default, those of `predict(X)`.

        Returns:
            For each row, a named tuple for each id that is not -1. `label` is its name. `words` maps the
            row's words that add most to the sparse network's logit to what they add. `rows` has the nearest
            training rows with the label, each with its `row` number from 0, its `cosine` and its heaviest
            `words`. `matched` has the words that the row shares with the label's text.

        Example:
            >>> model.explain(["a cup of clay"])[0][0].words
        """
        if not self._saved.part("sparse_encoder"):
            raise ConfigError(
                "only a pretrained encoder predicts here, and it has no weight for each word to explain a "
                "label by. Use a model with a ranker."
            )
        given, own = self._read(X, None)
        ids = self.predict(given)[0] if ids is None else as_label_ids(ids, len(own), self.schema.labels)
        self._explainer = self._explainer or Explainer(self._saved, self._host)
        inputs = network_inputs(given.features, **self._saved.needed("input_scaling").config)
        return self._explainer.explain(given.features, inputs, ids)

    def relabel(
        self,
        add: Mapping[str, str] | None = None,
        remove: Iterable[str | int] | None = None,
        rename: Mapping[Any, str] | None = None,
    ) -> Model:
        """A model with other labels, made without training. This one stays as it is, and ids may differ.

        Args:
            add: The text of each new label, by its name. The model must have been trained with label text.
            remove: Labels' names or ids.
            rename: A new name for each of some names or ids. Labels that end with one name are merged.

        Example:
            >>> model = model.relabel(add={"teapot": "a pot for brewing tea"}, rename={"mugs": "cups"})
        """

        def embed(texts: list[str]) -> np.ndarray:
            tokens = tokenizer_of(pretrained_of(self._saved), "label").encode(texts)[0]
            return self._device.embed(self._saved.needed("transformer"), tokens)

        given = ({} if each is None else each for each in (add, remove, rename))
        return from_saved(
            relabelled(self.__getstate__(), Change.of(self.schema, *given), embed), self._devices
        )

    def warm_up(self, rows: int = 16, k: int = 5, search: str = "exact") -> None:
        """Does now what would hold up the first calls: imports, dictionaries, an index, and any compiling.

        Call it before forking workers if the model runs on NumPy, so that they share the results. If it needs
        JAX, call it in each worker, after the fork.

        Args:
            rows: The most that a call will have. JAX compiles for each of a few sizes up to it.
            k: Likewise, the most labels a row.
            search: As for `predict`. On NumPy, "tables" builds an index that `save` then keeps.
        """
        check_search(search)
        fetches = {min(padded_size(min(2**power, check_k(k))), self.schema.labels) for power in range(32)}
        is_compiled = not isinstance(self._backend_for(search), HostBackend)
        for given in sample_rows(self.schema, check_k(rows, "rows"), is_compiled):
            for fetch, probabilities in itertools.product(fetches, (False, True)):
                self.predict(given, fetch, search=search, probabilities=probabilities)

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Writes the model. Other files in the folder stay, and so does its old model if the save fails.

        Args:
            folder: It is made if need be.
            overwrite: Replace a model that is there.
        """
        is_local = getattr(self._head.arrays["label_table"], "is_fully_addressable", self._devices == 1)
        group = None if is_local else self._device.group
        saved, index = self._saved, self._started_host and self._started_host.buckets
        if index and not saved.part(buckets.KIND):
            saved = saved._replace(parts=[*saved.parts, index.to_part()])
        model_folder.write_model(folder, saved, overwrite, group)

    @property
    def _backend(self) -> Any:
        return self._backend_for("exact")

    def _backend_for(self, search: str) -> Any:
        if search not in self._needs_jax:
            self._needs_jax[search] = needs_jax(self._saved, self._devices, search)
        return self._device if self._needs_jax[search] else self._host

    @property
    def _host(self) -> HostBackend:
        """It is made with no lock, which a fork could leave held. Two threads at worst make it twice."""
        self._started_host = self._started_host or HostBackend(self._saved, self._on_host)
        return self._started_host

    @property
    def _device(self) -> Any:
        check_not_forked()
        with self._lock:
            if self._started_device is None:
                if not importlib.util.find_spec("jax"):
                    raise ConfigError("this model, or this search, needs JAX. Install jslide in full.")
                from jslide.inference.device.backend import DeviceBackend

                self._started_device = DeviceBackend.from_parts(
                    self._saved.parts[:2], self.settings, self._devices
                )
            return self._started_device

    def _on_host(self, part: Part) -> Part:
        """Without any padding. Nothing that is on the host already is copied."""

        def fetch(name: str, array: Any) -> Any:
            if hasattr(array, "sharding"):
                array = np.asarray(array) if array.is_fully_addressable else self._device.to_host(array)
            return array[:rows] if len(array) > (rows := part.shape(name)[0]) else array

        return dataclasses.replace(part, arrays={name: fetch(name, a) for name, a in part.arrays.items()})

    def _best(
        self,
        given: Featurized,
        own: np.ndarray,
        banned: Any,
        only: Only | None,
        k: int,
        search: str,
        probabilities: bool,
    ) -> Any:
        k, nothing = min(k, self.schema.labels), 0 if probabilities else -np.inf
        ids, scores = np.full((len(own), k), -1, np.int32), np.full((len(own), k), nothing, np.float32)

        def fill(fetch: int, rows: Rows) -> None:
            asked = rows._replace(only=only), self._backend_for(search), k, fetch, search, probabilities
            best = self._ranking.best(*asked)
            ids[rows.numbers, : best[0].shape[1]], scores[rows.numbers, : best[0].shape[1]] = best

        overlaps = len(own) > _BLOCK_ROWS and hasattr(self._backend_for(search), "overlap")
        map_rows = self._device.overlap if overlaps else map
        for fetch, some in self._fetches(k, banned):
            list(map_rows(functools.partial(fill, fetch), self._blocks(given, own, banned, fetch, some)))
        if (blank := self._blank(given)).any():
            ids[blank], scores[blank] = -1, nothing
        return ids, scores

    def _fetches(self, k: int, banned: Any) -> list[tuple[int, np.ndarray | None]]:
        """How many labels to fetch, and for which rows, so that each has `k` left after its exclusions."""
        if banned is None:
            return [(min(padded_size(k), self.schema.labels), None)]
        fetches = np.minimum([padded_size(k + n) for n in row_sizes(banned).tolist()], self.schema.labels)
        return [(fetch, np.flatnonzero(fetches == fetch)) for fetch in np.unique(fetches).tolist()]

    def _blocks(
        self, given: Featurized, own: np.ndarray, banned: Any, columns: int, numbers: Any = None
    ) -> Iterator[Rows]:
        """The rows of these `numbers`, or all, in blocks whose results of `columns` columns stay small."""
        numbers = np.arange(len(own)) if numbers is None else numbers
        given = given if len(numbers) == len(own) else given.take(numbers)
        step, scaling = (
            min(max(_BLOCK_VALUES // max(columns, 1), 1), _BLOCK_ROWS),
            self._saved.part("input_scaling"),
        )
        for start in range(0, len(numbers), step):
            part, some, vectors = (
                rows_between(given.features, start, start + step),
                numbers[start : start + step],
                None,
            )
            if self._tokenizer and given.texts:
                tokens = self._tokenizer.encode(given.texts[start : start + step])[0]
                vectors = self._backend.embed(self._saved.needed("transformer"), tokens)
            inputs = network_inputs(part, **scaling.config) if scaling else vectors
            own_banned = None if banned is None else rows_at(banned, some)
            yield Rows(part, inputs, own[some], own_banned, some, vectors)

    def _only(self, only: Any) -> Only | None:
        if only is None:
            return None
        if not len(ids := as_label_set(only, self.schema, "only")):
            raise DataError("only is empty, so no label could be predicted. Pass None for all labels.")
        return Only(ids, self._on_host(self._head))

    def _banned(self, exclude: Any, own: np.ndarray) -> sparse.csr_matrix | None:
        banned, labels = as_exclusions(exclude, len(own), self.schema), self.schema.labels
        if not (own >= 0).any():
            return banned
        themselves = keep_values(make_csr(None, own, np.arange(len(own) + 1), labels), own >= 0, labels)
        return themselves if banned is None else banned + themselves

    def _blank(self, given: Featurized) -> np.ndarray:
        """Marks the rows that are text with no known word. To a pretrained encoder, any word is known."""
        is_blank = (row_sizes(given.features) == 0) & (self.schema.featurizer is not None)
        if self._tokenizer and given.texts:
            is_blank &= [not text.strip() for text in given.texts]
        return is_blank

    def _read(self, X: Any, row_ids: Sequence[str] | None) -> tuple[Featurized, np.ndarray]:
        """The rows, and the label that each is, or -1."""
        X = list(X) if isinstance(X, Iterator) else X
        if not isinstance(given := X, Featurized):
            is_text = holds_text(X, self.schema.options)
            given = to_features(X, self.schema) if is_text else Featurized(self._matrix(X))
        if self._tokenizer and given.texts is None and len(given):
            raise DataError(
                "the model has a pretrained encoder, so it takes texts or a table, and no matrix."
            )
        if row_ids is not None and len(row_ids) != len(given):
            raise DataError(f"there are {len(given):,} rows, but {len(row_ids):,} row_ids.")
        own = self.schema.own_labels(given.row_ids if row_ids is None else row_ids)
        return given, np.full(len(given), -1, np.int32) if own is None else own

    def _matrix(self, X: Any) -> sparse.csr_matrix:
        width = self.schema.features
        given = as_features(np.zeros((0, width)) if isinstance(X, list | tuple) and not X else X)
        features = with_width(given, width)
        if features.nnz < given.nnz and not self._warned_of_width:
            self._warned_of_width = True
            logger.warning(f"Features with ids from {width} up were not in training, and are ignored.")
        return features


def load(
    folder: str | os.PathLike[str], devices: int = 1, neighbours: int | None = None, ranker: bool = True
) -> Model:
    """Opens a saved model.

    The files are checked and then mapped into memory, so on a CPU processes share one copy of the weights.

    Args:
        folder: What training or `Model.save` wrote.
        devices: How many to spread its tables over.
        neighbours: Another number of training rows to vote on a row's labels, or 0 for none.
        ranker: False scores by the logits and the vote, and so with `neighbours=0` by the network alone. A
            model with a pretrained encoder is then that encoder alone.

    Raises:
        ModelError: If the folder is missing, damaged, or from a newer release.
    """
    return from_saved(model_folder.read_model(folder), devices, neighbours, ranker)


def needs_jax(saved: Saved, devices: int = 1, search: str = "exact") -> bool:
    """Whether the model predicts in JAX, and not in NumPy. Naming one of JAX's back ends asks for it."""
    if devices > 1 or saved.part("transformer") or (os.environ.get("JSLIDE_BACKEND") or "auto") != "auto":
        return True
    if search == "tables" and saved.settings.get("sampler") == "per_row":  # it ranks what its own hash finds
        return True
    if not hasattr(table := saved.parts[1].arrays["label_table"], "sharding"):
        return has_accelerator()
    return [device.platform for device in table.sharding.device_set] != ["cpu"]


def from_saved(saved: Saved, devices: int = 1, neighbours: int | None = None, ranker: bool = True) -> Model:
    if isinstance(devices, bool) or not isinstance(devices, numbers.Integral) or devices < 1:
        raise ConfigError(f"devices must be a whole number of at least 1; got {devices!r}.")
    if (neighbours := check_value("neighbours", neighbours)) is not None:
        saved = with_neighbours(saved, neighbours)
    if not check_value("ranker", ranker):
        saved = saved._replace(parts=[part for part in saved.parts if part.kind not in KINDS.values()])
        saved = encoder_alone(saved) if saved.part("transformer") else saved
    model = Model.__new__(Model)
    try:
        model.__setstate__(saved)
    except ConfigError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        raise ModelError(f"the saved model is damaged ({error}). Train it anew.") from None
    if devices > 1:
        model._devices = int(devices)
        _ = model._device  # too many devices are refused now
    return model
