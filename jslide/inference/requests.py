"""Checks on what a caller asks of a model."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jslide.data.schema import Schema
from jslide.errors import ConfigError, DataError
from jslide.io.matrices import as_indicator, keep_values, make_csr, offsets_of, with_width

SEARCHES = ("exact", "tables")
_EXCLUDE = "Give a sparse [rows, labels] matrix, or a list of label ids or names for each row."


class Rows(NamedTuple):
    """Some of the rows that a model is asked about."""

    features: sparse.csr_matrix
    inputs: Any  # the same, as the network takes them
    own: np.ndarray  # [rows] int32: the label that each row is, or -1
    banned: sparse.csr_matrix | None  # [rows, labels]
    numbers: np.ndarray  # among all the rows, for messages
    text_vectors: Any = None  # [rows, width] of length 1, if the model has a pretrained encoder

    def check_finite(self, finite: np.ndarray) -> None:
        if not finite.all():
            raise DataError(
                f"the scores of row {self.numbers[int(finite.argmin())]} (from 0) are not finite. Scale its "
                "values down; or, if training diverged, lower learning_rate."
            )


def check_k(k: Any) -> int:
    if isinstance(k, bool) or not isinstance(k, numbers.Integral) or k < 1:
        raise ConfigError(f"k must be a whole number of at least 1; got {k!r}.")
    return int(k)


def check_search(search: Any) -> None:
    if search not in SEARCHES:
        raise ConfigError(f"search must be one of {', '.join(SEARCHES)}; got {search!r}.")


def as_label_ids(ids: Any, rows: int, labels: int) -> np.ndarray:
    ids = np.asarray(ids)
    if ids.ndim != 2 or len(ids) != rows or (ids.size and ids.dtype.kind not in "iu"):
        raise DataError(f"ids must be whole numbers of shape [{rows}, n]; got {ids.dtype} {list(ids.shape)}.")
    if ids.size and not -1 <= int(ids.min()) <= int(ids.max()) < labels:
        raise DataError(f"ids must be below {labels}, or -1 for no label; got {ids.min()} to {ids.max()}.")
    return ids.astype(np.int32)


def as_exclusions(exclude: Any, rows: int, schema: Schema) -> sparse.csr_matrix | None:
    """[rows, labels] with sorted, distinct ids. Labels that the model lacks are never predicted anyway."""
    if exclude is None:
        return None
    if sparse.issparse(exclude) or getattr(exclude, "dtype", None) == np.bool_:
        if exclude.ndim != 2:
            raise DataError(f"exclude has the shape {exclude.shape}. {_EXCLUDE}")
        given = sparse.csr_matrix(exclude)
        matrix = with_width(keep_values(given, given.data != 0, given.shape[1]), schema.labels)
    else:
        matrix = _from_lists(exclude, schema)
    if matrix.shape[0] != rows:
        raise DataError(f"exclude has {matrix.shape[0]:,} rows, but the data has {rows:,}. {_EXCLUDE}")
    return as_indicator(matrix)


def _from_lists(exclude: Any, schema: Schema) -> sparse.csr_matrix:
    try:
        lists: list[Any] = [() if row is None else row for row in exclude]
        if any(isinstance(row, str | bytes) for row in lists):
            raise TypeError("a row is a string")
        lengths = np.array([len(row) for row in lists], np.int64)
    except TypeError:
        raise DataError(f"exclude is not a list for each row. {_EXCLUDE}") from None
    labels = [label for row in lists for label in (row.tolist() if hasattr(row, "tolist") else row)]
    if schema.label_names is not None and (names := {label for label in labels if isinstance(label, str)}):
        known = {name: i for i, name in enumerate(schema.label_names) if name in names}
        labels = [known.get(label, -1) if isinstance(label, str) else label for label in labels]
    for label in labels:
        if isinstance(label, bool) or not isinstance(label, numbers.Integral) or label < -1:
            raise DataError(f"exclude holds {label!r}, which is no label id. {_EXCLUDE}")
    ids = np.array([label if label < schema.labels else -1 for label in labels], np.int32)
    return keep_values(make_csr(None, ids, offsets_of(lengths), schema.labels), ids >= 0, schema.labels)
