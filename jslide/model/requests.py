"""Checks on what a caller asks of a model."""

from __future__ import annotations

import numbers
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import sparse

from jslide.data.schema import Schema
from jslide.errors import ConfigError, DataError
from jslide.io.matrices import as_indicator, keep_values, make_csr, offsets_of, with_width

SEARCHES = ("auto", "exact", "tables")
_LABEL_ROWS = "Give a sparse [rows, labels] matrix, or a list of label ids or names for each row."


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


def label_id(label: Any, schema: Schema, argument: str) -> int:
    """Of one of the model's labels, given by its name or its id."""
    if isinstance(label, str):
        found = schema.label_ids.get(label, schema.label_ids.get(unicodedata.normalize("NFC", label), -1))
    else:
        found = -1 if isinstance(label, bool) or not isinstance(label, numbers.Integral) else int(label)
    if not 0 <= found < schema.labels:
        raise DataError(f"{argument} has {label!r}, which is none of the model's labels.")
    return found


def as_label_set(labels: Any, schema: Schema, argument: str) -> np.ndarray:
    """The sorted, distinct ids of a collection of names or ids."""
    if isinstance(labels, str | bytes) or not isinstance(labels, Iterable):
        raise DataError(f"{argument} must be a list of labels' names or ids; got {labels!r:.40}.")
    if isinstance(labels, np.ndarray) and labels.dtype.kind in "iu" and labels.size:
        for extreme in (labels.min(), labels.max()):
            label_id(int(extreme), schema, argument)
        return np.unique(labels).astype(np.int32)
    return np.unique(np.array([label_id(label, schema, argument) for label in labels], np.int32))


def as_exclusions(exclude: Any, rows: int, schema: Schema) -> sparse.csr_matrix | None:
    return None if exclude is None else as_label_rows(exclude, rows, schema, "exclude")


def as_label_rows(given: Any, rows: int, schema: Schema, argument: str) -> sparse.csr_matrix:
    """[rows, labels] with sorted, distinct ids. Labels that the model lacks are never predicted anyway."""
    if sparse.issparse(given) or getattr(given, "dtype", None) == np.bool_:
        if given.ndim != 2:
            raise DataError(f"{argument} has the shape {given.shape}. {_LABEL_ROWS}")
        given = sparse.csr_matrix(given)
        matrix = with_width(keep_values(given, given.data != 0, given.shape[1]), schema.labels)
    else:
        matrix = _from_lists(given, schema, argument)
    if matrix.shape[0] != rows:
        raise DataError(f"{argument} has {matrix.shape[0]:,} rows, but the data has {rows:,}. {_LABEL_ROWS}")
    return as_indicator(matrix)


def _from_lists(given: Any, schema: Schema, argument: str) -> sparse.csr_matrix:
    try:
        lists: list[Any] = [() if row is None else row for row in given]
        if any(isinstance(row, str | bytes) for row in lists):
            raise TypeError("a row is a string")
        if retired := schema.retired:
            lists = [[new for label in row for new in retired.get(label, [label])] for row in lists]
        lengths = np.array([len(row) for row in lists], np.int64)
    except TypeError:
        raise DataError(f"{argument} is not a list for each row. {_LABEL_ROWS}") from None
    labels = [label for row in lists for label in (row.tolist() if hasattr(row, "tolist") else row)]
    if schema.label_names is not None:
        labels = [schema.label_ids.get(label, -1) if isinstance(label, str) else label for label in labels]
    for label in labels:
        if isinstance(label, bool) or not isinstance(label, numbers.Integral) or label < -1:
            raise DataError(f"{argument} holds {label!r}, which is no label id. {_LABEL_ROWS}")
    ids = np.array([label if label < schema.labels else -1 for label in labels], np.int32)
    return keep_values(make_csr(None, ids, offsets_of(lengths), schema.labels), ids >= 0, schema.labels)
