"""The forms in which a caller holds labels: each as a 0/1 matrix, and predictions back in that form."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from scipy import sparse
from sklearn.utils.validation import column_or_1d

from jslide.errors import DataError
from jslide.io.matrices import as_indicator, check_size, keep_values, make_csr, offsets_of

_FORMS = "Give a 0/1 matrix [rows, labels], a list of ids or names for each row, or one label a row."
_ROW_TYPES = (list, tuple, set, frozenset, np.ndarray)


@dataclass(frozen=True, eq=False)
class LabelForm:
    classes: np.ndarray  # the label that each column stands for
    kind: Literal["single", "lists", "matrix"]
    container: type = np.ndarray  # of all rows
    item: Any = None  # the type of a row's list, or the dtype of a matrix

    @property
    def names(self) -> list[str] | None:
        """None where each label is its own id."""
        names = label_names(self.classes.tolist())
        are_ids = self.classes.dtype.kind in "iuf" and names == list(map(str, range(len(names))))
        return None if are_ids else names

    def with_names(self, names: list[str]) -> LabelForm:
        """With the labels of a model, which may have more than these, and in another order."""
        own = label_names(self.classes.tolist())
        if names == own:
            return self
        are_numbers = self.classes.dtype.kind in "iuf" and all(
            name.removeprefix("-").isdecimal() for name in names
        )
        known = dict(zip(own, self.classes.tolist(), strict=True))
        classes = (
            np.array(names).astype(self.classes.dtype)
            if are_numbers
            else _objects([known.get(n, n) for n in names])
        )
        return replace(self, classes=classes)

    def write(self, chosen: sparse.csr_matrix) -> Any:
        """`chosen` is [rows, classes], as lists or a matrix. Lists keep the order of its ids."""
        if self.kind == "matrix":
            matrix = chosen.sorted_indices().astype(self.item)
            return matrix.toarray() if self.container is np.ndarray else self.container(matrix)
        labels = self.classes[chosen.indices]
        parts = (labels[start:stop] for start, stop in itertools.pairwise(chosen.indptr.tolist()))
        rows = [part if self.item is np.ndarray else self.item(part.tolist()) for part in parts]
        return rows if self.container is list else _objects(rows)


def label_names(labels: list[Any]) -> list[str]:
    """As a model has them: 3.0 is "3"."""
    return [
        str(int(x) if isinstance(x, float) else x.decode() if isinstance(x, bytes) else x) for x in labels
    ]


def check_rows(rows: int, labels: sparse.csr_matrix) -> None:
    if rows != labels.shape[0]:
        raise DataError(f"X has {rows:,} rows, but y has {labels.shape[0]:,}. Give y one for each.")


def read_labels(y: Any, lists_may_be_matrix: bool = True) -> tuple[sparse.csr_matrix, LabelForm]:
    """[rows, classes] with sorted, distinct ids, and the form that `y` has. `y` is never changed."""
    if y is None:
        raise DataError(f"this requires y to be passed, but the target y is None. {_FORMS}")
    if sparse.issparse(y):
        return _from_matrix(y, type(y))
    if hasattr(y, "__array__"):
        array = np.asarray(y)
        if array.ndim == 2 and array.shape[1] != 1:
            return _from_dense(array, getattr(y, "columns", None))
        if array.ndim not in (1, 2):
            raise DataError(f"y has the shape {array.shape}. {_FORMS}")
        array = column_or_1d(array, warn=True) if array.ndim == 2 else array
        return _from_rows(array.tolist(), np.ndarray) if array.dtype == object else _from_single(array)
    if isinstance(y, str | bytes | dict | set) or not isinstance(y, Iterable):
        raise DataError(f"y is a {type(y).__name__}. {_FORMS}")
    rows = list(y)
    if lists_may_be_matrix and _is_matrix(rows):
        return _from_matrix(np.array(rows), np.ndarray)
    return _from_rows(rows, list)


def _is_matrix(rows: list[Any]) -> bool:
    """As lists of ids, such rows would repeat a label, or all have the same two."""
    return bool(rows) and all(
        isinstance(row, list | tuple | np.ndarray)
        and len(row) == len(rows[0]) > 1
        and all(isinstance(value, numbers.Real | np.bool_) and value in (0, 1) for value in row)
        for row in rows
    )


def _from_dense(array: np.ndarray, names: Any) -> tuple[sparse.csr_matrix, LabelForm]:
    if array.dtype.kind in "US" or not ((array == 0) | (array == 1)).all():
        raise DataError(
            "y is a matrix with values other than 0 and 1. If each row lists its labels, pass y.tolist()."
        )
    return _from_matrix(array.astype(np.int64) if array.dtype == object else array, np.ndarray, names)


def _from_matrix(y: Any, container: type, names: Any = None) -> tuple[sparse.csr_matrix, LabelForm]:
    if y.ndim != 2:
        raise DataError(f"y has the shape {y.shape}. {_FORMS}")
    check_size(max(y.shape))
    dtype = np.dtype(np.float32) if y.dtype == np.float16 else y.dtype  # SciPy has no sparse float16
    given = sparse.csr_matrix(y.astype(dtype, copy=False))
    if dtype.kind not in "biuf" or not (given.data >= 0).all():
        raise DataError("y has a value that is negative or no number. Mark a row's labels with 1.")
    classes = np.arange(y.shape[1]) if names is None else np.asarray(names)
    labels = as_indicator(keep_values(given, given.data != 0, y.shape[1]))
    return labels, LabelForm(classes, "matrix", container, dtype)


def _from_single(y: np.ndarray) -> tuple[sparse.csr_matrix, LabelForm]:
    if y.dtype.kind == "c":
        raise DataError(f"Complex data not supported. {_FORMS}")
    classes, ids = np.unique(y, return_inverse=True)
    _check_whole(classes)
    return make_csr(None, ids, np.arange(len(y) + 1), len(classes)), LabelForm(classes, "single")


def _from_rows(rows: list[Any], container: type) -> tuple[sparse.csr_matrix, LabelForm]:
    first = next((row for row in rows if isinstance(row, _ROW_TYPES)), None)
    if first is None:
        classes, ids = _numbered(rows)
        if container is list:  # as NumPy would have made them
            classes = np.array(classes.tolist())
        return make_csr(None, ids, np.arange(len(rows) + 1), len(classes)), LabelForm(classes, "single")
    for number, row in enumerate(rows):
        if not isinstance(row, _ROW_TYPES) or getattr(row, "ndim", 1) != 1:
            raise DataError(f"row {number} of y is {row!r}, but others are lists. Make it a list too.")
    classes, ids = _numbered(list(itertools.chain.from_iterable(rows)))
    labels = make_csr(None, ids, offsets_of(np.array([len(row) for row in rows])), len(classes))
    row_type = next(kind for kind in _ROW_TYPES if isinstance(first, kind))
    return as_indicator(labels), LabelForm(classes, "lists", container, row_type)


def _numbered(labels: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The distinct labels, sorted, and the position of each label among them."""
    kinds = set(map(type, labels))
    are_names = all(issubclass(kind, str) for kind in kinds)
    if not (are_names or all(issubclass(kind, numbers.Real | np.bool_) for kind in kinds)):
        found = ", ".join(sorted(kind.__name__ for kind in kinds))
        raise DataError(
            f"Unknown label type: y holds {found}. Labels must be all names or all whole numbers, and none "
            "may be missing."
        )
    distinct = sorted(set(labels))
    # Fixed-width strings would each take the room of the longest name.
    classes = _objects(list(map(str, distinct))) if are_names else np.array(distinct)
    _check_whole(classes)
    positions = {label: position for position, label in enumerate(distinct)}
    return classes, np.fromiter(map(positions.__getitem__, labels), np.int32, len(labels))


def _check_whole(classes: np.ndarray) -> None:
    if classes.dtype.kind == "f" and len(
        odd := classes[~np.isfinite(classes) | (classes != classes.round())]
    ):
        raise DataError(
            f"Unknown label type: y holds {odd[0]}, which is continuous, NaN or infinite. "
            "Labels must be names or whole numbers."
        )


def _objects(items: list[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items))
