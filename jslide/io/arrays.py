"""Matrices that a caller holds in memory, as the CSR that the rest of the package takes."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse

from jslide.errors import DataError
from jslide.io.matrices import as_indicator, check_size, keep_values, make_csr, row_of


class _NotNumbersError(DataError, TypeError):
    """scikit-learn expects a `TypeError` for an object among numbers."""


def as_features(X: Any) -> sparse.csr_matrix:
    """Any SciPy sparse format, dense array or nested list as float32 CSR with sorted, distinct int32 ids.

    `X` is never changed. If it is in that form already, the result shares its arrays.
    """
    source: Any = X if sparse.issparse(X) else _dense(X)
    if source.ndim != 2:
        raise DataError(
            f"features must have the shape [rows, features]; got {source.shape}. "
            "Reshape your data: for a single row, use X.reshape(1, -1)."
        )
    if source.dtype.kind not in "biuf":
        known = "Complex data not supported: " * (source.dtype.kind == "c")  # scikit-learn's words
        raise DataError(f"{known}features must be real numbers; got {source.dtype}. Convert them first.")
    check_size(max(source.shape))
    with np.errstate(over="ignore"):  # what overflows is refused below, with its row
        # Values become floats before repeats are added up, which would wrap a small integer type.
        if sparse.issparse(source) and source.format == "coo":
            source = sparse.coo_matrix((source.data.astype(np.float32), source.coords), source.shape)
        elif not sparse.issparse(source):
            source = source.astype(np.float32, copy=False)
        given = sparse.csr_matrix(source)
        stored = given.nnz
        matrix = make_csr(given.data[:stored], given.indices[:stored], given.indptr, given.shape[1])
    if stored and not 0 <= given.indices[:stored].min() <= given.indices[:stored].max() < given.shape[1]:
        raise DataError(f"the matrix has ids outside its {given.shape[1]} columns. Build it again.")
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    if not (finite := np.isfinite(matrix.data)).all():
        position = finite.argmin()
        kind = "NaN" if np.isnan(matrix.data[position]) else "infinite (inf), or too large for float32"
        raise DataError(
            f"the value in row {row_of(matrix, position)}, column {matrix.indices[position]} (from 0) is "
            f"{kind}. Replace it with a finite number."
        )
    return matrix


def as_label_matrix(targets: Any) -> sparse.csr_matrix:
    """A 0/1 matrix, from a sparse one, or from ids: [rows], or [rows, n] with -1 in empty slots."""
    if not sparse.issparse(targets):
        ids = np.asarray(targets).reshape(len(targets), -1)
        if ids.dtype.kind not in "iu":
            raise DataError(
                f"the labels must be ids, which are integers, or a sparse matrix; got {ids.dtype}."
            )
        check_size(width := int(ids.max(initial=0)) + 1)
        offsets = np.arange(len(ids) + 1) * ids.shape[1]
        targets = make_csr((ids >= 0).ravel(), np.maximum(ids, 0).ravel(), offsets, width)
    matrix = as_features(targets)
    return as_indicator(keep_values(matrix, matrix.data != 0, matrix.shape[1]))


def _dense(X: Any) -> np.ndarray:
    try:
        array = np.asarray(X)
        # Mixed data frames give objects, and bfloat16 is no kind that NumPy knows.
        return array.astype(np.float64) if array.dtype.kind in "OV" else _numeric(array)
    except (TypeError, ValueError) as error:
        raise (_NotNumbersError if isinstance(error, TypeError) else DataError)(
            f"features must be a sparse matrix, or rows of numbers of one length ({error}). "
            "Text must be a flat list of strings, for a model that was trained on text."
        ) from None


def _numeric(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "US":
        raise TypeError("got strings")
    return array
