"""A smaller model that predicts nearly the same."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from jslide.inference.host import buckets
from jslide.inference.host.backend import label_table_of
from jslide.inference.neighbours import kept_rows, with_shorter_lists
from jslide.inference.signals.label_text import label_features_of
from jslide.io.matrices import column_counts
from jslide.saved.packed import ByteTable, Deflated, is_packed
from jslide.saved.parts import Part, Saved

_TABLES = ("input_table", "label_table", "words")
_INDEXES = ("vote", "label_text")  # the parts that hold sparse rows, and their postings
_ROUNDED = {"kept_values": 4, "index_shares": 3, "cue_values": 4}  # the bits that each keeps of its 23
_LEAST_DEFLATED = 64  # values. Shorter vectors hold settings
_PRUNED_SHARE = 0.07  # of all the uses of features in the training rows
_LIST_SHARE = 1 / 16  # of all the postings that a row may read, the most that one feature keeps
_INDEXED_LABELS = 4096  # fewer are all scored about as quickly as an index is read


def compacted(saved: Saved) -> Saved:
    """`saved` must be on the host. What is packed already stays as it is."""
    is_kept, saved = _common_features(saved), with_shorter_lists(saved, _LIST_SHARE)

    def pack(part: Part, name: str, array: Any) -> Any:
        if is_packed(array):
            return array
        if name in _TABLES:
            return ByteTable.of(array, is_kept if name == "input_table" else None)
        if part.kind in _INDEXES and len(array) >= _LEAST_DEFLATED:
            return Deflated.of(_rounded(array, _ROUNDED[name]) if name in _ROUNDED else array)
        return array

    parts = [
        dataclasses.replace(part, arrays={name: pack(part, name, a) for name, a in part.arrays.items()})
        for part in saved.parts
    ]
    is_searched = not saved.part("transformer") and saved.settings.get("sampler") != "per_row"
    if is_searched and saved.schema.labels >= _INDEXED_LABELS and not saved.part(buckets.KIND):
        parts.append(buckets.LabelBuckets.build(label_table_of(parts[1])).to_part())
    return saved._replace(parts=parts)


def _common_features(saved: Saved) -> np.ndarray | None:
    """Marks those that the network keeps. The neighbours and the label text still read all.

    The rarest go, count by count, while they make up a small share of all uses. So small data loses none.
    """
    if rows := kept_rows(saved):
        counts = column_counts(rows.features)
    elif featurizer := saved.schema.featurizer:
        counts = np.rint(saved.training_rows / np.exp(featurizer.idf - 1)).astype(np.int64)
    else:
        return None
    uses = np.bincount(counts, counts).cumsum()
    is_kept = uses[counts] > _PRUNED_SHARE * uses[-1]
    if (labels := label_features_of(saved)) is not None:
        is_kept[labels.indices] = True
    return is_kept


def _rounded(values: np.ndarray, bits: int) -> np.ndarray:
    """Float32 values whose other bits are zeros, which take no room once compressed."""
    step = 1 << (23 - bits)
    rounded = ((values.view(np.uint32) + step // 2) // step * step).view(np.float32)
    return np.where(np.isfinite(rounded), rounded, values)
