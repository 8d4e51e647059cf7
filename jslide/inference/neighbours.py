"""The vote of a row's nearest training rows, which adds to the network's logits.

A hidden vector blurs rare features, and the training rows keep them. The rows, their index and the rule's
constants are among a model's extras, so that every release scores a saved model alike.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from jslide.data.dataset import Dataset, is_small
from jslide.data.schema import Schema
from jslide.errors import ConfigError
from jslide.inference.cues import build_cues, strongest_cues
from jslide.inference.row_index import RowIndex, build_index, largest, nearest_rows
from jslide.io.matrices import make_csr, rows_between
from jslide.io.parallel import MAX_THREADS, ordered_map

if TYPE_CHECKING:
    from jslide.inference.device_index import DeviceIndex

_RULE = "vote_rule"
_KEPT = ("kept_values", "kept_features", "kept_feature_offsets", "kept_labels", "kept_label_offsets")
_INDEX = tuple(f"index_{field}" for field in RowIndex._fields)
_CUES = ("cue_values", "cue_labels", "cue_offsets")
_ALL_POSTINGS = 1 << 29  # rows times a row's budget: small data can afford a closer search
_LEAST_POSTINGS, _MOST_POSTINGS = 2048, 16_384
_IDF_POWER = 0.6
_SAMPLE_VALUES = 1 << 20
_BLOCK_ROWS = 256  # enough that a thread seldom waits for the interpreter's lock
_HOST_ROWS = 16_384  # fewer do not repay compiling the search for an accelerator
_DEVICE_THREADS = 8  # what a device leaves them is short NumPy calls, in which more only queue for the GIL
_AHEAD_ROWS = 1 << 19  # whose bonuses take up to 270 MB
_BLOCK_VALUES = 1 << 22  # the most that a block's scratch arrays should hold


class Rule(NamedTuple):
    """A label's bonus is `weight * log(1 + votes / floor) + cue_weight * cue`.

    The neighbour at rank r, from 0, gives each of its n labels `exp(-damping * cosine) * (cosine / nearest
    cosine) ** focus * (n / mean n) ** -sharing / (rank_offset + r)` votes. A bonus is never negative, so the
    best labels are all among the network's best and those with a bonus. The constants were chosen on rows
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


def default_neighbours(features: csr_matrix) -> int:
    """0 for dense rows, such as embeddings, which have no rare features for an inverted index to use."""
    return 0 if _is_dense(features) else 50


def keep_rows(data: Dataset, neighbours: int | None, row_weights: np.ndarray | None = None) -> dict[str, Any]:
    """The extras with which a model counts votes. A row of weight 0 does not vote."""
    if not neighbours:
        return {}
    x, y = (rows_between(matrix, 0, matrix.shape[0]) for matrix in (data.features, data.labels))
    rule = Rule(neighbours, min(max(_ALL_POSTINGS // max(x.shape[0], 1), _LEAST_POSTINGS), _MOST_POSTINGS))
    if _is_dense(x):
        rule = rule._replace(damping=0, weight=0.5, floor=0.1, cue_weight=0)
    elif is_small(data):  # most neighbours are then far off
        rule = rule._replace(focus=2, floor=0.04)
    weights = np.ones(x.shape[1], np.float32) if _is_dense(x) else _feature_weights(x)
    voters = np.ones(x.shape[0], bool) if row_weights is None else np.asarray(row_weights) > 0
    index = build_index(x, weights, voters, rule.postings)
    cues = build_cues(index, y, rule.postings // 8 if rule.cue_weight else 0)
    # A caller may change its matrices after training, which must not change the model.
    kept = (a.copy() if a.flags.writeable else a for a in (x.data, x.indices, x.indptr, y.indices, y.indptr))
    arrays = *kept, *index, cues.data, cues.indices, cues.indptr
    return {_RULE: np.array(rule, np.float64), **dict(zip(_KEPT + _INDEX + _CUES, arrays, strict=True))}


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


def repays_device(features: csr_matrix) -> bool:
    """Whether so many rows would move the search to an accelerator."""
    return bool(features.shape[0] >= _HOST_ROWS)


class Voters:
    """A model's training rows. Threads may share them."""

    def __init__(self, rule: Rule, rows: Dataset, index: RowIndex, cues: csr_matrix) -> None:
        self.rule, self._rows, self._index, self._cues = rule, rows, index, cues
        count, features = rows.features.shape
        _check_rows("postings", index.places, index.offsets, len(index.shares), len(index.order))
        _check_rows("order", index.order, np.array([0, len(index.order)]), len(index.order), count)
        _check_rows("cues", cues.indices, cues.indptr, len(cues.data), rows.labels.shape[1])
        lists = {len(index.offsets) - 1, cues.shape[0], 2 * len(index.weights)}
        if lists != {2 * features} or {len(index.lengths), rows.labels.shape[0]} != {count}:
            raise ValueError("the kept rows and their index have sizes that do not fit each other")
        self._lock, self._served = threading.Lock(), 0
        self._device: DeviceIndex | None = None
        self._ahead: tuple[csr_matrix, list[csr_matrix]] | None = None  # rows, and their bonuses
        compared = 2 * rule.neighbours
        self._sizes = rule.neighbours, rule.postings, compared
        each = max(rule.postings, compared * (rows.features.nnz + rows.labels.nnz) // max(count, 1))
        self._block = min(max(_BLOCK_VALUES // each, 1), _BLOCK_ROWS)

    @classmethod
    def from_extras(cls, extras: Mapping[str, Any], schema: Schema) -> Voters | None:
        if _RULE not in extras or not extras[_RULE][0]:
            return None
        neighbours, postings, labels, *constants = extras[_RULE].tolist()
        rule, rows = Rule(int(neighbours), int(postings), int(labels), *constants), kept_rows(extras, schema)
        assert rows
        index = RowIndex(*(np.asarray(extras[name]) for name in _INDEX))
        values, ids, offsets = (np.asarray(extras[name]) for name in _CUES)
        return cls(rule, rows, index, make_csr(values, ids, offsets, schema.labels))

    def bonuses(self, features: csr_matrix) -> Iterator[csr_matrix]:
        """[rows, labels], in consecutive blocks. Threads work ahead."""
        ready = self._take_ahead(features)
        rest = rows_between(features, sum(block.shape[0] for block in ready), features.shape[0])
        return itertools.chain(ready, self._count(rest, self._device_for(rest.shape[0])))

    def expect(self, features: csr_matrix, is_asked: Callable[[], bool]) -> None:
        """If the rows repay an accelerator, counts their bonuses there until `is_asked()`.

        They are kept for the next call of `bonuses`, in case it starts with the same rows.
        """
        if not repays_device(features) or is_asked():
            return
        with self._lock:
            self._move()
        if self._device:
            first = rows_between(features, 0, _AHEAD_ROWS)
            ready = list(itertools.takewhile(lambda _: not is_asked(), self._count(first, self._device)))
            self._ahead = rows_between(first, 0, sum(block.shape[0] for block in ready)), ready

    def _take_ahead(self, features: csr_matrix) -> list[csr_matrix]:
        with self._lock:
            ahead, self._ahead = self._ahead, None
        return ahead[1] if ahead and _starts_with(features, ahead[0]) else []

    def _count(self, features: csr_matrix, device: DeviceIndex | None) -> Iterator[csr_matrix]:
        rows, block = features.shape[0], device.block if device else self._block

        def count(start: int) -> csr_matrix:
            queries = rows_between(features, start, min(start + block, rows))
            if device:
                return self._tally(queries, device.nearest_rows(queries))
            return self._tally(queries, nearest_rows(self._index, self._rows.features, queries, *self._sizes))

        starts, threads = range(0, rows, block), _DEVICE_THREADS if device else MAX_THREADS
        return map(count, starts) if rows <= block else ordered_map(count, starts, threads)

    def _device_for(self, rows: int) -> DeviceIndex | None:
        if rows < _BLOCK_ROWS:
            return None
        with self._lock:
            before, self._served = self._served, self._served + rows
            if before < _HOST_ROWS <= self._served:
                self._move()
            return self._device

    def _move(self) -> None:
        from jslide.inference.device_index import DeviceIndex

        self._device = self._device or DeviceIndex.if_useful(self._index, self._rows.features, *self._sizes)

    def _tally(self, queries: csr_matrix, near: csr_matrix) -> csr_matrix:
        rule, rows = self.rule, self._rows
        ranks = np.arange(near.nnz) - np.repeat(near.indptr[:-1], np.diff(near.indptr))
        sizes = np.maximum(rows.labels.indptr[near.indices + 1] - rows.labels.indptr[near.indices], 1)
        shares = (sizes * (rows.labels.shape[0] / max(rows.labels.nnz, 1))) ** -rule.sharing
        shares *= (near.data / near.data[np.arange(near.nnz) - ranks]) ** rule.focus
        near.data = np.exp(-rule.damping * near.data) * (shares / (rule.rank_offset + ranks)).astype(
            np.float32
        )
        votes, cues = near @ rows.labels, strongest_cues(self._cues, queries)
        votes.data, cues.data = rule.weight * np.log1p(votes.data / rule.floor), rule.cue_weight * cues.data
        return largest(votes + cues, rule.labels, ordered=False)


def _starts_with(matrix: csr_matrix, first: csr_matrix) -> bool:
    pairs = (matrix.indptr, first.indptr), (matrix.indices, first.indices), (matrix.data, first.data)
    return all(np.array_equal(whole[: len(part)], part) for whole, part in pairs)


def _is_dense(features: csr_matrix) -> bool:
    return 4 * features.nnz > features.shape[0] * features.shape[1]


def _feature_weights(features: csr_matrix) -> np.ndarray:
    """The power of the inverse document frequency that the values' roots lack. TF-IDF has some already."""
    rows, ones = features.shape[0], np.ones(features.nnz, np.int32)
    # Several times faster than `np.bincount`, which also holds the GIL while training needs it.
    counts = np.ones(rows, np.int32) @ csr_matrix((ones, features.indices, features.indptr), features.shape)
    log_idf = np.log1p(np.log((1 + rows) / (1.0 + counts)))
    sample = slice(None, None, features.nnz // _SAMPLE_VALUES + 1)
    values, ids = features.data[sample], features.indices[sample]
    x, y = log_idf[ids[values != 0]], np.log(np.abs(values[values != 0]), dtype=np.float64)
    present = np.clip(np.mean((x - x.mean()) * y) / (x.var() + 1e-9), 0, 1) if len(x) else 0
    return np.exp((_IDF_POWER - present / 2) * (log_idf - log_idf.max())).astype(np.float32)


def _check_rows(name: str, ids: np.ndarray, offsets: np.ndarray, size: int, width: int) -> None:
    """SciPy's loops trust their ids, and a checksum shows only that a file is as it was written."""
    in_order = len(offsets) and offsets[0] == 0 and offsets[-1] == size and (np.diff(offsets) >= 0).all()
    if not (in_order and ids.shape == (size,) and (not size or 0 <= ids.min() <= ids.max() < width)):
        raise ValueError(f"the kept rows' {name} do not fit the model")
