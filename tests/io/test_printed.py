import json
import random
import re

import numpy as np
import pandas as pd
import pytest

from jslide.data.sources import read_training
from jslide.io.options import ReadOptions
from jslide.io.printed import BrokenList, printed_list

PIECES = [
    *"abcAZ019 ,;:|'\"\\/[]{}()<>-+.#&=\n\té茶🍵\x7f\xa0",
    "nan",
    "NULL",
    "None",
    "NA",
    "...",
    "' '",
    "c(",
]


def postgres(labels):
    def item(label):
        needs_quotes = re.search(r'[\s{},"\\]', label) or label.upper() == "NULL"
        return '"' + re.sub(r'(["\\])', r"\\\1", label) + '"' if needs_quotes else label

    return "{" + ",".join(map(item, labels)) + "}"


def r(labels):
    items = ", ".join(json.dumps(label, ensure_ascii=False) for label in labels)
    return f"c({items})" if labels else "character(0)"


def is_word(label):
    """Whether a printer that quotes nothing leaves `label` readable."""
    return re.fullmatch(r"[^\W\d][^,\[\]{}()<>'\"]*", label) and label not in ("nan", "NULL", "None")


# Each way to print a list, and the labels that it can hold.
WAYS = {
    "json": (json.dumps, bool),
    "list": (repr, bool),
    "tuple": (lambda labels: repr(tuple(labels)), bool),
    "set": (lambda labels: repr(set(labels)), bool),
    "frozenset": (lambda labels: repr(frozenset(labels)), bool),
    "bytes": (lambda labels: repr([label.encode() for label in labels]), bool),
    "numpy": (lambda labels: str(np.array(labels)), bool),
    "numpy objects": (lambda labels: str(np.array(labels, object)), bool),
    "numpy repr": (lambda labels: repr(np.array(labels)), bool),
    "numpy scalars": (lambda labels: repr(list(np.array(labels))), bool),
    "with nan": (lambda labels: repr([np.nan, *labels, None]), bool),
    "numpy with nan": (lambda labels: str(np.array([*labels, np.nan], object)), bool),
    "r": (r, bool),
    "postgres": (postgres, lambda label: is_word(label) or re.search(r'[\s{},"\\]', label)),
    "spark": (lambda labels: f"[{', '.join(labels)}]", is_word),
    "scala": (lambda labels: f"WrappedArray({', '.join(labels)})", is_word),
    "angles": (
        lambda labels: "".join(f"<{label}>" for label in labels),
        lambda label: label != "NA" and not re.search("[<>]", label),
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_any_list_of_labels_reads_back_however_it_was_printed(way, tmp_path, as_text):
    (printed, can_hold), rng = WAYS[way], random.Random(way)
    names = ("".join(rng.choices(PIECES, k=rng.randint(1, 6))).strip() for _ in range(3000))
    names = [name for name in names if name and can_hold(name)]
    rows = [rng.sample(names, rng.choice([0, 1, 1, 2, 3, 30])) for _ in range(300)]
    pd.DataFrame({"text": "a", "labels": map(printed, rows)}).to_csv(path := tmp_path / "a.csv")
    assert [labels for labels, _ in as_text(*read_training(path, ReadOptions()))] == list(map(set, rows))


@pytest.mark.parametrize("printed", [str, repr, lambda a: repr(list(a)), lambda a: repr(tuple(a.tolist()))])
def test_any_list_of_ids_reads_back(printed):
    rng = np.random.default_rng(0)
    for size in rng.integers(0, 60, 100):
        ids = rng.integers(0, 10 ** rng.integers(1, 7), size, np.int32)
        assert printed_list(printed(ids)) == list(map(str, ids.tolist()))


@pytest.mark.parametrize(
    ("cell", "items"),
    [
        ("[men's wear, C (language), null]", ["men's wear", "C (language)", None]),
        ("{NA,None,NULL}", ["NA", "None", None]),
        ('c("NA", NA)', ["NA", None]),
        ("[1. 0. nan]", ["1.", "0.", None]),
        ("ARRAY['a', u'b',]", ["a", "b"]),
        ("<http://a/1> <http://a/2>", ["http://a/1", "http://a/2"]),
        *((text, None) for text in ("(none)", "[0, 10)", "[draft] notes", "[a], [b]", "<18, >65", "c(x)")),
    ],
)
def test_the_edges_of_each_dialect(cell, items):
    assert printed_list(cell) == items


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("['a', 'b'", "never closed"),
        ("{a,b", "never closed"),
        ("['a', 'b]", "quotes"),
        ("{'a': 1}", "quotes"),
        ("[[1, 2], [3]]", "inside"),
        ("[('a', 0.9)]", "inside"),
        ('c(a = "x", b = "y")', "names"),
        (str(np.arange(2000)), "cut short"),
        (r'["\ud800"]', "escapes"),
    ],
)
def test_a_broken_list_says_why(cell, cause):
    with pytest.raises(BrokenList, match=cause):
        printed_list(cell)
