"""What a pretrained encoder says: a row's cosine with each label, and the labels of its nearest rows."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from jslide.inference.logs import logsumexp
from jslide.inference.requests import Rows
from jslide.inference.row_index import checked_rows
from jslide.inference.signals.protocol import Evidence, leading_ids
from jslide.inference.tally import Tally
from jslide.io.matrices import make_csr, merge_columns, row_sizes, rows_at, unit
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
        totals = logsumexp(np.where(found.ids == rows.own[:, None], -1e4, found.logits))

        def at(some: slice, ids: np.ndarray) -> list[np.ndarray]:
            logits = scale * (arrays["label_table"][ids] @ rows.text_vectors[some, :, None])[..., 0]
            return [
                logits,
                logits - totals[some],
                np.log1p(arrays["label_counts"][ids], dtype=np.float32),
            ]

        return Evidence(found.ids, at)


def text_head_part(label_vectors: np.ndarray, scale: float, label_counts: np.ndarray) -> Part:
    return vectors_part("text_head", unit(label_vectors), scale, label_counts=label_counts)


def text_rows_part(vectors: np.ndarray, labels: csr_matrix) -> Part:
    import ml_dtypes  # comes with JAX, which a sparse model is served without

    arrays = {"labels": labels.indices.copy(), "offsets": labels.indptr.copy()}
    return vectors_part("text_rows", vectors.astype(ml_dtypes.bfloat16), 1.0, **arrays)


def moved_text_rows(part: Part, moves: np.ndarray, labels: int) -> Part:
    """`moves` has each label's new id, or -1."""
    moved = merge_columns(
        make_csr(None, part.arrays["labels"], part.arrays["offsets"], len(moves)), moves, labels
    )
    return Part(part.kind, part.config, part.arrays | {"labels": moved.indices, "offsets": moved.indptr})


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
        count = min(_NEIGHBOURS, self._labels.shape[0])
        found = backend.searcher(self._part).score(rows.text_vectors, count)
        cosines, labels = found.logits.clip(0), rows_at(self._labels, found.ids.ravel())
        sharp, sizes = _SHARPNESS * cosines, row_sizes(labels)
        weights = cosines / (3 + np.arange(count)), np.exp(sharp - logsumexp(sharp)), cosines**16
        row_of = np.arange(len(cosines)).repeat(count).repeat(sizes)
        votes = Tally.of(row_of, labels.indices, *(each.ravel().repeat(sizes) for each in weights))

        def at(some: slice, ids: np.ndarray) -> list[np.ndarray]:
            by_rank, by_cosine, nearest = votes.at(some, ids)
            return [np.sqrt(by_rank), np.sqrt(by_cosine), nearest**0.0625, cosines[some, :1]]

        return Evidence(leading_ids(votes.matrix(1, len(cosines), labels.shape[1]), _VOTED), at)
