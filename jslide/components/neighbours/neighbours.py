"""A model's training rows, of which the nearest vote on a row's labels."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy.sparse import csr_matrix

from jslide.components.neighbours.index_cues import build_cues, strongest_cues
from jslide.components.neighbours.row_index import RowIndex, build_index, nearest_rows
from jslide.data.dataset import Dataset
from jslide.data.schema import Schema
from jslide.io.matrices import (
    column_counts,
    largest,
    make_csr,
    padded_ids,
    row_numbers,
    row_sizes,
    row_slices,
    rows_between,
    stacked,
    unit,
)
from jslide.io.parallel import map_blocks
from jslide.scoring.arrays import Array, Lists
from jslide.scoring.change import Change
from jslide.scoring.component import Examples, HostComponent, Rows, heaviest_words
from jslide.scoring.ops import HostInputs
from jslide.storage.trees import Stored

_ALL_POSTINGS = 1 << 29  # rows times a row's budget: small data can afford a closer search
_LEAST_POSTINGS, _MOST_POSTINGS = 2048, 16_384
_IDF_POWER = 0.6
_SAMPLE_VALUES, _SAMPLE_ROWS, _DIRECTIONS = 1 << 20, 4096, 64
_BLOCK_ROWS, _BLOCK_VALUES = 256, 1 << 22  # the second bounds a block's scratch arrays
_VOTED, _CUED, _SHOWN = 16, 8, 3
_SHARPNESS = 15  # of the softmax over the neighbours' cosines in the network


class Neighbour(NamedTuple):
    row: int  # its index among the training rows
    cosine: float
    words: list[str]  # its heaviest


@dataclass(frozen=True)
class Rule(Stored):
    """Where there is no reranker, a label's logit gains `weight * log(1 + votes / floor) + cue_weight * cue`.

    The neighbour at rank r, from 0, gives each of its n labels `exp(-damping * cosine) * (cosine / nearest
    cosine) ** focus * (n / mean n) ** -sharing / (rank_offset + r)` votes. The constants were chosen on rows
    held out of training files.
    """

    neighbours: int
    postings: int  # the most that a row reads of the index
    labels: int = 64  # only this many get their bonus, the largest
    rank_offset: float = 5.0
    damping: float = 1.5  # the network already favours the labels of very close rows
    sharing: float = 0.25
    weight: float = 1.0
    floor: float = 0.06
    cue_weight: float = 2.0
    focus: float = 0.0

    @classmethod
    def of(cls, neighbours: int, data: Dataset) -> Rule:
        rule = cls(
            neighbours, min(max(_ALL_POSTINGS // data.labels.shape[0], _LEAST_POSTINGS), _MOST_POSTINGS)
        )
        if data.is_dense:
            return replace(rule, damping=0.0, weight=0.5, floor=0.1, cue_weight=0.0)
        return replace(rule, focus=2.0, floor=0.04) if data.is_small else rule  # most are then far off


@dataclass(frozen=True, eq=False)
class Neighbours(HostComponent):
    """Found by their features' cosine. For a reranker they vote by that, and again by the network's."""

    kind: ClassVar[str] = "neighbours"
    holds_rows: ClassVar[bool] = True

    rule: Rule
    features: Lists
    labels: Lists
    index: RowIndex
    cues: Lists
    directions: Array | None = None  # [width, n]: those in which the rows' hidden vectors differ most
    vectors: Array | None = None  # [rows, n] int8. With none, the rule gives a bonus
    weights: Array | None = None  # of the rows, with a mean of 1
    words: Lists | None = None  # this and the next tell a row that is given again
    ids: Array | None = None  # the bytes of a JSON list

    @classmethod
    def fit(cls, examples: Examples) -> Self | None:
        if not examples.config.neighbours:
            return None
        data, rule = examples.data, Rule.of(examples.config.neighbours, examples.data)
        x, y = data.features.copy(), data.labels.copy()  # the caller may change its own
        weights = None if data.weights is None else np.asarray(data.weights / data.weights.mean(), np.float32)
        index = build_index(
            x, np.ones(x.shape[1], np.float32) if data.is_dense else _feature_weights(x), rule.postings
        )
        votes = y if weights is None else y.multiply(np.minimum(weights, 1)[:, None]).tocsr()
        cues = build_cues(index, votes, rule.postings // 8 if rule.cue_weight else 0)
        words = None if data.words is None else Lists.of_ids(data.words)
        ids = (
            None if data.row_ids is None else np.frombuffer(json.dumps(list(data.row_ids)).encode(), np.uint8)
        )
        fitted = cls(
            rule, Lists.of(x), Lists.of_ids(y), index, Lists.of(cues), None, None, weights, words, ids
        )
        if not examples.has_reranker:
            return fitted
        hidden = examples.queries("network")
        sample = unit(hidden[:: -(-len(hidden) // _SAMPLE_ROWS)])
        directions = np.ascontiguousarray(np.linalg.eigh(sample.T @ sample)[1][:, -_DIRECTIONS:])
        return replace(
            fitted, directions=directions, vectors=np.rint(127 * unit(hidden @ directions)).astype(np.int8)
        )

    def check(self) -> None:
        sizes = {
            len(each)
            for each in (self.features, self.labels, self.index.lengths, self.vectors)
            if each is not None
        }
        if len(sizes) > 1 or len(self.cues) != 2 * len(self.index.weights):
            raise ValueError("the kept rows' arrays do not fit each other")
        _ = self._matrices

    def dataset(self, schema: Schema) -> Dataset:
        """The rows, with the sizes of a model that may have more features and labels."""
        words = None if self.words is None else self.words.matrix(schema.features)
        features, labels = self.features.matrix(schema.features), self.labels.matrix(schema.labels)
        ids = None if self.ids is None else json.loads(self.ids.tobytes())
        return Dataset(features, labels, row_ids=ids, words=words, weights=self.weights)

    def read(self, rows: Rows) -> HostInputs:
        queries, (_, labels, cues) = rows.given.features, self._matrices
        near = self.nearest(queries)
        cued, row_of = _by_block(functools.partial(strongest_cues, cues), queries), row_numbers(near)
        ranks, sizes = np.arange(near.nnz) - near.indptr[row_of], row_sizes(labels)[near.indices]
        weights = 1 if self.weights is None else self.weights[near.indices]

        def votes(values: Array) -> csr_matrix:
            return make_csr(values, near.indices, near.indptr, near.shape[1]) @ labels

        if self.vectors is None:
            rule, mean_size = self.rule, max(labels.nnz, 1) / labels.shape[0]
            shares = (np.maximum(sizes, 1) / mean_size) ** -rule.sharing * np.exp(-rule.damping * near.data)
            shares *= (near.data / near.data[near.indptr[row_of]]) ** rule.focus
            voted = votes(weights * shares / (rule.rank_offset + ranks))
            voted.data = rule.weight * np.log1p(voted.data / rule.floor)
            bonus = largest(voted + rule.cue_weight * cued, rule.labels, ordered=False)
            return {"proposed": padded_ids(bonus, rule.labels), "bonus": bonus}
        hidden, count = unit(rows.queries("network") @ self.directions) / 127, queries.shape[0]
        powers = weights * np.exp(_SHARPNESS * (np.vecdot(self.vectors[near.indices], hidden[row_of]) - 1))
        totals = np.bincount(row_of, powers, count)
        by_rank, by_network = votes(weights * near.data / (3 + ranks)), powers / totals[row_of]
        return {
            "proposed": np.hstack([padded_ids(by_rank, _VOTED), padded_ids(cued, _CUED)]),
            "by_rank": by_rank.sqrt(),
            "by_network": votes(by_network).sqrt(),
            "nearest": votes((np.minimum(weights, 1) * near.data) ** 8).power(0.125),  # nearly the largest
            "cue": cued,
            "closeness": np.maximum(1 + np.log(totals + 1e-13) / _SHARPNESS, 0).astype(np.float32)[:, None],
            "labels": np.log1p(np.bincount(row_of, by_network * sizes, count)).astype(np.float32)[:, None],
        }

    def nearest(self, queries: csr_matrix) -> csr_matrix:
        """[queries, rows]: the cosines of each one's neighbours, stored nearest first."""
        rule, features = self.rule, self._matrices[0]
        each = max(rule.postings, 2 * rule.neighbours * features.nnz // features.shape[0])
        sizes = rule.neighbours, rule.postings, 2 * rule.neighbours
        rows = min(max(_BLOCK_VALUES // each, 1), _BLOCK_ROWS)
        return _by_block(lambda block: nearest_rows(self.index, features, block, *sizes), queries, rows)

    def relabel(self, change: Change) -> Self:
        labels, cues = (change.columns(each.matrix(len(change.moves))) for each in (self.labels, self.cues))
        cues.resize(2 * change.schema.features, cues.shape[1])
        index = self.index.with_features(change.schema.features)
        return replace(self, labels=Lists.of_ids(labels), cues=Lists.of(cues), index=index)

    def explain(self, rows: Rows, labels: Array, schema: Schema) -> dict[str, list[Any]]:
        near, (features, kept, _) = self.nearest(rows.given.features), self._matrices
        pairs = zip(near.indices.tolist(), near.data.tolist(), strict=True)
        found = [
            Neighbour(i, round(c, 4), heaviest_words(schema, rows_between(features, i, i + 1)))
            for i, c in pairs
        ]
        owns = [rows_between(kept, each.row, each.row + 1).indices for each in found]
        return {
            "rows": [
                [n for n, own in zip(found, owns, strict=True) if label in own][:_SHOWN] for label in labels
            ]
        }

    @functools.cached_property
    def _matrices(self) -> tuple[csr_matrix, csr_matrix, csr_matrix]:
        labels = int(max(self.labels.ids.max(initial=0), self.cues.ids.max(initial=0))) + 1
        return (
            self.features.matrix(len(self.index.weights)),
            self.labels.matrix(labels),
            self.cues.matrix(labels),
        )


def _by_block(
    function: Callable[[csr_matrix], csr_matrix], queries: csr_matrix, rows: int = _BLOCK_ROWS
) -> csr_matrix:
    return stacked(map_blocks(function, list(row_slices(queries, rows))))


def _feature_weights(features: csr_matrix) -> Array:
    """The power of the inverse document frequency that the values' roots lack. TF-IDF has some already."""
    log_idf = np.log1p(np.log((1 + features.shape[0]) / (1.0 + column_counts(features))))
    sample = slice(None, None, features.nnz // _SAMPLE_VALUES + 1)
    values, ids = features.data[sample], features.indices[sample]
    x, y = log_idf[ids[values != 0]], np.log(np.abs(values[values != 0]), dtype=np.float64)
    present = np.clip(np.mean((x - x.mean()) * y) / (x.var() + 1e-9), 0, 1) if len(x) else 0
    return np.exp((_IDF_POWER - present / 2) * (log_idf - log_idf.max())).astype(np.float32)
