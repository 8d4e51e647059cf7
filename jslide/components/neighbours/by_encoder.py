"""The votes of the training rows that are nearest by a pretrained encoder's vectors."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from scipy.sparse import csr_matrix

from jslide.io.matrices import make_csr, padded_ids
from jslide.scoring.arrays import Array, LabelTable, Lists, Table
from jslide.scoring.change import Change
from jslide.scoring.component import Examples, HostComponent, Rows
from jslide.scoring.numpy_ops import NumpyOps
from jslide.scoring.ops import HostInputs

_NEIGHBOURS, _VOTED, _BLOCK_ROWS = 32, 8, 1024
_SHARPNESS = 20  # of the softmax over the neighbours' cosines


@dataclass(frozen=True, eq=False)
class EncoderNeighbours(HostComponent):
    kind: ClassVar[str] = "encoder_neighbours"
    holds_rows: ClassVar[bool] = True

    rows: LabelTable  # whose logits are cosines
    labels: Lists  # any values are the rows' weights

    @classmethod
    def fit(cls, examples: Examples) -> Self | None:
        if not (examples.config.neighbours and examples.config.encoder and examples.has_reranker):
            return None
        rows = LabelTable.of(Table(examples.queries("pretrained")).in_8_bits(), None, 1.0)
        return cls(rows, Lists.of(examples.data.weighted_labels().copy()))

    def read(self, rows: Rows) -> HostInputs:
        queries, count = rows.queries("pretrained"), min(_NEIGHBOURS, len(self.rows))
        blocks = (queries[at : at + _BLOCK_ROWS] for at in range(0, len(queries), _BLOCK_ROWS))
        found = [NumpyOps().best_labels(block, self.rows, count) for block in blocks]
        ids = np.concatenate([each[0] for each in found])
        cosines = np.concatenate([each[1] for each in found]).clip(0)
        labels = self.labels.matrix(int(self.labels.ids.max(initial=0)) + 1)
        powers = np.exp(_SHARPNESS * (cosines - cosines[:, :1]))

        def votes(values: Array) -> csr_matrix:
            return (
                make_csr(values.ravel(), ids.ravel(), np.arange(len(ids) + 1) * count, len(self.rows))
                @ labels
            )

        by_cosine = votes(powers / powers.sum(axis=1, keepdims=True))
        return {
            "proposed": padded_ids(by_cosine, _VOTED),
            "by_rank": votes(cosines / (3 + np.arange(count))).sqrt(),
            "by_cosine": by_cosine.sqrt(),
            "nearest": votes(cosines**16).power(1 / 16),
            "closeness": cosines[:, :1],
        }

    def relabel(self, change: Change) -> Self:
        return replace(self, labels=Lists.of(change.columns(self.labels.matrix(len(change.moves)))))
