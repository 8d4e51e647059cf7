import pytest

from jslide.data.exclusions import read_exclusions
from jslide.data.schema import Schema
from jslide.errors import DataError


@pytest.mark.parametrize("text", ["2 0\n0 1\n2 0\n", "\ufeff# pairs\r\n0,1\r\n\r\n2.0e+00\t0.0e+00"])
def test_pairs_become_a_matrix(text, write, any_block_size):
    assert read_exclusions(write(text), Schema(1, 2)).toarray().tolist() == [[0, 1], [0, 0], [1, 0]]
    assert read_exclusions(write(text), Schema(1, 2), rows=5).shape == (5, 2)


def test_an_empty_filter_excludes_nothing(write):
    assert read_exclusions(write(""), Schema(1, 2), rows=2).toarray().tolist() == [[0, 0], [0, 0]]


def test_labels_may_be_named(write, caplog):
    schema = Schema(1, 3, ["green tea", "007", "pot"])
    matrix = read_exclusions(write("0 green tea\n1 007\n1 green%20tea\n1 2\n"), schema)
    assert matrix.toarray().tolist() == [[1, 0, 0], [1, 1, 0]]
    assert "The first is line 4" in caplog.text


@pytest.mark.parametrize(
    ("line", "rows", "cause"),
    [
        ("1", 3, "not a row and a label"),
        ("1 0 1", 3, "not a row and a label"),
        ("-1 0", 3, "not a row and a label"),
        ("1 0.5", 3, "not a row and a label"),
        ("3 0", 3, "only 3 rows"),
        ("2000000000 0", None, "at most"),
    ],
)
def test_faults_name_their_line(line, rows, cause, write):
    with pytest.raises(DataError, match=f"line 2: .*{cause}"):
        read_exclusions(write(f"0 0\n{line}\n"), Schema(1, 2), rows)
