import random
from collections import Counter

import numpy as np
import pytest

from jslide.data.words import ascii_terms, count_terms


def words(text, rule):
    return count_terms([text], 1, rule).names.to_pylist()


@pytest.mark.parametrize("rule", [1, 2])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Snake_case, x-ray!", ["snake", "case", "x", "ray"]),
        ("STRAßE \uff34\uff45\uff41 cafe\u0301", ["strasse", "tea", "café"]),
        ("緑茶tea🍵", ["緑", "茶", "tea", "🍵"]),
        ("हिन्दी—ket\xadtle", ["हिन्दी", "kettle"]),
        ("a\ud800b", ["a", "b"]),
        ("Ctrl+V issue#12 #tag 18+ x + y", ["ctrl", "v", "issue", "12", "tag", "18", "x", "y"]),
        (" ...", []),
    ],
)
def test_what_every_rule_shares(text, expected, rule):
    assert words(text, rule) == expected


@pytest.mark.parametrize(
    ("text", "first", "second"),
    [
        ("C, C++11 (C#) GTK+.", "c 11 gtk", "c c++ 11 c# gtk+"),
        ("用\uff23\uff03和C++", "用 c 和", "用 c# 和 c++"),
        ("İzmir izmir", "i\u0307zmir izmir", "izmir"),
        ("IŞIK \u0131ş\u0131k", "işik \u0131ş\u0131k", "işik"),
        ("كِتَاب كتـاب", "كِتَاب كتـاب", "كتاب"),
        ("أحمد احمد", "أحمد احمد", "احمد"),
        ("שָׁלוֹם", "שָׁלוֹם", "שלום"),
    ],
)
def test_where_the_rules_differ(text, first, second):
    assert (words(text, 1), words(text, 2)) == (first.split(), second.split())


@pytest.mark.parametrize("rule", [1, 2])
def test_one_ascii_text_has_the_terms_that_it_has_among_many(rule):
    rng = random.Random(0)
    texts = ["".join(rng.choices([*map(chr, range(128)), *"aC1+# " * 20], k=20)) for _ in range(300)]
    counts, terms, _ = count_terms([*texts, "é"], 3, rule)
    for text, row in zip(texts, counts, strict=False):
        found = dict(zip(terms.take(row.indices).to_pylist(), row.data, strict=True))
        assert Counter(ascii_terms(text, 3, rule)[0]) == found


def terms_of(text):
    counts, terms, _ = count_terms(["", text, "other"], 1, 2, subwords=True)
    return sorted(np.repeat(terms.take(counts[1].indices).to_pylist(), counts[1].data.astype(int)))


def test_subwords_are_runs_of_four_characters_with_the_word_s_ends():
    assert terms_of("Thé, a OK") == ["a", "ok", "thé", "~<ok>", "~<thé", "~thé>"]


@pytest.mark.parametrize("text", ["abcd " * 5000, "x" * 5000 + " tail", "C++ and " * 12 + "more words", "a"])
def test_only_the_start_of_a_text_has_subwords_however_it_is_read(text):
    found = terms_of(text)
    assert found == sorted(ascii_terms(text, 1, 2, subwords=True)[0])
    assert sum(term.startswith("~") for term in found) < 120
