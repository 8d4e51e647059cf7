"""A pretrained encoder as a model holds it. Importing this file imports no JAX."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import csr_matrix

from jslide.components.pretrained.bert_weights import in_8_bits, in_floats
from jslide.components.pretrained.files import Pretrained
from jslide.components.pretrained.forward import Architecture
from jslide.components.pretrained.session import Session
from jslide.components.pretrained.tokens import Tokenizer, tokenizer_of
from jslide.errors import DataError
from jslide.io.matrices import stacked, unit
from jslide.scoring.arrays import Array, LabelTable, Lists, Padded, Table
from jslide.scoring.change import Change
from jslide.scoring.component import Batch, Encoder, Evidence, Rows
from jslide.scoring.numpy_ops import NumpyOps
from jslide.scoring.ops import HostInputs, Ops

SCALE = 16.0  # of the cosine
_HOST_ONLY = ("config", "words", "weights", "tokenizer", "label_tokens")


@dataclass(frozen=True, eq=False, kw_only=True)
class PretrainedEncoder(Encoder):
    """It never trained on the rows that were held out, so its label counts are its own."""

    kind: ClassVar[str] = "pretrained"
    host_only: ClassVar[tuple[str, ...]] = (*Encoder.host_only, *_HOST_ONLY)

    config: dict[str, Any]  # this and the rest are as in `Pretrained`
    words: Table
    weights: dict[str, Array]  # but for the words, and with the kernels in floats or in 8 bits
    tokenizer: Array  # UTF-8
    label_tokens: Lists | None = None  # of each label's text, for retraining

    @classmethod
    def of(
        cls, pretrained: Pretrained, label_vectors: Array, counts: Array, label_tokens: csr_matrix
    ) -> Self:
        weights = dict(pretrained.weights)
        return cls(
            labels=LabelTable.of(Table(unit(label_vectors)), None, SCALE),
            counts=counts,
            config=pretrained.config,
            words=Table(weights.pop("words")),
            weights=weights,
            tokenizer=np.frombuffer(pretrained.tokenizer.encode(), np.uint8),
            label_tokens=Lists.of_ids(label_tokens),
        )

    def pretrained(self) -> Pretrained:
        return self._described._replace(weights={"words": self.words.rows(), **in_floats(self.weights)})

    def read(self, rows: Rows) -> HostInputs:
        if rows.given.texts is None:
            raise DataError(
                "the model has a pretrained encoder, so it takes texts or a table, and no matrix."
            )
        return {"vectors": self._embed(self._tokenizer.encode(rows.given.texts)[0], rows.ops)}

    def encode(self, ops: Ops, features: Padded, inputs: Mapping[str, Any]) -> Array:
        return inputs["vectors"]

    def evidence(self, ops: Ops, batch: Batch) -> Evidence:
        xp, queries = ops.xp, batch.inputs["vectors"]
        best, logits = ops.best_labels(queries, self.labels, min(self.proposals, len(self.labels)))
        # A logit is at most the scale, so nothing overflows.
        totals = xp.log(
            xp.where(best == batch.own[:, None], 0, xp.exp(logits)).sum(axis=1, keepdims=True) + 1e-30
        )

        def signals(labels: Array) -> dict[str, Array]:
            found = ops.logits(queries, self.labels, labels)
            return {"logit": found, "log_softmax": found - totals, "rows": xp.log1p(self.counts.take(labels))}

        return Evidence((best,), signals)

    def relabel(self, change: Change) -> Self:
        """A merged label keeps the text of its first."""
        added = tokenizer_of(self._described, "label").encode(change.texts)[0]
        result = self.with_labels(change, self._embed(added, NumpyOps()) if change.texts else None)
        if self.label_tokens is None:
            return result
        kept = self.label_tokens.matrix(added.shape[1])[change.firsts()]
        return replace(result, label_tokens=Lists.of_ids(stacked([kept, added])))

    def label_directions(self, labels: int) -> Array:
        """[labels, width], with zeros for those past its own."""
        return np.pad(unit(self.labels.vectors.rows()), ((0, labels - len(self.labels)), (0, 0)))

    def averaged(self, base: PretrainedEncoder, share: float, absent_counts: Array | int) -> Self:
        """With that `share` of the base's weights. A label's is that of its rows which this one lacks."""
        counts = (self.counts + absent_counts).astype(np.float32)
        shares = np.divide(absent_counts, np.maximum(counts, 1e-9), dtype=np.float32)[:, None]
        vectors = self.label_directions(len(counts))
        vectors += shares * (base.label_directions(len(counts)) - vectors)
        new, old = self.pretrained().weights, base.pretrained().weights
        weights = {name: array + np.float32(share) * (old[name] - array) for name, array in new.items()}
        labels = LabelTable.of(Table(unit(vectors)), None, SCALE)
        return replace(self, labels=labels, counts=counts, words=Table(weights.pop("words")), weights=weights)

    def compact(self) -> Self:
        return replace(super().compact(), words=self.words.in_8_bits(), weights=in_8_bits(self.weights))

    def _embed(self, tokens: csr_matrix, ops: Ops) -> Array:
        if isinstance(ops, NumpyOps):
            return self._session.embed(tokens)
        embedding = importlib.import_module("jslide.components.pretrained.embedding")
        return embedding.embed_with(self.pretrained, self._transformers, ops, tokens)

    @functools.cached_property
    def _described(self) -> Pretrained:
        return Pretrained(self.config, {}, self.tokenizer.tobytes().decode())

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return tokenizer_of(self._described)

    @functools.cached_property
    def _session(self) -> Session:
        return Session(Architecture.of(self.config), self.words, self.weights)

    @functools.cached_property
    def _transformers(self) -> dict[Any, Any]:
        """On the devices, by their mesh."""
        return {}
