"""The words and subwords that a row shares with a label's text."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from jslide.data.batches import network_inputs
from jslide.inference.requests import Rows
from jslide.inference.row_index import RowIndex, build_index, checked_rows, dots_with, nearest_rows
from jslide.inference.signals.protocol import Evidence, padded_ids
from jslide.io.matrices import keep_values, make_csr, rows_between
from jslide.io.parallel import ordered_map
from jslide.saved.parts import Part, Saved

_PROPOSED, _COMPARED, _POSTINGS = 8, 24, 4096  # for a row, by its words, and again by its subwords
_BLOCK_ROWS = 256


def label_text_part(label_features: csr_matrix) -> Part:
    labels, features = label_features.shape
    index = build_index(label_features, np.ones(features, np.float32), np.ones(labels, bool), _POSTINGS)
    arrays = {
        "values": label_features.data,
        "features": label_features.indices,
        "offsets": label_features.indptr,
    }
    arrays |= {f"index_{name}": array for name, array in index._asdict().items()}
    return Part("label_text", {}, {name: np.array(array) for name, array in arrays.items()})


def label_features_of(saved: Saved) -> csr_matrix | None:
    if (part := saved.part("label_text")) is None:
        return None
    values, ids, offsets = (np.asarray(part.arrays[name]) for name in ("values", "features", "offsets"))
    return checked_rows("label text", values, ids, offsets, (saved.schema.labels, saved.schema.features))


class TextMatches:
    """For each kind of feature: the cosine of row and label, and the share of the label in the row."""

    def __init__(self, labels: csr_matrix, index: RowIndex, kinds: list[np.ndarray]) -> None:
        self._labels, self._index, self._kinds = labels, index.checked(labels.shape), kinds

    @classmethod
    def of(cls, saved: Saved) -> TextMatches | None:
        if (labels := label_features_of(saved)) is None:
            return None
        arrays, featurizer = saved.needed("label_text").arrays, saved.schema.featurizer
        index = RowIndex(*(np.asarray(arrays[f"index_{name}"]) for name in RowIndex._fields))
        if featurizer and featurizer.subwords:
            return cls(labels, index, [~featurizer.is_subword, featurizer.is_subword])
        return cls(labels, index, [np.ones(labels.shape[1], bool)])

    def read(self, rows: Rows, backend: Any) -> Evidence:
        queries = [_only(rows.features, kind) for kind in self._kinds]

        def propose(start: int) -> np.ndarray:
            parts = (rows_between(each, start, start + _BLOCK_ROWS) for each in queries)
            found = (
                nearest_rows(self._index, self._labels, p, _PROPOSED, _POSTINGS, _COMPARED) for p in parts
            )
            return np.hstack([padded_ids(each, _PROPOSED) for each in found])

        def at(some: slice, ids: np.ndarray) -> list[np.ndarray]:
            labels, offsets = self._labels[ids.ravel()], np.arange(len(ids) + 1) * ids.shape[1]
            columns = [np.log1p(np.diff(labels.indptr), dtype=np.float32)]
            for each, kind in zip(queries, self._kinds, strict=True):
                own, query = _only(labels, kind), rows_between(each, some.start, some.stop)
                squares, present = (
                    _with_values(own, np.square(own.data)),
                    _with_values(query, query.data != 0),
                )
                columns += [dots_with(query, own, offsets), dots_with(present, squares, offsets)]
            return [column.reshape(ids.shape) for column in columns]

        return Evidence(np.concatenate(list(ordered_map(propose, range(0, len(rows.own), _BLOCK_ROWS)))), at)


def _only(matrix: csr_matrix, kind: np.ndarray) -> csr_matrix:
    """With the features of one kind, at length 1."""
    return network_inputs(keep_values(matrix, kind[matrix.indices], matrix.shape[1]), 1, normalize=True)


def _with_values(matrix: csr_matrix, values: np.ndarray) -> csr_matrix:
    return make_csr(values, matrix.indices, matrix.indptr, matrix.shape[1])
