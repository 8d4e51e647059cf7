"""The words and subwords that a row shares with a label's text."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from jslide.inference.requests import Rows
from jslide.inference.row_index import RowIndex, build_index, checked_rows, nearest_rows, query_values
from jslide.inference.signals.protocol import Evidence, padded_ids
from jslide.io.matrices import make_csr, offsets_of, row_numbers, row_sizes, rows_at, rows_between
from jslide.io.parallel import map_blocks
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

    def __init__(self, labels: csr_matrix, index: RowIndex, is_subword: np.ndarray | None) -> None:
        self._labels, self._index = labels, index.checked(labels.shape)
        self._kinds = 1 if is_subword is None else 2
        self._kind_of = np.zeros(labels.shape[1], bool) if is_subword is None else is_subword
        squares = make_csr(np.square(labels.data), labels.indices, labels.indptr, labels.shape[1])
        lengths = np.sqrt(squares @ (self._kind_of[:, None] == np.arange(self._kinds)).astype(np.float32))
        self._lengths = lengths + (lengths == 0)  # [labels, kinds]

    @classmethod
    def of(cls, saved: Saved) -> TextMatches | None:
        if (labels := label_features_of(saved)) is None:
            return None
        arrays, featurizer = saved.needed("label_text").arrays, saved.schema.featurizer
        index = RowIndex(*(np.asarray(arrays[f"index_{name}"]) for name in RowIndex._fields))
        return cls(labels, index, featurizer.is_subword if featurizer and featurizer.subwords else None)

    def read(self, rows: Rows, backend: Any) -> Evidence:
        features, count, kinds = rows.features, len(rows.own), self._kinds
        groups = kinds * row_numbers(features) + self._kind_of[features.indices]
        lengths = np.sqrt(np.bincount(groups, np.square(features.data, dtype=np.float64)))
        values, order = features.data / (lengths + (lengths == 0))[groups], groups.argsort(kind="stable")
        # In both, each kind of a row's features has length 1. In the second, it is a row of its own.
        queries = make_csr(values, features.indices, features.indptr, features.shape[1])
        offsets = offsets_of(np.bincount(groups, minlength=kinds * count))
        by_kind = make_csr(values[order], features.indices[order], offsets, features.shape[1])

        def propose(start: int) -> np.ndarray:
            part = rows_between(by_kind, start, start + _BLOCK_ROWS)
            found = nearest_rows(self._index, self._labels, part, _PROPOSED, _POSTINGS, _COMPARED)
            return padded_ids(found, _PROPOSED)

        proposed = np.concatenate(map_blocks(propose, range(0, kinds * count, _BLOCK_ROWS)))
        return Evidence(
            proposed.reshape(count, -1),
            lambda some, ids: self._matches(rows_between(queries, some.start, some.stop), ids),
        )

    def _matches(self, queries: csr_matrix, ids: np.ndarray) -> list[np.ndarray]:
        labels = rows_at(self._labels, flat := ids.ravel())
        of_query = query_values(queries, labels, np.arange(len(ids) + 1) * ids.shape[1])
        (shared,) = of_query.nonzero()
        pairs = labels.indptr.searchsorted(shared, "right") - 1  # of row and label, that each is from
        kinds = self._kind_of[labels.indices[shared]].astype(int)
        of_label, groups = labels.data[shared] / self._lengths[flat[pairs], kinds], kinds * ids.size + pairs
        cosines, shares = (
            np.bincount(groups, of_label * other, self._kinds * ids.size).reshape(-1, *ids.shape)
            for other in (of_query[shared], of_label)
        )
        sizes = np.log1p(row_sizes(labels), dtype=np.float32).reshape(ids.shape)
        return [sizes, *itertools.chain(*zip(cosines, shares, strict=True))]
