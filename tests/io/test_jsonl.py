import io
import json

import pytest

from jslide.data.sources import read_training, stream_rows
from jslide.errors import DataError
from jslide.io import streams
from jslide.io.options import ReadOptions

RECORDS = [{"text": f'w{i} }},{{"', "labels": [f"t{i}"], "more": [{"a": 1}, {"b": 2}]} for i in range(30)]
ROWS = [({f"t{i}"}, {f"w{i}"}) for i in range(30)]


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        json.dumps(RECORDS[:9]) + "\n" + json.dumps(RECORDS[9:]),
    ],
    ids=["one line", "indented", "indented objects", "two arrays"],
)
def test_records_on_standard_input_in_any_layout(content, as_text, monkeypatch, any_block_size):
    def pipe():
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
        return "-"

    data, schema = read_training(pipe(), ReadOptions())
    assert as_text(data, schema) == ROWS
    streamed = [i for block in stream_rows(pipe(), schema) for i in block.features.indices]
    assert streamed == data.features.indices.tolist()


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_an_array_may_be_longer_than_a_line(separators, write, as_text, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 100)
    monkeypatch.setattr(streams, "MAX_LINE_BYTES", 400)
    path = write(json.dumps(RECORDS, separators=separators), "a.json")
    assert as_text(*read_training(path, ReadOptions())) == ROWS


def test_predict_takes_an_array_of_strings(write):
    _, schema = read_training(write("title,tags\ntea pot,x\n", "a.csv"), ReadOptions())
    (block,) = stream_rows(write('["tea", "", "a pot"]'), schema)
    assert [row.indices.tolist() for row in block.features] == [[1], [], [0]]


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        (json.dumps(RECORDS[:2])[:-1], 1, "never closed"),
        (json.dumps(RECORDS[:2], indent=1)[:-9], 16, "not valid JSON"),
        (json.dumps([RECORDS[0], {"text": "a", "labels": [[1]]}]), 1, "row 2 .*spans"),
        (lines(RECORDS[0]) + '{"text": "a",\n' + lines(*RECORDS), 2, "not valid JSON"),
        (lines(RECORDS[0], ["a"]), 2, "not a JSON object"),
    ],
    ids=range(5),
)
def test_a_fault_is_placed(content, line, cause, write):
    with pytest.raises(DataError, match=cause) as caught:
        read_training(write(content, "a.json"), ReadOptions())
    assert caught.value.line == line


@pytest.mark.parametrize("options", [{}, {"text_columns": ["title", "body"], "label_column": "tags"}])
def test_a_key_may_first_come_late(options, write, as_text, any_block_size):
    path = write(lines({"title": "a", "tags": "x"}, {"title": "b", "Body": "c", "tags": "y"}), "a.jsonl")
    data, schema = read_training(path, ReadOptions(**options))
    assert as_text(data, schema) == [({"x"}, {"a"}), ({"y"}, {"b", "c"})]
    assert sum(block.features.nnz for block in stream_rows(path, schema)) == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "which of .* holds the labels"),
        ({"label_column": "tags", "numeric_columns": ["n"]}, "no column 'n'"),
    ],
)
def test_keys_are_checked_over_the_whole_file(options, cause, write, any_block_size):
    path = write(lines({"title": "a", "tags": "x"}, {"title": "b", "labels": "y"}), "a.jsonl")
    with pytest.raises(DataError, match=cause):
        read_training(path, ReadOptions(**options))


def test_the_xmc_repository_s_raw_text(write, as_text):
    path = write(lines({"uid": "X", "title": "a", "content": "b", "target_ind": [4], "target_rel": [1.0]}))
    assert as_text(*read_training(path, ReadOptions())) == [({"4"}, {"a", "b"})]
