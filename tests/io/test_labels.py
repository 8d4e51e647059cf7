import csv
import io
import json

import pytest

from jslide.data.sources import read_labelled, read_training
from jslide.errors import DataError
from jslide.io.options import ReadOptions


def table(cells):
    text = io.StringIO()
    csv.writer(text).writerows([("text", "labels"), *(("a", cell) for cell in cells)])
    return text.getvalue()


@pytest.fixture
def labels_of(write, as_text):
    def labels_of(content, name="a.csv", **options):
        rows = as_text(*read_training(write(content, name), ReadOptions(**options)))
        return [" ".join(sorted(labels)) for labels, _ in rows]

    return labels_of


@pytest.mark.parametrize(
    ("cells", "options", "labels"),
    [
        (["['a']", "nan", "None", "<NA>"], {}, ["a", "", "", ""]),
        (["a", 'c("a", "b")', "NA", "character(0)"], {}, ["a", "a b", "", ""]),
        (["nan", "NA", "None,a"], {}, ["nan", "NA", "None a"]),
        (["a", "b,c", "[misc]", "<unk>,a", "(none)"], {}, ["a", "b c", "[misc]", "<unk> a", "(none)"]),
        (["[a]", "[b]"], {}, ["a", "b"]),
        (["[a]", "[b", "['c']", "[4]"], {"keep_brackets": True}, ["[a]", "[b", "c", "4"]),
        (["a", "b", "[c]"], {"keep_brackets": False}, ["a", "b", "c"]),
        (["(a, b)", "c|d"], {"label_separator": "|"}, ["(a, b)", "c d"]),
        (["['a', 'b']"], {"label_separator": ""}, ["['a', 'b']"]),
        (["[1 0 1]", "[0. 1. 0.]", "[False, False, True]", "[0, 0, 0]", ""], {}, ["0 2", "1", "2", "", ""]),
        (["[1, 0, 1]"], {"multi_hot": False}, ["0 1"]),
        (["[1, 0]", "[0, 1]"], {"multi_hot": True}, ["0", "1"]),
        (["[0, 1, 1]", "[2]", "[0]"], {}, ["0 1", "2", "0"]),
    ],
)
def test_a_cell_is_read_as_its_column_suggests(cells, options, labels, labels_of, any_block_size):
    assert labels_of(table(cells), **options) == labels


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["a", "b", "['c', 'd"], "never closed.*keep_brackets"),
        (["[1, 0, 0]", "[0, 1, 0]", "[0, 1]"], "length 3.*multi_hot=false"),
    ],
)
def test_a_cell_that_does_not_fit_is_refused_with_its_line(cells, cause, labels_of, any_block_size):
    with pytest.raises(DataError, match=f"line 4: in 'labels', .*{cause}"):
        labels_of(table(cells))


@pytest.mark.parametrize(("vector", "message"), [([0, 1, 0], "multi_hot=false"), ([0, 1], "multi_hot=true")])
def test_the_reading_of_vectors_is_logged_with_its_key(vector, message, labels_of, caplog):
    caplog.set_level("INFO", "jslide")
    labels_of(json.dumps({"text": "a", "labels": vector}), "a.jsonl")
    assert message in caplog.text


def test_json_s_nan_is_no_label(labels_of):
    rows = ["NaN", '["a", NaN]', '"NaN"']
    assert labels_of("".join(f'{{"text": "a", "labels": {row}}}\n' for row in rows), "a.jsonl") == [
        "",
        "a",
        "NaN",
    ]


def test_a_model_s_bracketed_label_is_found_in_any_file(write):
    _, schema = read_training(write(table(["a", "b", "[misc]"]), "a.csv"), ReadOptions())
    test = read_labelled(write(table(["[misc]"]), "b.csv"), schema)
    assert test.labels.indices.tolist() == [schema.label_names.index("[misc]")]


def test_one_column_a_label(labels_of, write):
    content = "id,comment,spam,rude\n1,a,1,0\n2,b,TRUE,1.00\n3,c,n/a,no\n"
    options = {"label_column": ["spam", "rude"]}
    assert labels_of(content, **options) == ["spam", "rude spam", ""]
    _, schema = read_training(write(content, "a.csv"), ReadOptions(**options))
    test = read_labelled(write('{"comment": "a", "Rude": false, "SPAM": true}', "a.jsonl"), schema)
    assert test.labels.indices.tolist() == [schema.label_names.index("spam")]
    with pytest.raises(DataError, match="line 5: in 'rude', '-1' is neither 0 nor 1"):
        labels_of(content + "4,d,0,-1\n", **options)
