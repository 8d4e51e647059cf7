"""How a model of format 2 finds labels by their text. Its reranker was fitted to these proposals."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from jslide.components.neighbours.row_index import RowIndex, build_index, nearest_rows
from jslide.io.matrices import keep_values, padded_ids, row_slices
from jslide.io.parallel import map_blocks
from jslide.scoring.arrays import Array, Lists
from jslide.scoring.change import Change
from jslide.scoring.component import HostComponent, Rows
from jslide.scoring.ops import HostInputs

_PROPOSED, _POSTINGS, _COMPARED = 8, 4096, 24  # for a row's words, and again for its subwords
_BLOCK_ROWS = 256


@dataclass(frozen=True, eq=False)
class TextNeighbours(HostComponent):
    kind: ClassVar[str] = "text_neighbours"

    terms: Lists  # each label's features
    is_subword: Array
    index: RowIndex

    def read(self, rows: Rows) -> HostInputs:
        features, texts = rows.given.features, self.terms.matrix(len(self.is_subword))
        is_subword = self.is_subword[features.indices]

        def propose(is_wanted: Array) -> Array:
            blocks = list(row_slices(keep_values(features, is_wanted, features.shape[1]), _BLOCK_ROWS))
            found = map_blocks(
                lambda b: nearest_rows(self.index, texts, b, _PROPOSED, _POSTINGS, _COMPARED), blocks
            )
            return np.concatenate([padded_ids(each, _PROPOSED) for each in found])

        return {"proposed": np.hstack([propose(~is_subword), propose(is_subword)])}

    def relabel(self, change: Change) -> Self:
        texts = change.label_features(self.terms.matrix(len(self.is_subword)))
        featurizer = change.schema.featurizer
        index = build_index(texts, np.ones(texts.shape[1], np.float32), _POSTINGS)
        is_subword = featurizer.is_subword if featurizer else self.is_subword
        return replace(self, terms=Lists.of(texts), is_subword=is_subword, index=index)
