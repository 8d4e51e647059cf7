"""The vote of a row's nearest training rows, which is added to the network's logits. This file imports no JAX.

A hidden vector blurs rare features, and the training rows keep them. The rows, their index and the rule's
constants are among a model's extras, so that every release scores a saved model alike.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from jslide.data.dataset import Dataset
from jslide.data.matrices import make_csr
from jslide.data.parallel import ordered_map
from jslide.data.schema import Schema
from jslide.errors import ConfigError
from jslide.inference.row_index import RowIndex, build_index, largest, nearest_rows, rows_between

_RULE = "vote_rule"
_KEPT = ("kept_values", "kept_features", "kept_feature_offsets", "kept_labels", "kept_label_offsets")
_INDEX = tuple(f"index_{field}" for field in RowIndex._fields)
_BLOCK_ROWS = 256  # enough that a thread seldom waits for the interpreter's lock
_BLOCK_VALUES = 1 << 22  # the most that a block's scratch arrays should hold


class Rule(NamedTuple):
    """The neighbour at rank r, from 0, gives each of its labels 1 / (rank_offset + r) votes.

    A label's bonus is `weight * log(1 + votes / floor)`. It is never negative, and 0 without votes, so the
    best labels are all among the network's best and those with votes.
    """

    neighbours: int
    postings: int = 2048  # the most that a row reads of the index
    labels: int = 64  # only this many, those with the most votes, get a bonus
    rank_offset: float = 5.0
    weight: float = 0.8
    floor: float = 0.1


def keep_rows(data: Dataset, neighbours: int | None, row_weights: np.ndarray | None = None) -> dict[str, Any]:
    """The extras with which a model counts votes. They share `data`'s arrays. Rows of weight 0 do not vote."""
    if not neighbours:
        return {}
    rule, x, y = Rule(neighbours), data.features, data.labels
    voters = np.ones(x.shape[0], bool) if row_weights is None else np.asarray(row_weights) > 0
    x, y = (make_csr(m.data[: m.nnz], m.indices[: m.nnz], m.indptr, m.shape[1]) for m in (x, y))
    arrays = x.data, x.indices, x.indptr, y.indices, y.indptr, *build_index(x, voters, rule.postings)
    return {_RULE: np.array(rule, np.float64), **dict(zip(_KEPT + _INDEX, arrays, strict=True))}


def kept_rows(extras: Mapping[str, Any], schema: Schema) -> Dataset | None:
    """What `keep_rows` was given."""
    if _RULE not in extras:
        return None
    values, features, feature_offsets, labels, label_offsets = (np.asarray(extras[name]) for name in _KEPT)
    _check_rows("features", features, feature_offsets, len(values), schema.features)
    _check_rows("labels", labels, label_offsets, len(labels), schema.labels)
    return Dataset(
        make_csr(values, features, feature_offsets, schema.features),
        make_csr(None, labels, label_offsets, schema.labels),
    )


def with_neighbours(extras: Mapping[str, Any], neighbours: int) -> dict[str, Any]:
    """`extras`, with another number of voters for each row."""
    if _RULE in extras:
        return {**extras, _RULE: np.array([neighbours, *extras[_RULE][1:]], np.float64)}
    if neighbours:
        raise ConfigError(
            "the model kept no training rows, so neighbours must be 0. Train it with neighbours."
        )
    return dict(extras)


class Voters:
    """A model's training rows. Threads may share them."""

    def __init__(self, rule: Rule, rows: Dataset, index: RowIndex) -> None:
        self.rule, self._rows, self._index = rule, rows, index
        count, features = rows.features.shape
        _check_rows("postings", index.places, index.offsets, len(index.shares), len(index.order))
        _check_rows("order", index.order, np.array([0, len(index.order)]), len(index.order), count)
        if (len(index.offsets), len(index.lengths), rows.labels.shape[0]) != (2 * features + 1, count, count):
            raise ValueError("the kept rows and their index have sizes that do not fit each other")
        self._compared = 2 * rule.neighbours
        each = max(rule.postings, self._compared * (rows.features.nnz + rows.labels.nnz) // max(count, 1))
        self._block = min(max(_BLOCK_VALUES // each, 1), _BLOCK_ROWS)

    @classmethod
    def from_extras(cls, extras: Mapping[str, Any], schema: Schema) -> Voters | None:
        if _RULE not in extras or not extras[_RULE][0]:
            return None
        neighbours, postings, labels, *constants = extras[_RULE].tolist()
        rule, rows = Rule(int(neighbours), int(postings), int(labels), *constants), kept_rows(extras, schema)
        assert rows
        return cls(rule, rows, RowIndex(*(np.asarray(extras[name]) for name in _INDEX)))

    def bonuses(self, features: csr_matrix, spans: Iterable[tuple[int, int]]) -> Iterator[list[csr_matrix]]:
        """For each span of rows, their [rows, labels] bonuses in consecutive blocks. Threads work ahead."""
        starts = ((start, stop, range(start, stop, self._block)) for start, stop in spans)
        ahead, behind = itertools.tee(starts)
        blocks = (
            rows_between(features, at, min(at + self._block, stop)) for _, stop, ats in ahead for at in ats
        )
        results = (map if features.shape[0] <= self._block else ordered_map)(self._count, blocks)
        for _, _, ats in behind:
            yield list(itertools.islice(results, len(ats)))

    def _count(self, queries: csr_matrix) -> csr_matrix:
        rule, rows = self.rule, self._rows
        near = nearest_rows(
            self._index, rows.features, queries, rule.neighbours, rule.postings, self._compared
        )
        ranks = np.arange(near.nnz) - np.repeat(near.indptr[:-1], np.diff(near.indptr))
        near.data = (1 / (rule.rank_offset + ranks)).astype(np.float32)
        votes = largest(near @ rows.labels, rule.labels, ordered=False)
        votes.data = rule.weight * np.log1p(votes.data / rule.floor)
        return votes


def _check_rows(name: str, ids: np.ndarray, offsets: np.ndarray, size: int, width: int) -> None:
    """SciPy's loops trust their ids, and a checksum shows only that a file is as it was written."""
    in_order = len(offsets) and offsets[0] == 0 and offsets[-1] == size and (np.diff(offsets) >= 0).all()
    if not (in_order and ids.shape == (size,) and (not size or 0 <= ids.min() <= ids.max() < width)):
        raise ValueError(f"the kept rows' {name} do not fit the model")
