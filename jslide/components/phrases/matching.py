"""Finds known phrases in a list of words, in time that is linear in its length."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence

Words = tuple[str, ...]

_CACHED_STEMS = 1 << 16
_LEAST_STEM, _LONGEST_ENDING = 4, 2  # in characters, where no stemmer is known
_STEMMED_AS = {"nb": "no", "nn": "no"}


def stemmers(languages: Sequence[str]) -> dict[str, Callable[[str], str]]:
    """Snowball's, for those languages that it has."""
    found = {}
    for language in languages:
        import Stemmer  # a model with no languages predicts without it

        with contextlib.suppress(KeyError):
            found[language] = Stemmer.Stemmer(_STEMMED_AS.get(language, language), 0).stemWord
    return found


def _without_ending(known: Collection[str], word: str) -> str:
    """The shortest of the `known` words that `word` is, but for a short ending."""
    sizes = range(max(len(word) - _LONGEST_ENDING, _LEAST_STEM), len(word)) if word.isalpha() else ()
    return next((word[:size] for size in sizes if word[:size] in known), word)


class PhraseIndex:
    """A text's language is not known, so a phrase matches if its stems do in any of the languages."""

    def __init__(self, phrases: Sequence[Words], languages: Sequence[str]) -> None:
        known = {word for phrase in phrases for word in phrase}
        self._tables = []
        for stemmer in list(stemmers(languages).values()) or [functools.partial(_without_ending, known)]:
            stem_of = {word: stemmer(word) for word in known}.__getitem__
            numbers: dict[Words, list[int]] = {}
            for number, phrase in enumerate(phrases):
                numbers.setdefault(tuple(map(stem_of, phrase)), []).append(number)
            sizes: dict[str, set[int]] = {}  # of the phrases that start with each stem
            for stems in numbers:
                sizes.setdefault(stems[0], set()).add(len(stems))
            self._tables.append((functools.lru_cache(_CACHED_STEMS)(stemmer), sizes, numbers))

    def find(self, words: Sequence[str]) -> Iterator[tuple[int, int, list[int]]]:
        """The start and size of each run of `words` that matches, with the numbers of its phrases."""
        for stem, sizes, numbers in self._tables:
            stems = tuple(map(stem, words))
            for start, possible in enumerate(map(sizes.get, stems)):
                for size in possible or ():
                    if start + size <= len(stems) and (found := numbers.get(stems[start : start + size])):
                        yield start, size, found
