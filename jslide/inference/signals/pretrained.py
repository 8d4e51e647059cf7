"""What a pretrained encoder says: a row's cosine with each label, and the labels of its nearest rows."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from scipy import special
from scipy.sparse import csr_matrix

from jslide.inference.requests import Rows
from jslide.inference.row_index import checked_rows, largest
from jslide.inference.signals.protocol import Evidence, padded_ids
from jslide.io.matrices import make_csr, unit
from jslide.saved.parts import Part, Saved
from jslide.saved.transformer import vectors_part

_PROPOSED, _NEIGHBOURS, _VOTED = 24, 32, 8
_SHARPNESS = 20  # of the softmax over the neighbours' cosines


class TextCosines:
    """The encoder never trained on the rows that were held out, so it has label counts of its own."""

    def __init__(self, head: Part) -> None:
        self._head = head

    @classmethod
    def of(cls, saved: Saved) -> TextCosines | None:
        return cls(part) if (part := saved.part("text_head")) else None

    def read(self, rows: Rows, backend: Any) -> Evidence:
        (labels, scale), arrays = map(self._head.config.get, ("labels", "scale")), self._head.arrays
        found = backend.searcher(self._head).score(rows.text_vectors, min(_PROPOSED, labels or 0))
        totals = special.logsumexp(np.where(found.ids == rows.own[:, None], -1e4, found.logits), axis=1)

        def at(some: slice, ids: np.ndarray) -> list[np.ndarray]:
            logits = scale * (arrays["label_table"][ids] @ rows.text_vectors[some, :, None])[..., 0]
            return [
                logits,
                logits - totals[some, None],
                np.log1p(arrays["label_counts"][ids], dtype=np.float32),
            ]

        return Evidence(found.ids, at)


def text_head_part(label_vectors: np.ndarray, scale: float, label_counts: np.ndarray) -> Part:
    return vectors_part("text_head", unit(label_vectors), scale, label_counts=label_counts)


def text_rows_part(vectors: np.ndarray, labels: csr_matrix) -> Part:
    arrays = {"labels": labels.indices.copy(), "offsets": labels.indptr.copy()}
    return vectors_part("text_rows", vectors.astype(ml_dtypes.bfloat16), 1.0, **arrays)


class TextNeighbours:
    def __init__(self, part: Part, labels: int) -> None:
        ids, offsets = (np.asarray(part.arrays[name]) for name in ("labels", "offsets"))
        self._part = part
        self._labels = checked_rows("labels", None, ids, offsets, (part.config["labels"], labels))

    @classmethod
    def of(cls, saved: Saved) -> TextNeighbours | None:
        part = saved.part("text_rows")
        return cls(part, saved.schema.labels) if part and saved.settings.get("neighbours") != 0 else None

    def read(self, rows: Rows, backend: Any) -> Evidence:
        count = min(_NEIGHBOURS, known := self._labels.shape[0])
        found = backend.searcher(self._part).score(rows.text_vectors, count)
        cosines, offsets = found.logits.clip(0), np.arange(len(found.ids) + 1) * count
        weights = cosines / (3 + np.arange(count)), special.softmax(_SHARPNESS * cosines, axis=1), cosines**16
        votes = [make_csr(w.ravel(), found.ids.ravel(), offsets, known) @ self._labels for w in weights]

        def at(some: slice, ids: np.ndarray) -> list[np.ndarray]:
            places = np.arange(some.start, some.start + len(ids))[:, None]
            by_rank, by_cosine, nearest = (channel[places, ids].toarray() for channel in votes)
            return [np.sqrt(by_rank), np.sqrt(by_cosine), nearest**0.0625, cosines[some, :1]]

        return Evidence(padded_ids(largest(votes[1], _VOTED, ordered=False), _VOTED), at)
