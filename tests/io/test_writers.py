import csv
import io
import json
from urllib.parse import unquote

import numpy as np
import pytest

from jslide.errors import ConfigError
from jslide.io.writers import PredictionWriter

NAMES = [
    "a b",
    "c:d",
    "50%20",
    'e,"f"',
    "g\r\nh",
    "i\u2028\t茶",
    "007",
    "=1+1",
    " @x",
    "-2",
    "+3",
    "'q",
    "\t=1",
]
SCORES = np.random.default_rng(0).normal(size=len(NAMES)).astype(np.float32)


def written(format):
    writer, parts = PredictionWriter(format, NAMES), np.array_split(np.arange(len(NAMES)), 2)
    return "".join(writer.text(p[:, None], SCORES[p, None], [NAMES[i] for i in p]) for p in parts)


@pytest.mark.parametrize(
    ("format", "lines"),
    [
        ("pairs", ["3:0.5 1:0.25", "2:1", ""]),
        ("csv", ["label_1,score_1,label_2,score_2", "3,0.5,1,0.25", "2,1,,", ",,,"]),
        (
            "jsonl",
            [
                '{"labels": [3, 1], "scores": [0.5, 0.25]}',
                '{"labels": [2], "scores": [1]}',
                '{"labels": [], "scores": []}',
            ],
        ),
    ],
)
def test_short_and_empty_rows_keep_their_record(format, lines):
    ids, scores = [[3, 1], [2, -1], [-1, -1]], [[0.5, 0.25], [1, -np.inf], [0, 0]]
    assert PredictionWriter(format, None).text(np.array(ids), np.array(scores)).splitlines() == lines


def test_pairs_survive_any_name():
    for line, name, score in zip(written("pairs").splitlines(), NAMES, SCORES, strict=True):
        key, pair = line.split()
        label, number = pair.rsplit(":", 1)
        assert (unquote(key), unquote(label), np.float32(number)) == (name, name, score)


def test_json_lines_survive_any_name():
    for line, name, score in zip(written("jsonl").splitlines(), NAMES, SCORES, strict=True):
        assert json.loads(line) == {"id": name, "labels": [name], "scores": [pytest.approx(score)]}


def test_csv_survives_any_name_and_holds_no_formula():
    header, *rows = csv.reader(io.StringIO(written("csv"), newline=""))
    assert header == ["id", "label_1", "score_1"]
    for row, name in zip(rows, NAMES, strict=True):
        for cell in row[:2]:
            assert cell.removeprefix("'") == name
            assert cell.lstrip()[0] not in "=+-@"


def test_an_unknown_format_is_refused():
    with pytest.raises(ConfigError, match="pairs, csv, jsonl"):
        PredictionWriter("xml", None)


@pytest.mark.parametrize(("format", "escape"), [("pairs", "%1B"), ("csv", r"\x1b"), ("jsonl", r"\u001b")])
def test_no_control_character_reaches_a_terminal(format, escape):
    name = "\x1b[2J\x9b0m\x07\x7f\rtea"
    text = PredictionWriter(format, [name]).text(np.array([[0]]), np.array([[1.0]]), [name])
    assert text.replace("\n", "").replace("\t", "").isprintable()
    assert text.count(f"{escape}[2J") == 2
