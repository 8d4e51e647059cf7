"""Features from texts and tables in memory, by the same way as from a file."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
from scipy import sparse

from jslide.data import alignment, reading
from jslide.data.corpus import read_corpus
from jslide.data.dataset import Featurized
from jslide.data.schema import Schema
from jslide.data.words import Named
from jslide.errors import DataError
from jslide.io.frames import NAME, holds_text, read_memory
from jslide.io.matrices import stacked
from jslide.io.options import ReadOptions

__all__ = ["fit_features", "fit_labels", "holds_text", "to_features"]

logger = logging.getLogger("jslide")


def fit_features(X: Any, options: ReadOptions, grow: Schema | None = None) -> tuple[Featurized, Schema]:
    """Numbers the words and fields of `X`, as `read_training` does those of a file.

    Args:
        X: A list or Series of strings, a pandas DataFrame, an Arrow table, or a dict of columns.
        grow: An earlier schema, whose features keep their ids.

    Returns:
        The rows, and a schema whose labels are still those of `grow`, or none.
    """
    options = reading.for_training(options, grow)
    if grow:
        alignment.check_kind(True, grow, NAME)
    corpus = read_corpus(read_memory(X, options), options)
    if not corpus.counts.matrix.shape[0]:
        raise DataError("there are no rows to learn from.", NAME)
    if corpus.columns.unused:
        logger.warning(
            f"{NAME}: the columns {list(corpus.columns.unused)} are not used. To use one, name it in "
            "text_columns, category_columns, numeric_columns or vector_columns."
        )
    return alignment.fit_features(corpus, options, grow, NAME)


def fit_labels(
    labels: sparse.csr_matrix, names: Sequence[str] | None, schema: Schema
) -> tuple[sparse.csr_matrix, Schema]:
    """`labels` in the ids of `schema`, which gains those that it lacks. With no `names`, ids are names."""
    written = pa.array(names or list(map(str, range(labels.shape[1]))), pa.large_string())
    labels, schema = alignment.fit_labels(Named(labels, written), schema)
    are_ids = names is None and schema.label_names == list(map(str, range(schema.labels)))
    return labels, replace(schema, label_names=None) if are_ids else schema


def to_features(X: Any, schema: Schema) -> Featurized:
    """Any input that `fit_features` takes, with the ids of rows that are labels.

    What training never saw is ignored.
    """
    if schema.featurizer is None:
        raise DataError("the model was trained on numbered features, so it takes a matrix and not text.")
    blocks, ids, texts = list[Featurized](), list[str](), list[str]()
    for records in read_memory(X, schema.remembered):
        if not blocks:
            alignment.check_columns(records.columns, schema, NAME)
        blocks.append(schema.featurizer.transform(records.texts, records.fields))
        ids += records.ids or []
        texts += records.texts if schema.keeps_texts else []
    blocks = blocks or [schema.featurizer.transform([])]
    features, words = (stacked([getattr(block, name) for block in blocks]) for name in ("features", "words"))
    return Featurized(features, ids or None, texts if schema.keeps_texts else None, words)
