import pytest

from jslide.data.sources import read_training, stream_rows
from jslide.errors import DataError
from jslide.io.options import ReadOptions

ROWS = [({"0", "3"}, {"green", "tea"}), ({"1"}, {"10", "30", "pot"})]


def terms(path, schema):
    vocabulary = schema.featurizer.vocabulary
    return [
        " ".join(vocabulary[i] for i in row.indices) for b in stream_rows(path, schema) for row in b.features
    ]


@pytest.mark.parametrize(
    ("content", "text", "label"),
    [
        ("0,3\tGreen, tea\n1\t10:30 pot\n", 2, 1),
        ("Green tea\t<0> <3>\n10:30, pot\t<1>\n", 1, 2),
        ('Green tea,"0,3"\n10:30 pot,1\n', 1, 2),
        ("\nGreen tea;0,3\n10:30 pot;1\n", 1, 2),
    ],
)
def test_a_table_with_no_header(content, text, label, write, as_text):
    path = write(content)
    with pytest.raises(DataError, match="header=false"):
        read_training(path, ReadOptions())
    data, schema = read_training(path, ReadOptions(header=False, text_columns=[text], label_column=label))
    assert as_text(data, schema) == ROWS
    assert terms(path, schema) == ["green tea", "10 30 pot"]
    assert terms(write("green, tea\npot, 10\n"), schema) == ["green tea", "10 pot"]
    assert terms(write('{"id": 1, "text": "pot"}'), schema) == ["pot"]


@pytest.mark.parametrize(
    ("content", "cause"), [("a,b;c\nd,e;f\n", "Set delimiter"), ("a\nb\n", "count from 1")]
)
def test_columns_that_cannot_be_counted_are_refused(content, cause, write):
    with pytest.raises(DataError, match=cause):
        read_training(write(content), ReadOptions(header=False, text_columns=[1], label_column=2))


def test_a_header_that_is_read_as_a_row_is_warned_of(write, caplog):
    read_training(write("text,tags\na,b\n"), ReadOptions(header=False, label_column=2))
    assert "set header=true" in caplog.text


@pytest.fixture
def schema(write):
    return read_training(write("title,tags\ntea pot,x\n", "a.csv"), ReadOptions())[1]


@pytest.mark.parametrize(
    "odd", ["passport, ID", "passport,ID", "name, ID", "title, description", "size; class"]
)
@pytest.mark.parametrize("lines", ["{}", "{}\ntea, pot\npot", "tea\n{}", "tea\n{}\ntea, pot", "tea\n{}\npot"])
def test_a_line_that_looks_like_a_header_is_one_more_text(odd, lines, schema, write):
    expected = [" ".join(word for word in ("pot", "tea") if word in line) for line in lines.split("\n")]
    assert terms(write(lines.format(odd)), schema) == expected


@pytest.mark.parametrize(
    "content",
    ["id,title\npot,tea\n", "id, title\npot, tea\n", "id\tblurb\npot\ttea\n", "Stock\n\nid,title\npot,tea\n"],
)
def test_a_table_with_no_suffix_is_still_a_table(content, schema, write):
    assert terms(write(content), schema) == ["tea"]
