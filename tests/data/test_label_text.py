import numpy as np
import pytest
from scipy import sparse

from jslide.config import Config
from jslide.data.dataset import Dataset
from jslide.data.label_text import read_meanings, with_meanings
from jslide.data.schema import Schema
from jslide.data.sources import read_training
from jslide.errors import DataError

ROWS = 'id,text,labels\nr1,green tea,tea\npot,clay tea pot,"tea,cup"\nr3,clay cup,pot\n'
WANTED = {"cup": set(), "pot": {"a", "vessel"}, "tea": {"leaves"}, "jug, large": {"pours"}}


@pytest.fixture
def read(tmp_path):
    def read(name, content, rows=ROWS, **settings):
        (tmp_path / "rows.csv").write_text(rows)
        config = Config(subwords=False, **settings)
        data, schema = read_training(tmp_path / "rows.csv", config)
        if content is None:
            return with_meanings(data, schema, name)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return with_meanings(data, schema, read_meanings(str(tmp_path / name), config.encoding))

    return read


def words_of(data, schema):
    assert data.features.shape[1] == data.label_features.shape[1] == schema.features
    assert data.labels.shape[1] == data.label_features.shape[0] == schema.labels
    vocabulary = schema.featurizer.vocabulary
    return {
        n: {vocabulary[i] for i in row.indices}
        for n, row in zip(schema.label_names, data.label_features, strict=True)
    }


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'label,text\ntea,Leaves\npot,a vessel\n"jug, large",pours\n'),
        (
            "a.csv",
            "Code;Title;Description\r\ntea;Leaves;\r\npot;a;vessel\r\njug, large;pours;\r\n".encode("utf-16"),
        ),
        ("no-suffix", "name\tid\nLeaves\ttea\na vessel\tpot\npours\tjug, large\n"),
        (
            "a.jsonl",
            '{"tag": "tea", "text": "Leaves"}\n{"tag": "pot", "text": "a vessel"}\n'
            '{"tag": "jug, large", "text": "pours"}',
        ),
    ],
)
def test_any_table_with_a_label_column_and_text(read, name, content):
    assert words_of(*read(name, content)) == WANTED


def test_a_vocabulary_with_no_header_goes_with_rows_that_have_none(read):
    settings = {"header": False, "text_columns": [1], "label_column": 2}
    found = read(
        "subjects.tsv",
        "<http://a>\tLeaves\n<http://b>\tVessel\n",
        "tea\t<http://a>\npot\t<http://b> <http://a>\n",
        **settings,
    )
    assert words_of(*found) == {"http://a": {"leaves"}, "http://b": {"vessel"}}


def test_plain_lines_are_in_the_order_of_the_labels_numbers(read):
    rows = "text,labels\ngreen,10\nclay,2\n"
    found = words_of(*read("lines.txt", "".join(f"w{n}\n" if n != 1 else "\n" for n in range(12)), rows))
    assert found == {str(n): {f"w{n}"} - {"w1"} for n in range(12)}
    with pytest.raises(DataError, match="3 texts, but the labels go up to 10"):
        read("lines.txt", "a\nb\nc\n", rows)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("label,text\ntea,a\n<tea>,c\n", "'tea' is spelled in two ways"),
        ("label,text\nTEA,a\n", "none of its labels, such as 'TEA', is in the training data"),
        ("label,text\ntea,a\n,b\n", r"row 2 \(from 1\) has 0 labels"),
        ("title,text\ntea,a\n", "it names no labels"),
        ("label,x,y\ntea,a,b\n", "Give it a header that has label and text"),
    ],
)
def test_a_faulty_file_is_refused(read, content, message):
    with pytest.raises(DataError, match=message):
        read("a.csv", content)


def test_names_are_their_own_text_only_if_most_share_a_word_with_the_rows(read):
    assert words_of(*read("auto", None)) == {name: {name} for name in ("cup", "pot", "tea")}
    assert read("none", None)[0].label_features is None
    assert (
        read("auto", None, "text,labels\ngnd 1 a,gnd:1\ngnd 2,gnd:2\n3 c,gnd:3\n")[0].label_features is None
    )


def test_numbered_rows_take_a_matrix(tmp_path):
    data = Dataset(sparse.eye(2, 3, format="csr", dtype="f"), sparse.eye(2, format="csr", dtype="f"))
    sparse.save_npz(path := tmp_path / "z.npz", sparse.eye(3, 4, format="csr"))
    data, schema = with_meanings(data, Schema(3, 2), read_meanings(str(path), "utf-8"))
    assert (schema.features, schema.labels, data.labels.shape) == (4, 3, (2, 3))
    np.testing.assert_array_equal(data.label_features.toarray(), np.eye(3, 4))
    with pytest.raises(DataError, match="2 rows, but there are 3 labels"):
        with_meanings(data, schema, data.label_features[:2])
    (path := tmp_path / "z.txt").write_text("green tea\n")
    with pytest.raises(DataError, match="need a matrix of the same features"):
        with_meanings(data, schema, read_meanings(str(path), "utf-8"))


def test_rows_are_labels_only_if_their_ids_are_more_than_a_coincidence(read):
    data, schema = read("none", None, id_column="id")
    assert schema.own_labels(data.row_ids).tolist() == [-1, 1, -1]
    for rows in ([(n, n % 2 ^ 1) for n in range(300)], [(n, n) for n in range(9)]):
        text = "id,text,labels\n" + "".join(f"{key},a,{label}\n" for key, label in rows)
        assert not read("none", None, text, id_column="id")[1].rows_are_labels


def test_blank_lines_at_the_end_of_plain_text_make_no_labels(read):
    data, schema = read("a.txt", "tea\n\npot\n\n\n \n", rows="text,labels\ngreen,0\nclay,3\n")
    assert words_of(data, schema) == {"0": {"tea"}, "1": set(), "2": {"pot"}, "3": set()}
