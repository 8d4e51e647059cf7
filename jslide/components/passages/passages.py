"""A long text drowns its one telling sentence, so an encoder also scores each of its passages."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, Self

import numpy as np

from jslide.data.dataset import Dataset
from jslide.data.schema import Schema
from jslide.errors import DataError
from jslide.io.values import well_formed
from jslide.scoring.arrays import Array, Padded
from jslide.scoring.change import Change
from jslide.scoring.component import Batch, Evidence, Examples, Rows
from jslide.scoring.matcher import Matcher
from jslide.scoring.ops import HostInputs, Ops
from jslide.scoring.scorer import LIKELY

MOST_CHARACTERS = 1_000_000  # of one text
# Sizes are in bytes of UTF-8, which hold about as much meaning in any script.
_SHORT_BYTES, _LONG_BYTES = 200, 800
_STEP_BYTES, _TOKEN_BYTES = 28, 3
_LONGER = 4  # times the training examples, from which a text is long however few bytes it has
_BONUS = 4.0
_BLOCK_PASSAGES = 1 << 14


def check_lengths(texts: Sequence[str]) -> None:
    if max(map(len, texts), default=0) > MOST_CHARACTERS:
        row = next(row for row, text in enumerate(texts) if len(text) > MOST_CHARACTERS)
        raise DataError(
            f"the text that starts {texts[row][:40]!r} has {len(texts[row]):,} characters, and the limit is "
            f"{MOST_CHARACTERS:,}. Split it into parts."
        )


def has_long_texts(data: Dataset, valid: Dataset | None, max_tokens: int | None) -> bool:
    """Whether a quarter of the texts that will be asked about are so long that passages repay their time."""
    if not (asked := (valid or data).texts) or not (learnt := data.examples.texts):
        return False
    usual = max(_LONGER * float(np.median(list(map(_size, learnt)))), _SHORT_BYTES)
    least = min(_LONG_BYTES, usual, _TOKEN_BYTES * (max_tokens or _LONG_BYTES))
    return bool(np.quantile(list(map(_size, asked)), 0.75) > least)


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _spans(text: str, size: int) -> list[tuple[int, int]]:
    """Runs of whole words, of about `size` bytes at most. A longer word is cut."""
    most = max(size * len(text) // _size(text), 2)
    return [
        found.span() for found in re.finditer(rf"(?s)\S.{{0,{most - 1}}}(?<=\S)(?!\S)|\S{{1,{most}}}", text)
    ]


@dataclass(frozen=True, eq=False)
class Passages(Matcher):
    """For the sparse network: about eight words each, overlapping by half."""

    kind: ClassVar[str] = "passages"
    encoder: ClassVar[str] = "network"
    names: ClassVar[tuple[str, ...]] = ("bonus", "logit", "best", "sum")
    capacity: ClassVar[int] = 96
    proposals: ClassVar[int] = 32

    @classmethod
    def fit(cls, examples: Examples) -> Self | None:
        if examples.data.texts is None or (cls.encoder == "pretrained" and not examples.config.encoder):
            return None
        if not examples.has_reranker:
            return cls() if examples.data.synonyms else None
        return cls() if examples.has_long_texts or cls.kind in examples.base else None

    def split(self, text: str, rows: Rows) -> list[str]:
        """None for a short text."""
        if _size(text) <= _SHORT_BYTES:
            return []
        spans = _spans(text, _STEP_BYTES)
        return [text[first[0] : second[1]] for first, second in itertools.pairwise(spans)]

    def read(self, rows: Rows) -> HostInputs:
        labels, values = [np.zeros(0, np.int32)] * len(rows.own), [np.zeros(0, np.float32)] * len(rows.own)
        for row, _, best in self._scored(rows):
            labels[row], values[row] = _pooled(best, self.capacity)
        return self.padded(rows, labels, values)

    def evidence(self, ops: Ops, batch: Batch) -> Evidence:
        """A short text is its own only passage, which the network has scored already."""
        xp, labels, (likely, shares) = ops.xp, batch.inputs["labels"], batch.likely
        whole = _signals(xp, xp.maximum(batch.likely_logits, 0), shares, shares)
        known = xp.concat([labels, xp.where(labels[:, :1] < 0, likely, -1)], axis=1)
        return self.looked_up(ops, known, xp.concat([batch.inputs["values"], whole], axis=1))

    def relabel(self, change: Change) -> Self:
        return self

    def explain(self, rows: Rows, labels: Array, schema: Schema) -> dict[str, list[Any]]:
        for _, passages, best in self._scored(rows):
            logits = [np.where(best.ids == label, best.values, -np.inf).max(axis=1) for label in labels]
            found = [well_formed(passages[own.argmax()]) if own.max() > -np.inf else None for own in logits]
            return {self.kind.removesuffix("s"): found}
        return {}

    def _scored(self, rows: Rows) -> Iterator[tuple[int, list[str], Padded]]:
        """Each long row's number and passages, and the best labels of each passage with their logits."""
        texts, waiting, block = rows.given.texts or (), dict[int, slice](), list[str]()
        for row, text in enumerate(texts):
            if passages := self.split(text, rows):
                waiting[row] = slice(len(block), len(block) + len(passages))
                block += passages
            if block and (len(block) >= _BLOCK_PASSAGES or row == len(texts) - 1):
                ids, logits = rows.search(self.encoder, block, LIKELY)
                yield from (
                    (number, block[own], Padded(ids[own], logits[own])) for number, own in waiting.items()
                )
                waiting, block = {}, []


@dataclass(frozen=True, eq=False)
class EncoderPassages(Passages):
    """For a pretrained encoder, which would never see the end of a text: each about as long as it reads."""

    kind: ClassVar[str] = "encoder_passages"
    encoder: ClassVar[str] = "pretrained"
    capacity: ClassVar[int] = 48
    proposals: ClassVar[int] = 16

    def split(self, text: str, rows: Rows) -> list[str]:
        encoder: Any = rows.encoders[self.encoder]
        size = _TOKEN_BYTES * encoder.config["max_tokens"]
        return [text[start:stop] for start, stop in _spans(text, size)] if _size(text) > size else []

    def evidence(self, ops: Ops, batch: Batch) -> Evidence:
        return Matcher.evidence(self, ops, batch)


def _pooled(best: Padded, capacity: int) -> tuple[Array, Array]:
    """The labels of one text's passages, and their signals."""
    shares = np.exp(best.values - np.maximum(best.values[:, :1], -1e30))
    shares = (shares / (shares.sum(axis=1, keepdims=True) + 1e-30))[is_filled := best.ids >= 0]
    labels, owners = np.unique(best.ids[is_filled], return_inverse=True)
    logits, largest = np.zeros((2, len(labels)), np.float32)
    np.maximum.at(logits, owners, best.values[is_filled])
    np.maximum.at(largest, owners, shares)
    signals = _signals(np, logits, largest, np.bincount(owners, shares, len(labels)))
    order = (-logits - signals[:, 0]).argsort(kind="stable")[:capacity]
    return labels[order], signals[order]


def _signals(xp: ModuleType, logits: Array, largest: Array, sums: Array) -> Array:
    """From each label's best logit in any passage, and its largest and summed probabilities."""
    return xp.stack([_BONUS * largest * xp.log1p(sums), logits, largest, xp.log1p(sums)], axis=-1)
