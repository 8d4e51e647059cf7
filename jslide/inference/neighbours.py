"""A model's training rows, and the vote of the nearest that adds to the logits where there is no ranker.

A hidden vector blurs rare features, and the training rows keep them. The rows, their index and the rule's
constants are a part of the model, so that every release scores a saved model alike.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy.sparse import csr_matrix, vstack

from jslide.data.dataset import Dataset, is_small
from jslide.data.schema import Schema
from jslide.errors import ConfigError
from jslide.inference.cues import build_cues, strongest_cues
from jslide.inference.row_index import RowIndex, build_index, checked_rows, largest, nearest_rows
from jslide.io.matrices import merge_columns, rows_between, spans
from jslide.io.parallel import MAX_THREADS, map_blocks
from jslide.saved.parts import Part, Saved

Result = TypeVar("Result")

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
_DEVICE_THREADS = 4  # what a device leaves them is short NumPy calls, in which more only queue for the GIL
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


def keep_rows(data: Dataset, neighbours: int | None, row_weights: np.ndarray | None = None) -> list[Part]:
    """The part, if any, with which a model counts votes. A row of weight 0 does not vote."""
    if not neighbours:
        return []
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
    return [
        Part(
            "vote",
            {},
            {_RULE: np.array(rule, np.float64)} | dict(zip(_KEPT + _INDEX + _CUES, arrays, strict=True)),
        )
    ]


def kept_rows(saved: Saved) -> Dataset | None:
    """What `keep_rows` was given."""
    if (part := saved.part("vote")) is None:
        return None
    arrays, schema = part.arrays, saved.schema
    values, features, feature_offsets, labels, label_offsets = (np.asarray(arrays[name]) for name in _KEPT)
    rows = len(feature_offsets) - 1
    return Dataset(
        checked_rows("features", values, features, feature_offsets, (rows, schema.features)),
        checked_rows("labels", None, labels, label_offsets, (rows, schema.labels)),
    )


def moved_vote(saved: Saved, moves: np.ndarray, schema: Schema) -> Part:
    """Its part for `schema`, which may have more features. `moves` has each label's new id, or -1."""
    arrays, rows, more = (
        saved.needed("vote").arrays,
        kept_rows(saved),
        schema.features - saved.schema.features,
    )
    assert rows
    labels = merge_columns(rows.labels, moves, schema.labels)
    cues = merge_columns(_cues_of(saved), moves, schema.labels)
    moved = {
        "kept_labels": labels.indices,
        "kept_label_offsets": labels.indptr,
        "index_weights": np.pad(arrays["index_weights"], (0, more), "maximum"),
        "index_offsets": np.pad(arrays["index_offsets"], (0, 2 * more), "edge"),
        "cue_values": cues.data,
        "cue_labels": cues.indices,
        "cue_offsets": np.pad(cues.indptr, (0, 2 * more), "edge"),
    }
    return Part("vote", {}, arrays | moved)


def with_shorter_lists(saved: Saved, share: float) -> Saved:
    """`saved`, with no list of its index longer than this share of what a row may read."""
    if (vote := saved.part("vote")) is None:
        return saved
    offsets, longest = (
        np.asarray(vote.arrays["index_offsets"]),
        int(share * Rule(*vote.arrays[_RULE]).postings),
    )
    at, offsets = spans(offsets[:-1], np.minimum(np.diff(offsets), longest))
    shorter = {name: vote.arrays[name][at] for name in ("index_places", "index_shares")}
    new = Part("vote", {}, vote.arrays | shorter | {"index_offsets": offsets.astype(np.int32)})
    return saved._replace(parts=[new if part is vote else part for part in saved.parts])


def with_neighbours(saved: Saved, neighbours: int) -> Saved:
    """`saved`, with another number of voters for each row."""
    if (vote := saved.part("vote")) is None and neighbours:
        raise ConfigError(
            "the model kept no training rows, so neighbours must be 0. Train it with neighbours."
        )
    parts = [part for part in saved.parts if part is not vote]
    if vote:
        parts.append(
            Part(
                "vote", {}, vote.arrays | {_RULE: np.array([neighbours, *vote.arrays[_RULE][1:]], np.float64)}
            )
        )
    return saved._replace(parts=parts, settings=saved.settings | {"neighbours": neighbours})


class Voters:
    """A model's training rows. Threads may share them."""

    def __init__(self, rule: Rule, rows: Dataset, index: RowIndex, cues: csr_matrix) -> None:
        self.rule, self.rows, self.cues, self._index = rule, rows, cues, index.checked(rows.features.shape)
        count = rows.features.shape[0]
        self._lock, self._served = threading.Lock(), 0
        self._device: Any = None
        compared = 2 * rule.neighbours
        self._sizes = rule.neighbours, rule.postings, compared
        each = max(rule.postings, compared * (rows.features.nnz + rows.labels.nnz) // max(count, 1))
        self._block = min(max(_BLOCK_VALUES // each, 1), _BLOCK_ROWS)

    @classmethod
    def of(cls, saved: Saved) -> Voters | None:
        if (part := saved.part("vote")) is None or not (arrays := part.arrays)[_RULE][0]:
            return None
        neighbours, postings, labels, *constants = arrays[_RULE].tolist()
        rule, rows = Rule(int(neighbours), int(postings), int(labels), *constants), kept_rows(saved)
        assert rows
        index = RowIndex(*(np.asarray(arrays[name]) for name in _INDEX))
        return cls(rule, rows, index, _cues_of(saved))

    def bonuses(self, features: csr_matrix, backend: Any) -> csr_matrix:
        """[rows, labels], by the rule."""
        blocks = self.map_nearest(lambda _, *given: self._tally(*given), features, backend)
        return blocks[0] if len(blocks) == 1 else vstack(blocks)

    def map_nearest(
        self, function: Callable[[slice, csr_matrix, csr_matrix], Result], features: csr_matrix, backend: Any
    ) -> list[Result]:
        """`function(slice, its rows, their nearest rows)` for each block of `features`.

        The search moves to the back end's device once it has been asked for many rows.
        """
        rows = features.shape[0]
        device = self._device_for(rows, backend) if rows >= _BLOCK_ROWS else None
        block, threads = (device.block, _DEVICE_THREADS) if device else (self._block, MAX_THREADS)

        def count(start: int) -> Result:
            some = slice(start, min(start + block, rows))
            queries = rows_between(features, some.start, some.stop)
            if device:
                return function(some, queries, device.nearest_rows(queries))
            return function(
                some, queries, nearest_rows(self._index, self.rows.features, queries, *self._sizes)
            )

        return map_blocks(count, range(0, max(rows, 1), block), threads)

    def _device_for(self, rows: int, backend: Any) -> Any:
        if not hasattr(backend, "row_search"):
            return None
        with self._lock:
            before, self._served = self._served, self._served + rows
            if before < _HOST_ROWS <= self._served:
                self._device = backend.row_search(self._index, self.rows.features, *self._sizes)
        return self._device

    def _tally(self, queries: csr_matrix, near: csr_matrix) -> csr_matrix:
        rule, rows = self.rule, self.rows
        ranks = np.arange(near.nnz) - np.repeat(near.indptr[:-1], np.diff(near.indptr))
        sizes = np.maximum(rows.labels.indptr[near.indices + 1] - rows.labels.indptr[near.indices], 1)
        shares = (sizes * (rows.labels.shape[0] / max(rows.labels.nnz, 1))) ** -rule.sharing
        shares *= (near.data / near.data[np.arange(near.nnz) - ranks]) ** rule.focus
        near.data = np.exp(-rule.damping * near.data) * (shares / (rule.rank_offset + ranks)).astype(
            np.float32
        )
        votes = near @ rows.labels
        cues = strongest_cues(self.cues, queries).matrix(0, *votes.shape)
        votes.data, cues.data = rule.weight * np.log1p(votes.data / rule.floor), rule.cue_weight * cues.data
        return largest(votes + cues, rule.labels, ordered=False)


def _cues_of(saved: Saved) -> csr_matrix:
    values, ids, offsets = (np.asarray(saved.needed("vote").arrays[name]) for name in _CUES)
    return checked_rows("cues", values, ids, offsets, (2 * saved.schema.features, saved.schema.labels))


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
