"""How well a row's words and subwords match each label's text: their cosine, and the text's coverage."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import csr_matrix

from jslide.data.schema import Schema
from jslide.io.matrices import column_lengths, largest, make_csr, row_numbers, rows_between
from jslide.scoring.arrays import Array, Lists, Padded
from jslide.scoring.change import Change
from jslide.scoring.component import (
    Batch,
    Component,
    Evidence,
    Examples,
    Rows,
    heaviest,
    heaviest_words,
    unit_rows,
)
from jslide.scoring.ops import Ops

_PROPOSED, _READ_TERMS, _POSTINGS = 8, 48, 32  # for each kind of term


@dataclass(frozen=True, eq=False)
class LabelText(Component):
    kind: ClassVar[str] = "label_text"

    terms: Lists  # each label's features
    is_subword: Array  # [features]
    lengths: Array  # [labels, kinds]: of each text's words, and of its subwords if the model has any
    postings: Lists | None  # for each feature, the labels of whose text it is the largest share

    @classmethod
    def fit(cls, examples: Examples) -> Self | None:
        texts = examples.data.label_features
        return None if texts is None else cls.of(texts, examples.schema)

    @classmethod
    def of(cls, texts: csr_matrix, schema: Schema, proposes: bool = True) -> Self:
        featurizer, texts = schema.featurizer, texts.copy()  # the caller may change its own
        is_subword = featurizer.is_subword if featurizer else np.zeros(schema.features, bool)
        lengths = column_lengths(texts, is_subword, 2 if featurizer and featurizer.subwords else 1)
        shares = texts.data / lengths[row_numbers(texts), is_subword[texts.indices].astype(int)]
        by_feature = make_csr(shares, texts.indices, texts.indptr, schema.features).T.tocsr()
        postings = Lists.compact(largest(by_feature, _POSTINGS), _POSTINGS) if proposes else None
        return cls(Lists.of(texts), is_subword, lengths, postings)

    def check(self) -> None:
        if len(self.terms) != len(self.lengths):
            raise ValueError("its label text does not fit its labels")

    @property
    def features(self) -> csr_matrix:
        return self.terms.matrix(len(self.is_subword))

    def evidence(self, ops: Ops, batch: Batch) -> Evidence:
        xp, (ids, values) = ops.xp, batch.features
        is_subword, kinds = self.is_subword.take(ids), self.lengths.shape[1]
        queries = [unit_rows(ops, values * (is_subword == kind)) for kind in (False, True)[:kinds]]

        def signals(labels: Array) -> dict[str, Array]:
            weights = [each for query in queries for each in (query, (query != 0).astype(np.float32))]
            sums = ops.overlaps(ids, weights, (1, 2) * kinds, self.terms, labels)
            lengths = self.lengths[labels]
            sizes = self.terms.offsets.take(labels + 1) - self.terms.offsets.take(labels)
            found = {"size": xp.log1p(xp.maximum(sizes, 0).astype(np.float32))}
            for kind, prefix in enumerate(("", "subword_")[:kinds]):
                found[f"{prefix}cosine"] = sums[2 * kind] / lengths[..., kind]
                found[f"{prefix}share"] = sums[2 * kind + 1] / xp.square(lengths[..., kind])
            return found

        if (postings := self.postings) is None:
            return Evidence((), signals)
        read = (heaviest(ops, Padded(ids, query), _READ_TERMS) for query in queries)
        return Evidence(tuple(ops.best_sums(terms, postings, _PROPOSED) for terms in read), signals)

    def relabel(self, change: Change) -> Self:
        return self.of(change.label_features(self.features), change.schema, self.postings is not None)

    def explain(self, rows: Rows, labels: Array, schema: Schema) -> dict[str, list[Any]]:
        texts = (rows_between(self.features, label, label + 1) for label in labels.tolist())
        return {"matched": [heaviest_words(schema, rows.given.features.multiply(text)) for text in texts]}
