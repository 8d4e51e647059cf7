"""Gives a model its ranker: studies each fold's held rows, and fits it."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np

from jslide.config import Config
from jslide.data.dataset import Dataset
from jslide.data.schema import Schema
from jslide.inference.decisions import Curve
from jslide.inference.device.backend import DeviceBackend
from jslide.inference.model import from_saved
from jslide.inference.neighbours import keep_rows
from jslide.inference.ranker import KINDS, ranker_part
from jslide.inference.requests import Rows
from jslide.inference.shortlist import NETWORK_LABELS
from jslide.inference.signals import signals_of
from jslide.inference.signals.label_text import label_text_part
from jslide.inference.signals.neighbours import row_vectors_part
from jslide.inference.signals.pretrained import text_rows_part
from jslide.io.matrices import column_counts
from jslide.nn.network import Network
from jslide.saved.parts import Part, Saved, counts_part
from jslide.training import ranker
from jslide.training.feed import Examples
from jslide.training.finetuning import Tuned
from jslide.training.folds import LEAST_ROWS, Fold
from jslide.training.retraining import TrainingSet

logger = logging.getLogger("jslide")


class Calibration:
    """Making one starts to index the rows and the labels' text in `pool`, since that needs no weights."""

    def __init__(
        self,
        config: Config,
        rows: TrainingSet,
        examples: Examples,
        schema: Schema,
        earlier: Saved | None,
        folds: Sequence[Fold],
        pool: Executor,
    ) -> None:
        self._config, self._data, self._examples = config, rows.data, examples
        self._schema, self._earlier = schema, earlier
        self.folds, texts = folds, rows.data.label_features
        self.tuned: Tuned | None = None  # the pretrained encoder, once it is ready
        self._studied_vectors: list[Part] = []
        self._texts = pool.submit(lambda: [] if texts is None else [label_text_part(texts)])
        self._first = [pool.submit(self._fold_parts, fold) for fold in self.folds[:1]]
        self._vote = pool.submit(keep_rows, rows.data, config.neighbours, rows.row_weights)

    def study(self, network: Network, fold: Fold) -> ranker.Study:
        """To the network and to every other signal, the held rows are as new rows will be."""
        parts = self._first.pop().result() if fold is self.folds[0] else self._fold_parts(fold)
        backend, held = DeviceBackend(network, {}), self._examples.take(fold.held)
        self._studied_vectors = self._row_vectors(backend)
        parts += [*self._texts.result(), *self._studied_vectors, *self._encoder_parts(fold.rows)]
        own = np.full(len(fold.held), -1) if held.exclude is None else held.exclude[:, 0]
        rows = Rows(
            self._data.features[fold.held],
            held.inputs,
            own,
            None,
            fold.held,
            self.tuned and self.tuned.row_vectors[fold.held],
        )
        return ranker.study(Saved(parts, self._schema, {}), backend, rows, self._data.labels[fold.held])

    def finish(
        self, saved: Saved, studies: Sequence[ranker.Study], valid: Dataset | None, was_studied: bool
    ) -> Saved:
        """`saved` with its signals, and the ranker that the folds give, or else that of the earlier model.

        `was_studied` says that its network is the one that `study` last had.
        """
        saved = saved._replace(parts=[*saved.parts, *self._vote.result(), *self._texts.result()])
        if not self._config.ranker:
            return saved
        inherited = [
            part for part in (self._earlier.parts if self._earlier else ()) if part.kind in KINDS.values()
        ]
        if studies or inherited:
            with ThreadPoolExecutor(1) as pool:
                fitting = pool.submit(ranker.fit_rankers, studies, self._config.seed) if studies else None
                if was_studied and self._studied_vectors:
                    vectors = self._studied_vectors
                else:
                    vectors = self._row_vectors(DeviceBackend.from_parts(saved.parts[:2], {}, 1))
            rankers = fitting.result() if fitting else inherited
            ranked = saved._replace(
                parts=[*saved.parts, *vectors, *self._encoder_parts(slice(None)), *rankers]
            )
            if (names := list(signals_of(ranked))) in (part.config["signals"] for part in rankers):
                return _with_curve_of(ranked, KINDS["neighbours" in names], valid)
        needed = "new rows, which must be most of all rows" if self._earlier else "labelled rows"
        logger.info(
            f"The model's probabilities are not calibrated, since a ranker takes {LEAST_ROWS} {needed}."
        )
        return saved

    def _fold_parts(self, fold: Fold) -> list[Part]:
        votes = np.zeros(self._data.labels.shape[0], bool)
        votes[fold.rows] = True
        counts = counts_part(column_counts(self._data.labels[fold.rows]), len(fold.rows))
        return [counts, *keep_rows(self._data, self._config.neighbours, votes)]

    def _encoder_parts(self, voters: np.ndarray | slice) -> list[Part]:
        if not (self.tuned and self._config.neighbours):
            return self.tuned.parts if self.tuned else []
        return [*self.tuned.parts, text_rows_part(self.tuned.row_vectors[voters], self._data.labels[voters])]

    def _row_vectors(self, backend: DeviceBackend) -> list[Part]:
        return [row_vectors_part(self._examples.inputs, backend)] if self._config.neighbours else []


def _with_curve_of(saved: Saved, kind: str, valid: Dataset | None) -> Saved:
    """A validation file is more like new rows than training rows are, so its curve of precision is better."""
    if valid is None or valid.labels.shape[0] < LEAST_ROWS:
        return saved
    ids, chances = from_saved(saved).predict(valid.unlabelled, NETWORK_LABELS - 1, probabilities=True)
    old = saved.needed(kind)
    curve = Curve.of(chances[ids >= 0], ranker.hits_of(valid.labels, ids), valid.labels.nnz)
    new = ranker_part(old.config["signals"], old.arrays, curve)
    return saved._replace(parts=[new if part is old else part for part in saved.parts])
