"""A whole phrase says more than its words do, and it counts in full however long the text around it is."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa

from jslide.components.phrases.matching import PhraseIndex, Words
from jslide.data.schema import Schema
from jslide.data.words import positions_in, words_in
from jslide.io.matrices import offsets_of
from jslide.io.vocabulary import Vocabulary
from jslide.scoring.arrays import Array
from jslide.scoring.change import Change
from jslide.scoring.component import Examples, Rows
from jslide.scoring.matcher import Matcher
from jslide.scoring.ops import HostInputs

_MOST_WORDS = 16  # a longer text is a description, which no row repeats
_MOST_SHARERS = 32  # a phrase of more labels, such as "other", tells none of them
_BONUS, _SHORT_BYTES = 4.0, 3  # a phrase as short as "it" or "us" gets no bonus
_QUALIFIER = re.compile(r"\s\([^()]*\)\s*$")  # as in "Mercury (planet)"
_BLOCK_ROWS, _SHOWN = 1024, 5


class _Phrase(NamedTuple):
    words: Words
    label: int
    is_title: bool
    rarity: float  # the sum of its words' IDF


@dataclass(slots=True)
class _Match:
    """Of one label in one text. Its last five numbers are the best of any occurrence."""

    spans: list[tuple[int, int]] = field(default_factory=list)  # the start and size of each occurrence
    free: int = 0  # those that lie within no longer match
    strength: float = 0
    length: float = 0
    rarity: float = 0
    share: float = 0  # 1 over the labels that match the same words
    is_exact: bool = False
    is_title: bool = False

    def signals(self, words: int) -> tuple[float, ...]:
        first, size = self.spans[0][0], max(size for _, size in self.spans)
        counts = math.log1p(len(self.spans)), math.log1p(self.free)
        places = 1 - first / words, 1 / math.sqrt(1 + first), size / words
        best = self.length, math.log1p(self.rarity), self.share, self.is_exact, self.is_title
        return _BONUS * math.sqrt(self.strength), *counts, *places, *best


@dataclass(frozen=True, eq=False)
class Phrases(Matcher):
    kind: ClassVar[str] = "phrases"
    names: ClassVar[tuple[str, ...]] = (
        *("bonus", "count", "free", "early", "first", "coverage"),
        *("length", "rarity", "share", "exact", "title"),
    )
    capacity: ClassVar[int] = 96
    proposals: ClassVar[int] = 32

    text: Array  # UTF-8: a line of words for each phrase
    labels: Array  # this and the next two are [phrases]
    is_title: Array
    rarities: Array
    word_rule: int
    languages: tuple[str, ...]

    @classmethod
    def fit(cls, examples: Examples) -> Self | None:
        data = examples.data
        is_read = data.synonyms or (examples.has_reranker and data.label_features is not None)
        if not is_read or data.texts is None:
            return None
        fitted = cls.of(examples.schema)
        return fitted if len(fitted.labels) else None

    @classmethod
    def of(cls, schema: Schema) -> Self:
        assert schema.featurizer
        languages = tuple(schema.vocabulary.languages) if schema.vocabulary else ()
        return cls(
            **_arrays(_phrases_of(schema, 0)), word_rule=schema.featurizer.word_rule, languages=languages
        )

    def check(self) -> None:
        if {len(self.labels), len(self.is_title), len(self.rarities)} != {(self.text == ord("\n")).sum()}:
            raise ValueError("its phrases do not fit their labels")

    def read(self, rows: Rows) -> HostInputs:
        texts = rows.given.texts or [""] * len(rows.own)  # a matrix of features has none
        labels, values = [], []
        for start in range(0, len(texts), _BLOCK_ROWS):
            for words in words_in(texts[start : start + _BLOCK_ROWS], self.word_rule):
                found = [(match.signals(len(words)), label) for label, match in self._find(words).items()]
                found = sorted(found, reverse=True)[: self.capacity]
                labels.append([label for _, label in found])
                values.append(np.array([signals for signals, _ in found], np.float32))
        return self.padded(rows, labels, values)

    def relabel(self, change: Change) -> Self:
        moves = change.moves.tolist()
        kept = [each._replace(label=moves[each.label]) for each in self._phrases if moves[each.label] >= 0]
        return replace(self, **_arrays([*kept, *_phrases_of(change.schema, change.kept)]))

    def explain(self, rows: Rows, labels: Array, schema: Schema) -> dict[str, list[Any]]:
        (words,) = words_in(rows.given.texts or [""], self.word_rule)
        matches = self._find(words)
        spans = (matches.get(label, _Match()).spans for label in labels.tolist())
        shown = (dict.fromkeys(" ".join(words[at : at + size]) for at, size in own) for own in spans)
        return {"phrases": [list(own)[:_SHOWN] for own in shown]}

    def _find(self, words: list[str]) -> dict[int, _Match]:
        spans: dict[tuple[int, int], set[int]] = {}
        for start, size, numbers in self._index.find(words):
            spans.setdefault((start, -size), set()).update(numbers)  # in order, the longest comes first
        matches: dict[int, _Match] = {}
        covered = 0
        for start, negated in sorted(spans):
            phrases = [self._phrases[number] for number in spans[start, negated]]
            if len(labels := {phrase.label for phrase in phrases}) > _MOST_SHARERS:
                continue
            written = tuple(words[start : (stop := start - negated)])
            is_free, covered = stop > covered, max(stop, covered)
            length = math.log(len(" ".join(written).encode()))
            strength = max(length - math.log(_SHORT_BYTES), 0) ** 2 / len(labels) / (1 if is_free else 4)
            for label in labels:
                match = matches.get(label) or matches.setdefault(label, _Match())
                match.spans.append((start, len(written)))
                match.free += is_free
                match.strength += strength / len(match.spans)
                match.length, match.share = max(match.length, length), max(match.share, 1 / len(labels))
            for phrase in phrases:
                match = matches[phrase.label]
                match.rarity = max(match.rarity, phrase.rarity)
                match.is_exact |= phrase.words == written
                match.is_title |= phrase.is_title
        return matches

    @functools.cached_property
    def _phrases(self) -> list[_Phrase]:
        words = (tuple(line.split(" ")) for line in self.text.tobytes().decode().split("\n")[:-1])
        return list(map(_Phrase, words, self.labels.tolist(), self.is_title.tolist(), self.rarities.tolist()))

    @functools.cached_property
    def _index(self) -> PhraseIndex:
        return PhraseIndex([phrase.words for phrase in self._phrases], self.languages)


def _phrases_of(schema: Schema, first_label: int) -> list[_Phrase]:
    """Of the labels from that one on. A label that has no title goes by its name."""
    vocabulary, featurizer, texts = schema.vocabulary or Vocabulary(), schema.featurizer, []
    assert featurizer
    for label, name in enumerate(list(schema.label_ids)[first_label:], first_label):
        title = vocabulary.titles.get(name, "" if name.isdecimal() else name)
        for text in (title, *vocabulary.synonyms.get(name, [])):
            texts += [
                (form, label, form == title) for form in dict.fromkeys([text, _QUALIFIER.sub("", text)])
            ]
    found: dict[tuple[Words, int], bool] = {}
    for words, (_, label, is_title) in zip(
        words_in([t[0] for t in texts], featurizer.word_rule), texts, strict=True
    ):
        if 0 < len(words) <= _MOST_WORDS:
            found.setdefault((tuple(words), label), is_title)
    flat = pa.array([word for words, _ in found for word in words], pa.large_string())
    idf = np.append(featurizer.idf, featurizer.idf.max())[positions_in(flat, featurizer.vocabulary)]
    rarities = np.diff(
        np.append(0, idf.cumsum(dtype=np.float64))[offsets_of(np.array([len(w) for w, _ in found], int))]
    )
    return [
        _Phrase(*key, is_title, rarity)
        for (key, is_title), rarity in zip(found.items(), rarities.tolist(), strict=True)
    ]


def _arrays(phrases: Iterable[_Phrase]) -> dict[str, Any]:
    phrases = list(phrases)
    return {
        "text": np.frombuffer("".join(" ".join(each.words) + "\n" for each in phrases).encode(), np.uint8),
        "labels": np.array([each.label for each in phrases], np.int32),
        "is_title": np.array([each.is_title for each in phrases], bool),
        "rarities": np.array([each.rarity for each in phrases], np.float16),
    }
