"""Misspell text, to measure what typos cost a model. Needs only NumPy."""

from __future__ import annotations

import re
from string import ascii_lowercase

import numpy as np

LONG_WORD = re.compile(r"[^\W\d_]{5,}")


def with_typos(text: str, rng: np.random.Generator) -> str:
    """Drop, double, swap or replace one letter in each word of 5 or more letters.

    A word is a run of letters. It always changes, and keeps its first and last letter. Draws are made
    word by word, so a row's fields get the same typos whether they are passed in turn or joined by spaces.

    Args:
        text: What to misspell.
        rng: The benchmarks use one `np.random.default_rng(0)` for a whole file, in the order of its rows.
    """

    def misspell(match: re.Match[str]) -> str:
        word = match[0]
        i = rng.integers(1, len(word) - 1)
        head, letter, tail = word[:i], word[i], word[i + 1 :]
        others = ascii_lowercase.replace(letter.lower(), "")
        edits = [head + tail, head + 2 * letter + tail, head + others[rng.integers(len(others))] + tail]
        if len(tail) > 1 and tail[0].lower() != letter.lower():
            edits.append(head + tail[0] + letter + tail[1:])
        return edits[rng.integers(len(edits))]

    return LONG_WORD.sub(misspell, text)
