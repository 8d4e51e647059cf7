"""Leaves out the words that too few rows have. A word that one row has would give that row away."""

from __future__ import annotations

import logging
from dataclasses import replace

import numpy as np
from scipy.sparse import csr_matrix

from jslide.data.copies import first_copies
from jslide.data.dataset import Dataset
from jslide.data.schema import Schema
from jslide.data.tfidf import Featurizer
from jslide.errors import DataError, counted
from jslide.io.matrices import column_counts, keep_values, make_csr, renumber

logger = logging.getLogger("jslide")

LEAST_ROWS = 1000  # with fewer, too many of the words that matter are in one row


def without_rare_terms(data: Dataset, schema: Schema, least: int, known: int = 0) -> tuple[Dataset, Schema]:
    """Keeps the terms of `least` rows or of a label's text, and the first `known` of all."""
    if least < 2 or not (featurizer := schema.featurizer):
        return data, schema
    is_kept = common_terms(data, featurizer, counted_rows(first_copies(data.features)), least)
    is_kept[:known] = True
    if is_kept.all():
        return data, schema
    if not is_kept.any():
        raise DataError(f"no word is in {least} rows. Check the text columns, or set min_word_rows=1.")
    logger.info(
        f"Leaving out {counted(int((~is_kept).sum()), 'term')} that fewer than {least} rows have "
        "(min_word_rows)."
    )
    ids, width = np.cumsum(is_kept, dtype=np.int32) - 1, int(is_kept.sum())

    def moved(matrix: csr_matrix) -> csr_matrix:
        return make_csr(matrix.data, ids.take(matrix.indices), matrix.indptr, width)

    def renumbered(rows: Dataset) -> Dataset:
        return replace(
            rows, features=moved(rows.features), words=None if rows.words is None else moved(rows.words)
        )

    kept = renumbered(with_only(data, featurizer, is_kept))
    texts = None if data.label_features is None else renumber(data.label_features, ids, width)
    vocabulary = [term for term, keep in zip(featurizer.vocabulary, is_kept.tolist(), strict=True) if keep]
    featurizer = replace(featurizer, vocabulary=vocabulary, idf=featurizer.idf[is_kept])
    data = replace(kept, label_features=texts, synonyms=data.synonyms and renumbered(data.synonyms))
    return data, replace(schema, features=width, featurizer=featurizer)


def counted_rows(copies: np.ndarray) -> np.ndarray:
    """The first of each row's copies. But data that repeats a few texts would then lose most of its words."""
    distinct = np.unique(copies, return_index=True)[1]
    return distinct if len(distinct) >= LEAST_ROWS else np.arange(len(copies))


def common_terms(data: Dataset, featurizer: Featurizer, rows: np.ndarray, least: int) -> np.ndarray:
    """Marks those that `least` of these `rows` have, or the vocabulary, or that stand for numbers."""
    is_left_out = np.ones(data.features.shape[0], bool)
    is_left_out[rows] = False
    is_kept = column_counts(data.features) - column_counts(data.features[is_left_out]) >= least
    if data.label_features is not None:
        is_kept[data.label_features.indices] = True
    if data.synonyms:
        is_kept[data.synonyms.features.indices] = True
    return is_kept | featurizer.is_number


def with_only(data: Dataset, featurizer: Featurizer, is_kept: np.ndarray) -> Dataset:
    """The rows as they would be if the vocabulary had only those terms. No id changes."""
    words = data.words
    if words is not None:
        words = keep_values(words, is_kept[words.indices], words.shape[1])
    return replace(data, features=featurizer.restricted(data.features, is_kept), words=words)
