import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse

from jslide.data.memory import fit_features, fit_labels, holds_text, to_features
from jslide.data.schema import Schema
from jslide.data.sources import read_labelled, read_training
from jslide.errors import DataError
from jslide.io import arrow
from jslide.io.options import ReadOptions

TEXTS, OPTIONS = ["Green tea", None, "C++ café tea"], ReadOptions(ngrams=2)
FORMS = {
    "list": TEXTS,
    "array": np.array(TEXTS),
    "series": pd.Series(TEXTS, index=[5, 3, 4]),
    "nullable series": pd.Series(TEXTS, dtype="string"),
    "arrow array": pa.chunked_array([TEXTS]),
    "frame": pd.DataFrame({"id": [1, 2, 3], "Title": TEXTS, "tags": "x"}, index=[5, 3, 4]),
    "lone column": pd.DataFrame(TEXTS),
    "arrow table": pa.table({"title": TEXTS}),
    "dict": {"text": TEXTS},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_features_of_the_file(form, write, monkeypatch):
    monkeypatch.setattr(arrow, "BLOCK_ROWS", 2)
    data, read = read_training(write("title,tags\nGreen tea,x\n,x\nC++ café tea,x\n", "a.csv"), OPTIONS)
    assert holds_text(FORMS[form], OPTIONS)
    rows, schema = fit_features(FORMS[form], OPTIONS)
    features = rows.features
    assert schema.featurizer.vocabulary == read.featurizer.vocabulary
    for found in (features, to_features(FORMS[form], read).features, to_features(TEXTS, schema).features):
        assert found.format == "csr" and (found != data.features).nnz == 0
    assert to_features([], schema).features.shape == (0, schema.features)


def test_numbers_are_a_matrix_unless_their_columns_are_named():
    frame = pd.DataFrame({"a": [1, 2], "b": pd.Series(["0.5", 3], dtype=object)})
    for X in (frame, pa.table({"a": [1.5]}), np.eye(2), [[1, 2]], sparse.eye(2), sparse.coo_array([1, 2])):
        assert not holds_text(X, OPTIONS)
    assert holds_text(frame, ReadOptions(numeric_columns=["a"]))


def test_columns_that_are_left_out_are_named(caplog):
    fit_features(pd.DataFrame({"text": ["a"], "price": [1]}), OPTIONS)
    assert "['price'] are not used" in caplog.text


@pytest.mark.parametrize(
    ("X", "cause"),
    [
        ("tea", r"pass \[text\]"),
        (["tea", 3], "row 1"),
        ([["green", "tea"]], "row 0"),
        ([], "no rows"),
        ([""], "no row has any text"),
        (pd.DataFrame({"a": ["x"], "b": ["y"]}), "text_columns"),
        ({"text": ["a"], "title": []}, "not a table"),
    ],
)
def test_other_input_is_refused(X, cause):
    with pytest.raises(DataError, match=cause):
        fit_features(X, OPTIONS)


def test_a_model_of_numbered_features_takes_no_text():
    with pytest.raises(DataError, match="numbered features"):
        to_features(["tea"], Schema(3, 3))


def test_labels_join_those_of_an_earlier_schema(write):
    eye = sparse.eye(2, format="csr", dtype=np.float32)
    _, schema = fit_labels(eye, None, fit_features(["a", "b"], OPTIONS)[1])
    assert (schema.labels, schema.label_names) == (2, None)
    assert read_labelled(write("__label__1 a\n"), schema).labels.indices.tolist() == [1]
    labels, grown = fit_labels(eye, ["new", "0"], fit_features(["c", "a"], OPTIONS, schema)[1])
    assert (grown.label_names, labels.indices.tolist()) == (["0", "1", "new"], [2, 0])
    assert grown.featurizer.vocabulary == ["a", "b", "c"]
