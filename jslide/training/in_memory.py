"""A run on the rows and labels that a caller holds in memory."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from jslide.config.keys import Config
from jslide.data import alignment, memory
from jslide.data.dataset import Dataset, Featurized
from jslide.data.label_forms import check_rows, label_names
from jslide.data.label_text import Meanings, read_meanings
from jslide.data.schema import Schema
from jslide.errors import ConfigError, DataError
from jslide.io import values
from jslide.io.arrays import as_features
from jslide.io.label_texts import LabelTexts
from jslide.io.matrices import with_width
from jslide.model.model import Model, load
from jslide.training.inputs import base_reading, following, like_base, prepared
from jslide.training.run import Run


def run_in_memory(
    settings: Mapping[str, Any],
    X: Any,
    labels: csr_matrix,
    names: list[str] | None,
    weights: np.ndarray | None,
    label_text: Any,
    init_from: Any,
) -> Run:
    """The arguments are `SlideClassifier`'s. `names` are those of the columns of `labels`."""
    base, X = _base(init_from), list(X) if isinstance(X, Iterator) else X
    config = like_base(base, Config.from_settings(settings), settings, "init_from")
    base = following(base, meanings := _meanings(label_text, config))
    options, grow = (base_reading(base, config, settings), base.schema) if base else (config, None)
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
    data = replace(Dataset.of(rows, labels), features=with_width(features, schema.features), weights=weights)
    if weights is not None and not weights.all():
        data = data.take(np.flatnonzero(weights))
    if not data.labels.nnz:
        raise DataError("no row of y has a label, so there is nothing to learn.")
    if isinstance(meanings, str):  # a model without label text stays so
        meanings = config.label_text if meanings == "auto" else meanings
        config = replace(config, label_text=meanings)
    return Run(*prepared(config, data, schema, meanings, base), base=base)


def _base(init_from: Any) -> Model | None:
    if isinstance(init_from, str | os.PathLike):
        return load(init_from)
    if not isinstance(init_from, Model | None):
        raise ConfigError(
            f"init_from must be a fitted classifier, a Model or a folder; got {init_from!r:.60}."
        )
    return init_from


def _meanings(label_text: Any, config: Config) -> Meanings:
    if label_text is None or (isinstance(label_text, str) and label_text in ("auto", "none")):
        return label_text or "none"
    if isinstance(label_text, Mapping) or (
        hasattr(label_text, "items") and getattr(label_text, "ndim", 0) == 1
    ):
        pairs = list(label_text.items())
        names, texts = label_names([label for label, _ in pairs]), [values.text(text) for _, text in pairs]
        if len(by_name := dict(zip(names, texts, strict=True))) < len(names):
            raise DataError("a label is given twice. Join its texts, or give a file.", "label_text")
        return LabelTexts.of(by_name, "label_text")
    if isinstance(label_text, str | os.PathLike) and os.path.exists(label_text):
        return read_meanings(os.fspath(label_text), config.encoding, config.languages, config.path_separator)
    if getattr(label_text, "ndim", 0) != 2:
        raise ConfigError(
            f'label_text must be a mapping, a file, a matrix, "auto" or None; got {label_text!r:.60}.'
        )
    return as_features(label_text)
