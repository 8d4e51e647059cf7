import pickle
import random
import re

import numpy as np
import pytest
from scipy import sparse

from jslide import read_xmc
from jslide.errors import DataError
from jslide.io import streams
from jslide.io.streams import TextFile
from jslide.io.xmc import XmcReader

ROWS = [([1, 6], {2: 0.75, 8: 3.0}), ([4], {0: -2.0})]
SPELLINGS = {
    "no header": "1,6 2:0.75 8:3\n4 0:-2\n",
    "header": "2 9 7\n1,6 2:0.75 8:3\n4 0:-2\n",
    "windows": "\ufeff2 9 7\r\n1,6 2:0.75 8:3\r\n4 0:-2\r\n",
    "old mac": "2 9 7\r1,6 2:0.75 8:3\r4 0:-2\r",
    "tabs": "2\t9\t7\n1,6\t2:0.75\t8:3\n4\t0:-2\n",
    "loose spaces": " 2  9 7 \n 1, 6  2:0.75 8:3  \n4 0:-2 \n",
    "trailing comma": "1,6, 2:0.75 8:3\n4, 0:-2\n",
    "scientific": "1,6 2:7.5E-1 8:+3.\n4 0:-.2e+1\n",
    "unsorted": "6,1 8:3 2:0.75\n4 0:-2\n",
    "repeats": "1,6,1 2:0.5 8:3 2:0.25\n4,4 0:-2\n",
    "comments": "# by hand\n2 9 7 # sizes\n1,6 2:0.75 8:3 # 5:5 é\n  # more\n4 0:-2\n",
    "qid": "1,6 qid:12 2:0.75 8:3\n4 qid:13 0:-2\n",
    "float labels": "1.0,6.0 2:0.75 8:3\n4e0 0:-2\n",
    "no last line feed": "1,6 2:0.75 8:3\n4 0:-2",
    "blank lines": "\n2 9 7\n\n1,6 2:0.75 8:3\n \t\n4 0:-2\n\n",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_rows(spelling, write, as_rows, any_block_size):
    data = read_xmc(write(SPELLINGS[spelling]))
    assert as_rows(data) == ROWS
    assert (data.features.shape, data.labels.shape) == ((2, 9), (2, 7))


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (" 1:2\n3 0:1\n", [([], {1: 2}), ([3], {0: 1})]),
        ("3 0:1\n1:2 4:1\n", [([3], {0: 1}), ([], {1: 2, 4: 1})]),
        ("3,5\n2 \n", [([3, 5], {}), ([2], {})]),
        ("9 1:1 2:4\n", [([9], {1: 1, 2: 4})]),  # three tokens, but no header
        ("3 2 2\n0 1:1\n \n1 0:1\n\n", [([0], {1: 1}), ([], {}), ([1], {0: 1})]),  # the count needs the blank
    ],
)
def test_rows_may_lack_labels_or_features(text, rows, write, as_rows, any_block_size):
    path = write(text)
    data = read_xmc(path)
    assert as_rows(data) == rows
    with TextFile(path) as file:
        assert [row.data.tolist() for part in XmcReader(file).stream() for row in part] == [
            list(x.values()) for _, x in rows
        ]


def test_sizes_come_from_the_header_or_the_largest_ids(write):
    wide = read_xmc(write("1 70 2000000000\n1 1:1\n"))
    assert (wide.features.shape, wide.labels.shape, wide.declared) == ((1, 70), (1, 2_000_000_000), True)
    stray = read_xmc(write("1 1:1\n\n2000000000 2:1\n3 1999999999:1\n"))
    assert (stray.features.shape[1], stray.labels.shape[1]) == (2_000_000_000, 2_000_000_001)
    assert (stray.declared, stray.largest_label_line, stray.largest_feature_line) == (False, 3, 4)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("2 4 4\n0 1:1\n0 4:1\n", 3, "feature 4, but the header declares 4 features.*1-based"),
        ("1 4 4\n0 17:1\n", 2, "feature 17, but the header declares 4"),
        ("1 4 6\n8 1:1\n", 2, "label 8, but the header declares 6"),
        ("4 4 4\n0 1:1\n", None, "declares 4 rows, but the file has 1.*cut short"),
        ("1 4 4\n0 1:1\n1 1:1\n", None, "declares 1 row, but the file has 2"),
        ("2000000000 4 4\n0 1:1\n", None, "declares 2000000000 rows"),
        ("1 4 9000000000\n0 1:1\n", 1, "9,000,000,000"),
        ("0 1:1\n1 2:", 2, "no value"),
        ("0 1:1\n1 2:1 3", 2, "neither"),
        ("0 1:NaN\n", 1, "not a finite"),
        ("0 1:1\n0 1:inf\n", 2, "not a finite"),
        ("0 1:1e39\n", 1, "not a finite"),
        ("0 1:3e38 1:3e38\n", 1, "add up"),
        ("0 4294967297:1\n", 1, "above the largest id"),
        ("2147483647 1:1\n", 1, "above the largest id"),
        ("0 0x1f:1\n", 1, "not an integer"),
        ("+1 1:1\n-1 2:1\n", 2, r"negative.*\+1/-1"),
        ("0 -3:1\n", 1, "negative"),
        ("1.5 1:1\n", 1, "not a whole number"),
        ("__label__a some words\n", 1, "fastText"),
        ("0 1:1\n2 3 1:1\n", 2, "neither"),
        ("0 1:2,5\n", 1, "decimals with a point"),
        ("0 1:2:3\n", 1, "not a feature:value pair"),
        ("0 1:1\n0 1:\x001\n", 2, "control character"),
        ("1 4\n1:1\n", 1, "split layout"),
        ("", None, "no rows"),
        ("# only\n\n", None, "no rows"),
        ("x 1:1\n0 1:2:3\n", 1, "label 'x'"),  # the first error, though another check finds the second sooner
    ],
)
def test_faults_name_their_line_and_cause(text, line, cause, write, any_block_size):
    path = write(text)
    with pytest.raises(DataError, match=cause) as caught:
        read_xmc(path)
    assert caught.value.line == line
    assert str(path) in str(caught.value)
    assert pickle.loads(pickle.dumps(caught.value)).line == line


NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"


def slow_id(text):
    if not re.fullmatch(NUMBER, text) or not float(text).is_integer() or not 0 <= float(text) < 2**31 - 1:
        raise ValueError(text)
    return int(float(text))


def slow_row(line):
    tokens = [token for token in line.split() if not re.fullmatch(r"qid:\d+", token)]
    count = next((i for i, token in enumerate(tokens) if ":" in token), len(tokens))
    labels = {slow_id(cell.strip()) for cell in " ".join(tokens[:count]).split(",") if cell.strip()}
    features = {}
    for token in tokens[count:]:
        key, value = token.split(":")
        if not re.fullmatch(NUMBER, value) or abs(float(value)) > 3.4e38:
            raise ValueError(value)
        features[slow_id(key)] = features.get(slow_id(key), 0) + float(value)
    return sorted(labels), pytest.approx(features, rel=1e-5, abs=1e-5)


def slow_parse(text):
    """The rows of a file with no header, or the number of its first faulty line."""
    rows = []
    for number, line in enumerate(text.split("\n"), 1):
        if content := line.partition("#")[0].strip():
            try:
                rows.append(slow_row(content))
            except ValueError:
                return number
    return rows


def random_line(rng):
    if rng.random() < 0.1:
        return rng.choice(["", "  ", "# 1 2:3"])
    labels = [
        rng.choice(["{}", "{}", "{}.0", "+{}"]).format(rng.randrange(50)) for _ in range(rng.randrange(4))
    ]
    pairs = [
        rng.choice(["{}:{:.4f}", "{}:{:+.2e}", "0{}:{:.0f}"]).format(rng.randrange(90), rng.uniform(-4, 4))
        for _ in range(rng.choice([0, 1, 3, 25]))
    ]
    tokens = [rng.choice([",", ", "]).join(labels), *pairs]
    return rng.choice([" ", "\t", "  "]).join(tokens) + rng.choice(["", "", " ", "\r", " # 7:x"])


@pytest.mark.parametrize("seed", range(30))
def test_agrees_with_a_slow_parser_across_blocks(seed, write, as_rows, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(streams, "BLOCK_BYTES", rng.choice([1, 17, 64, 500]))
    body = "\n".join(random_line(rng) for _ in range(30))
    expected = slow_parse(body)
    # A byte-order mark of UTF-16 takes the path on which blocks end in mid-line.
    path = write(
        (rng.choice(["", f"{len(expected)} 90 50\n"]) + body).encode(rng.choice(["utf-8", "utf-16"]))
    )
    data = read_xmc(path)
    assert as_rows(data) == expected
    with TextFile(path) as file:
        parts = list(XmcReader(file).stream())
    for part in parts:
        part.resize(part.shape[0], data.features.shape[1])
    np.testing.assert_array_equal(sparse.vstack(parts).toarray(), data.features.toarray())


@pytest.mark.parametrize("seed", range(6))
def test_agrees_with_a_slow_parser_on_typing_errors(seed, write, as_rows, monkeypatch):
    rng, refused = random.Random(seed), 0
    for _ in range(80):
        monkeypatch.setattr(streams, "BLOCK_BYTES", rng.choice([40, 4000]))
        body = list("\n".join(random_line(rng) for _ in range(4)) + "\n")
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(body))
            body[at : at + rng.randrange(2)] = rng.choice(" ,:.-+ex#\n\t09")
        text = "0 0:1\n" + "".join(body)
        if isinstance(expected := slow_parse(text), int):
            with pytest.raises(DataError) as caught:
                read_xmc(write(text))
            assert caught.value.line == expected, text
            refused += 1
        else:
            assert as_rows(read_xmc(write(text))) == expected, text
    assert 0 < refused < 80
