import numpy as np
import pytest
from scipy import sparse

from jslide.data.sources import read_training
from jslide.errors import DataError
from jslide.io.options import ReadOptions

TEXTS = "green tea, hot\n\n10:30 pot\n"
ROWS = [({"0", "2"}, {"green", "tea", "hot"}), ({"1"}, set()), (set(), {"10", "30", "pot"})]


@pytest.mark.parametrize("start", ["10:30 ", "# ", "{", "3,4 ", "[{ ", "title,tags "])
def test_a_line_with_a_label_is_fasttext_whatever_it_starts_with(start, write):
    assert read_training(write(f"{start}tea __label__a\n"), ReadOptions())[1].label_names == ["a"]


def test_a_label_in_a_comment_leaves_numbered_rows_numbered(write):
    assert read_training(write("# from __label__ lines\n1 2:1 3:1\n"), ReadOptions())[1].featurizer is None


@pytest.mark.parametrize(
    ("name", "content", "labels", "warns"),
    [
        ("a.txt", "__label__São\xa0Paulo\ttea __label__a\u3000b\n", {"São\xa0Paulo", "a\u3000b"}, False),
        ("a.txt", "__label__a, __label__b,__label__c tea\n", {"a", "b", "c"}, True),
        ("a.txt", '"__label__a __label__b tea,"\n', {"a", "b"}, False),
        ("a.txt", '__label__12" __label__, tea\n', {'12"', ","}, True),
        ("a.txt", "__label__a,b tea\n", {"a,b"}, True),
        ("a.csv", "__label__a,tea\n", {"a"}, False),
        ("a.csv", '"__label__a __label__b","tea"\n', {"a", "b"}, False),
    ],
)
def test_where_a_fasttext_label_ends(name, content, labels, warns, write, as_text, caplog):
    assert as_text(*read_training(write(content, name), ReadOptions())) == [(labels, {"tea"})]
    assert ("line 1: a __label__ touches" in caplog.text) == warns


@pytest.mark.parametrize(
    ("texts", "labels", "content", "separator"),
    [
        ("train_raw_texts.txt", "train_labels.txt", "0 2\n1\n\n", " "),
        ("X.trn.txt", "Y.trn.txt", "0,2\r\n1\r\n\r\n\r\n", ","),
        ("text.txt", "labels.txt", "['0', '2']\n['1']\n[]\n", ","),
    ],
)
def test_a_file_of_labels_beside_the_texts(texts, labels, content, separator, write, as_text, any_block_size):
    texts, labels = write(TEXTS, texts), write(content, labels)
    for source in (texts, f"{texts},{labels}"):
        assert as_text(*read_training(source, ReadOptions(label_separator=separator))) == ROWS


def test_a_matrix_of_labels_beside_the_texts(write, as_text, tmp_path):
    sparse.save_npz(tmp_path / "Y.trn.npz", sparse.csr_matrix(np.array([[1, 0, 1], [0, 1, 0], [0, 0, 0]])))
    assert as_text(*read_training(write(TEXTS, "X.trn.txt"), ReadOptions())) == ROWS


def test_a_file_with_labels_of_its_own_ignores_one_beside_it(write):
    write("b\n", "labels.txt")
    assert read_training(write("__label__a tea\n", "texts.txt"), ReadOptions())[1].label_names == ["a"]


@pytest.mark.parametrize(
    ("name", "labels", "cause"),
    [
        ("a.txt", "x\ny\n", "2 rows, but .* 3 lines"),
        ("a.txt", "x\n" * 4, "4 rows"),
        ("a.csv", "x\n" * 3, "format=text"),
    ],
)
def test_the_two_files_must_line_up(name, labels, cause, write, any_block_size):
    with pytest.raises(DataError, match=cause):
        read_training(f"{write(TEXTS, name)},{write(labels, 'b.txt')}", ReadOptions())


def test_labels_that_blanks_may_part_get_a_hint(write, caplog):
    write("a b\nb\nb c\n", "labels.txt")
    read_training(write(TEXTS, "texts.txt"), ReadOptions())
    assert "'label_separator= '" in caplog.text
