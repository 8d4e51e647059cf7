"""Layouts with two files: finding the second, and reading a pair of matrices, binary or text."""

from __future__ import annotations

import os
import re

import numpy as np
from scipy import sparse

from jslide.errors import DataError
from jslide.io.arrays import as_features
from jslide.io.formats import holds_plain_lines
from jslide.io.matrices import Numbered, keep_values, row_of
from jslide.io.options import ReadOptions
from jslide.io.shards import is_sharded, shard_paths
from jslide.io.streams import TextFile, check_file, is_regular, split_sheet
from jslide.io.xmc import XmcReader, first_content, parse_header

# From the name of a features file to that of its labels, likeliest first.
_SIBLINGS = (
    (r"X_Xf", "X_Y"),
    (r"ft_mat", "lbl_mat"),
    (r"(?<![A-Za-z])X(?![A-Za-z])", "Y"),
    (r"(?<![A-Za-z])[Xx](?![A-Za-z])", "y"),
    (r"^X\.(\w+)\..*$", r"Y.\1.npz"),  # X.trn.tfidf.npz and X.trn.npy go with Y.trn.npz
    (r"(?<![A-Za-z])X(t|v|te|tr|test|train)(?![A-Za-z])", r"Y\1"),
    (r"features|(raw_)?texts?", "labels"),
)
# A COO or CSC file can claim any number of rows at no cost, and converting it allocates for each.
_MAX_EMPTY_ROWS = 50_000_000


def split_source(source: str) -> tuple[str, str | None]:
    """The features path, and the labels path if `source` is FEATURES,LABELS. A name may hold commas."""
    if "," not in source or os.path.exists(split_sheet(source)[0]):
        return source, None
    cuts = [(source[:at], source[at + 1 :]) for at, mark in enumerate(source) if mark == ","]
    features, labels = max(cuts, key=lambda cut: sum(map(os.path.exists, cut)))
    # A shell expands ~ only at the start of an argument.
    labels = labels if os.path.exists(labels) else os.path.expanduser(labels)
    return (features, labels) if os.path.exists(features) or os.path.exists(labels) else (source, None)


def source_files(source: str) -> list[str]:
    """Every file that `source` names."""
    features, labels = split_source(source)
    paths = shard_paths(features) if labels is None else [features, labels]
    return [split_sheet(path)[0] for path in paths]


def is_binary(path: str, options: ReadOptions) -> bool:
    return options.format == "npz" or path.lower().endswith((".npz", ".npy"))


def labelled_paths(source: str, options: ReadOptions) -> tuple[str, ...]:
    """The files that hold the rows and their labels: one, a pair, or shards."""
    features, labels = split_source(source)
    if labels is None and is_sharded(features):
        return tuple(shard_paths(features))
    check_file(features)
    if labels is None:
        beside = next(filter(os.path.isfile, _siblings(features)), None)
        is_matrix = is_binary(features, options) or _is_split(features, options)
        labels = beside if is_matrix or (beside and _is_plain(features, options)) else None
        if is_matrix and labels is None:
            raise DataError(
                "this is one matrix, and no file of labels was found beside it (such as Y.trn.npz for "
                "X.trn.npz, or trn_X_Y.txt for trn_X_Xf.txt). Give both files, as FEATURES,LABELS.",
                features,
                None if is_binary(features, options) else 1,
            )
    return (features,) if labels is None else (features, labels)


def _is_split(path: str, options: ReadOptions) -> bool:
    if options.format != "auto" or not is_regular(path):
        return options.format == "split"
    with TextFile(path, options.encoding) as file:
        header = None if file.binary_format() else parse_header(first_content(file.head()))
    return header is not None and header.labels is None


def _is_plain(path: str, options: ReadOptions) -> bool:
    if not is_regular(path):
        return False
    with TextFile(path, options.encoding) as file:
        return holds_plain_lines(file, options)


def _siblings(path: str) -> list[str]:
    folder, name = os.path.split(path)
    names = [other for rule, to in _SIBLINGS if (other := re.sub(rule, to, name, count=1)) != name]
    # PECOS's data sets keep X in a tfidf-* folder, and Y one level up.
    nested = os.path.basename(os.path.abspath(folder)).startswith("tfidf")
    folders = [folder, os.path.join(folder, os.pardir)] if nested else [folder]
    return [os.path.join(place, other) for place in folders for other in names]


def read_pair(source: str | TextFile, labels_path: str, options: ReadOptions) -> Numbered:
    """`source` is the features' path, or their file if that is open already."""
    check_file(labels_path)
    features, feature_line = read_matrix(source, options)
    labels, label_line = read_matrix(labels_path, options)
    if features.shape[0] != labels.shape[0]:
        raise DataError(
            f"it has {labels.shape[0]} rows, but {getattr(source, 'name', source)} has {features.shape[0]}. "
            "Both files must come from the same split.",
            labels_path,
        )
    return features, marked_labels(labels, labels_path), True, feature_line, label_line


def marked_labels(labels: sparse.csr_matrix, path: str) -> sparse.csr_matrix:
    """1 where `labels` is positive."""
    if (negative := labels.data < 0).any():
        raise DataError(
            f"row {row_of(labels, negative.argmax())} (from 0) has a negative value. A label is marked by a "
            "positive one; are the files in the order FEATURES,LABELS?",
            path,
        )
    labels = keep_values(labels, labels.data > 0, labels.shape[1])
    labels.data[:] = 1
    return labels


def read_matrix(source: str | TextFile, options: ReadOptions) -> tuple[sparse.csr_matrix, int | None]:
    if isinstance(source, TextFile):
        matrix, _, _, line, _ = XmcReader(source, one_matrix=True).read()
        return matrix, line
    if is_binary(source, options):
        return read_binary(source), None
    with TextFile(source, options.encoding) as file:
        return read_matrix(file, options)


def read_binary(path: str) -> sparse.csr_matrix:
    """A matrix saved by `scipy.sparse.save_npz` or `numpy.save`. Neither is allowed to unpickle."""
    check_file(path)
    try:
        if path.lower().endswith(".npy"):
            matrix = np.lib.format.open_memmap(path, mode="r")
        else:
            with open(path, "rb") as file:
                if file.read(2) != b"PK":
                    raise ValueError("it is not a zip archive")
                file.seek(0)
                matrix = sparse.load_npz(file)
            if hasattr(matrix, "check_format"):
                matrix.check_format(full_check=True)  # SciPy's loops trust the offsets and ids
            if matrix.format != "csr" and matrix.shape[0] > matrix.nnz + _MAX_EMPTY_ROWS:
                raise ValueError(f"it claims {matrix.shape[0]:,} rows for {matrix.nnz:,} values")
    except Exception as error:  # zipfile, zlib, NumPy and SciPy each raise kinds of their own for damage
        raise DataError(
            f"cannot be read as a matrix ({error}). Save it again with scipy.sparse.save_npz.", path
        ) from None
    try:
        return as_features(matrix)
    except DataError as error:
        raise DataError(error.cause, path) from None
