"""Tables as other tools export them."""

import json

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jslide.data.sources import read_labelled, read_training, stream_rows
from jslide.errors import DataError
from jslide.io.label_texts import read_label_texts
from jslide.io.options import ReadOptions


@pytest.fixture
def labels_in(as_text):
    def labels_in(path, listed=(), **options):
        return [labels for labels, _ in as_text(*read_training(path, ReadOptions(**options), None, listed))]

    return labels_in


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    ("cell", "labels"),
    [
        ({"choices": ["a", "b"]}, {"a", "b"}),
        ({"a": 1.0, "b": 0.0, "c": True, "name": 0.7}, {"a", "c", "name"}),
        ([{"uri": "u:1", "label": "one"}, {"uri": "u:2"}], {"u:1", "u:2"}),
        ([{"id": 1, "name": "bug", "color": "red"}], {"bug"}),
        ([{"id": 1, "score": 0.9}], {"1"}),
        ([{"id": 7, "result": [{"id": "x", "value": {"choices": ["a, b"]}}]}], {"a, b"}),
        ([{"taxonomy": [["Home", "Pots"], ["Sport"]]}], {"Home > Pots", "Sport"}),
    ],
)
@pytest.mark.parametrize("kept_as", ["json", "printed json", "printed python", "parquet"])
def test_a_nested_cell(cell, labels, kept_as, write, labels_in):
    path = write(lines({"text": "tea", "labels": cell}), "rows")
    if kept_as == "parquet":
        pq.write_table(pa.table({"text": ["tea"], "labels": [cell]}), path)
    elif kept_as != "json":
        printed = json.dumps(cell) if "json" in kept_as else repr(cell)
        pd.DataFrame({"text": ["tea"], "labels": [printed]}).to_csv(path, index=False)
    assert labels_in(path) == [labels]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ({"x": "a", "y": "b"}, "none is known to name a label"),
        ([[0, 5, "PER"]], "spans"),
        (json.loads('{"a":' * 40 + '"x"' + "}" * 40), "nested more than 16"),
        ('{"choices": ["a"', "cut short"),
    ],
)
def test_a_nest_that_names_no_label_is_refused(cell, message, write, labels_in):
    with pytest.raises(DataError, match=f"line 1: .*{message}"):
        labels_in(write(lines({"text": "tea", "labels": cell}), "rows.jsonl"))


def test_text_and_labels_under_other_names(write, as_text):
    task = {
        "id": 1,
        "data": {"text": "tea", "ref": 5},
        "annotations": [{"result": [{"value": {"choices": ["a"]}}]}],
    }
    assert as_text(*read_training(write(json.dumps([task]), "t.json"), ReadOptions())) == [({"a"}, {"tea"})]


def test_only_accepted_rows_count(write, labels_in):
    rows = [{"text": "tea", "label": name, "answer": name} for name in ("accept", "reject", "ignore")]
    assert labels_in(write(lines(*rows), "rows.jsonl")) == [{"accept"}]
    assert len(labels_in(write(lines(*rows, *[rows[0] | {"answer": "Paris"}] * 3), "quiz.jsonl"))) == 6


@pytest.mark.parametrize(
    ("header", "options"),
    [("label,label", {}), ("Tag 1,Tag 2", {}), ("label,label.1", {}), ("x,y", {"label_column": ("x", "y")})],
)
def test_names_spread_over_columns(header, options, write, labels_in):
    path = write(f"text,{header}\ntea,a,\npot,b,a\ncup,,c\n", "rows.csv")
    assert labels_in(path, **options) == [{"a"}, {"a", "b"}, {"c"}]


def test_a_separator_is_found_only_where_the_parts_are_labels(write, labels_in):
    assert labels_in(write("text,label\nx,a\ny,b\nz,a#b\n", "a.csv"))[2] == {"a", "b"}
    assert labels_in(write("text,label\nx,a\ny,b\nz,a#b\n", "b.csv"), listed=["a#b"])[2] == {"a#b"}
    assert labels_in(write("text,label\nx,C\ny,C#\nz,u#1\n", "c.csv")) == [{"C"}, {"C#"}, {"u#1"}]


def test_commas_in_names(write, labels_in):
    path = write('text,label\nx,"Pots, Pans, Cups"\ny,"Lawn\\, Garden,Cups"\n', "rows.csv")
    assert labels_in(path, listed=["Pots, Pans"]) == [{"Pots, Pans", "Cups"}, {"Lawn, Garden", "Cups"}]
    data, schema = read_training(path, ReadOptions(), None, ["Pots, Pans"])
    assert (read_labelled(path, schema).labels != data.labels).nnz == 0


def class_label_file(path, names, ids):
    feature = {"names": names, "_type": "ClassLabel"}
    feature = {"feature": feature, "_type": "List"} if isinstance(ids[0], list) else feature
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": feature}}})}
    pq.write_table(pa.table({"text": ["tea"] * len(ids), "label": ids}, metadata=metadata), path)
    return path


def test_class_labels_go_by_their_names(tmp_path, labels_in):
    assert labels_in(class_label_file(tmp_path / "a", ["x, y", "z"], [1, -1, 0])) == [{"z"}, set(), {"x, y"}]
    assert labels_in(class_label_file(tmp_path / "b", ["x", "z"], [[0, 1], [1]])) == [{"x", "z"}, {"z"}]
    with pytest.raises(DataError, match="names 1 classes"):
        labels_in(class_label_file(tmp_path / "c", ["x"], [1]))


@pytest.mark.parametrize("save", ["to_parquet", "to_csv"])
def test_pandas_s_index_is_no_column(save, tmp_path, as_text):
    getattr(pd.DataFrame({"review": ["tea", "pot"], "label": ["a", "b"]}, index=[7, 3]), save)(tmp_path / "t")
    assert as_text(*read_training(tmp_path / "t", ReadOptions())) == [({"a"}, {"tea"}), ({"b"}, {"pot"})]


@pytest.mark.parametrize(
    ("suffix", "content"),
    [("csv", "text,label\nw{0},{0}\n"), ("txt", "__label__{0} w{0}\n"), ("svm", "{0} {0}:1\n")],
)
def test_shards_are_read_in_order(suffix, content, write, tmp_path):
    for number in (10, 2, 1):
        write(content.format(number), f"set/part-{number}.{suffix}")
    for name in ("_SUCCESS", ".part-1.crc", "README.md", "_temporary/part-3", f"part-4.{suffix}"):
        write("", f"set/{name}")
    for source in (tmp_path / "set", tmp_path / "set" / f"part-*.{suffix}"):
        data, schema = read_training(source, ReadOptions())
        assert [list(schema.label_ids)[i] for i in data.labels.indices] == ["1", "2", "10"]
        assert sum(map(len, stream_rows(source, schema))) == 3


def test_a_partition_is_a_column(tmp_path, labels_in):
    pq.write_to_dataset(pa.table({"text": ["x", "y"], "label": ["a/b", "test"]}), tmp_path / "set", ["label"])
    assert labels_in(tmp_path / "set") == [{"a/b"}, {"test"}]


@pytest.mark.parametrize("other", ["test-0.csv", "labels.csv", "train-1.jsonl", "split=test/train-0.csv"])
def test_a_folder_of_several_sets_is_refused(other, write, tmp_path, labels_in):
    for name in ("train-0.csv", other):
        write("text,label\nx,a\n", f"set/{name}")
    with pytest.raises(DataError, match="do not look like shards"):
        labels_in(tmp_path / "set")


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        sheet["B5"].number_format = "000"
    book.save(path)
    return path


def test_a_workbook(tmp_path, labels_in):
    rows = [["Our products"], [], ["Title", "Tags"], ["tea\npot", "a, b"], ["cup", 7], [], ["mug", 250.1]]
    path = workbook(tmp_path / "a.xlsx", notes=[["Read me"]], rows=rows)
    assert labels_in(path) == [{"a", "b"}, {"007"}, {"250.1"}]
    path = workbook(tmp_path / "b.xlsx", train=rows, test=rows[:4])
    with pytest.raises(DataError, match=r"b\.xlsx#train"):
        labels_in(path)
    assert labels_in(f"{path}#test") == [{"a", "b"}]
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(DataError, match="cannot be read as a workbook"):
        labels_in(path)


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        (
            "v.csv",
            "uri,notation,label_en,label_fi\nu:1,,tea,tee\nu:2,7,pot,kannu\n",
            ["tea tee", "pot kannu"],
        ),
        ("v.csv", "uri,label\nu:1,tea\nu:2,pot\n", ["tea", "pot"]),
        ("v.csv", "u:1,tea\nu:2,pot\n", ["tea", "pot"]),
        ("v.tsv", "<u:1>\ttea\n<u:2>\ttitle\t7\n", ["tea", "title"]),
        ("v.txt", "<u:1>\ttea, green\n<u:2>\tpot\n", ["tea, green", "pot"]),
    ],
)
def test_a_label_file_s_layout_is_its_own(name, content, texts, write):
    given = read_label_texts(str(write(content, name)), "utf-8")
    assert (given.spelled_as(["u:1"]).names, given.texts) == (["u:1", "u:2"], texts)


def test_an_unknown_header_is_not_taken_for_a_label(write):
    with pytest.raises(DataError, match="'sku' may be a new label"):
        read_label_texts(str(write("sku,meaning\na,tea\n", "v.csv")), "utf-8").spelled_as(["a"])
