"""A job from the rows and labels that a caller holds in memory."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from jslide.config.keys import Config
from jslide.data import alignment, memory
from jslide.data.dataset import Dataset, Featurized, take_rows
from jslide.data.label_forms import check_rows, label_names
from jslide.data.label_text import Meanings, with_meanings
from jslide.data.schema import Schema
from jslide.errors import ConfigError, DataError
from jslide.inference.model import Model
from jslide.inference.signals.label_text import label_features_of
from jslide.io import values
from jslide.io.arrays import as_features
from jslide.io.label_texts import LabelTexts
from jslide.io.matrices import with_width
from jslide.saved.folder import read_model
from jslide.saved.parts import Saved
from jslide.training.inheriting import earlier_reading, like_earlier
from jslide.training.job import Job


def make_job(
    settings: Mapping[str, Any],
    X: Any,
    labels: csr_matrix,
    names: list[str] | None,
    weights: np.ndarray | None,
    label_text: Any,
    init_from: Any,
) -> Job:
    """The arguments are `SlideClassifier`'s. `names` are those of the columns of `labels`."""
    earlier, X = _earlier(init_from), list(X) if isinstance(X, Iterator) else X
    config, meanings = Config.from_settings(settings), _meanings(label_text)
    config = like_earlier(earlier, config, settings, "init_from")
    options, grow = (
        (earlier_reading(earlier, config, settings), earlier.schema) if earlier else (config, None)
    )
    if memory.holds_text(X, options):
        rows, schema = memory.fit_features(X, options, grow)
        features = rows.features
    else:
        rows = Featurized(features := as_features(X))
        if 0 in features.shape:
            noun = "feature" if features.shape[0] else "sample"
            raise DataError(f"X has 0 {noun}(s) (shape={features.shape}) while a minimum of 1 is required.")
        alignment.check_kind(False, schema := grow or Schema(0, 0), "X")
        schema = replace(schema, features=max(schema.features, features.shape[1]), declared=False)
    check_rows(features.shape[0], labels)
    labels, schema = (
        memory.fit_labels(labels, names, schema)
        if grow
        else (labels, replace(schema, labels=labels.shape[1], label_names=names))
    )
    data = Dataset(with_width(features, schema.features), labels, row_ids=rows.row_ids, texts=rows.texts)
    if weights is not None and not weights.all():
        data, weights = take_rows(data, np.flatnonzero(weights)), weights[weights > 0]
    if not data.labels.nnz:
        raise DataError("no row of y has a label, so there is nothing to learn.")
    if isinstance(meanings, str):  # a model without label text stays so
        meanings = config.label_text if meanings == "auto" else meanings
        config = replace(config, label_text=meanings)
    data, schema = with_meanings(data, schema, meanings, label_features_of(earlier) if earlier else None)
    return Job(config, data, schema, row_weights=weights, earlier=earlier)


def _earlier(init_from: Any) -> Saved | None:
    if isinstance(init_from, str | os.PathLike):
        return read_model(init_from)
    if not isinstance(init_from, Model | None):
        raise ConfigError(
            f"init_from must be a fitted classifier, a Model or a folder; got {init_from!r:.60}."
        )
    return init_from.__getstate__() if init_from else None


def _meanings(label_text: Any) -> Meanings:
    if label_text is None or (isinstance(label_text, str) and label_text in ("auto", "none")):
        return label_text or "none"
    if isinstance(label_text, Mapping) or (
        hasattr(label_text, "items") and getattr(label_text, "ndim", 0) == 1
    ):
        pairs = list(label_text.items())
        return LabelTexts(
            label_names([label for label, _ in pairs]), [values.text(text) for _, text in pairs], "label_text"
        )
    if getattr(label_text, "ndim", 0) != 2:
        raise ConfigError(f'label_text must be a mapping, a matrix, "auto" or None; got {label_text!r:.60}.')
    return as_features(label_text)
