import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from jslide.data.memory import fit_features, to_features
from jslide.data.schema import Schema
from jslide.data.sources import read_labelled, read_training, stream_rows
from jslide.errors import ConfigError, DataError
from jslide.io import cache
from jslide.io.options import ReadOptions

FIELDS = {"category_columns": ["category", "floor"], "numeric_columns": ["size"], "vector_columns": ["place"]}
FRAME = pd.DataFrame(
    {
        "title": ["green tea", "pot", None, "cup"],
        "category": ["Drink", None, "tool", "drink "],
        "floor": [1, 2, None, 1],
        "size": [0, 1e9, -2.5, None],
        "place": [np.array([1.0, 0]), None, np.array([0.5, np.nan]), np.array([0, 4.0])],
        "tags": [["a"], ["b"], ["b"], ["a"]],
    }
)


def named(row, schema):
    return {schema.featurizer.vocabulary[i]: float(v) for i, v in zip(row.indices, row.data, strict=True)}


@pytest.mark.parametrize("format", ["csv", "json", "parquet", "feather"])
def test_every_format_gives_the_features_of_the_frame(format, tmp_path, as_rows, any_block_size):
    rows, fitted = fit_features(FRAME, ReadOptions(**FIELDS))
    expected = rows.features
    path = tmp_path / f"a.{format}"
    getattr(FRAME, f"to_{format}")(path, **{"orient": "records"} if format == "json" else {})
    for _ in ("parsed", "cached"):
        data, schema = read_training(path, ReadOptions(**FIELDS))
        cache.wait_for_writes()
        assert schema.featurizer.vocabulary == fitted.featurizer.vocabulary
        assert as_rows(data) and (data.features != expected).nnz == 0
    schema.save(tmp_path / "model")
    schema = Schema.load(tmp_path / "model")
    streamed = sparse.vstack([block.features for block in stream_rows(path, schema)])
    for features in (read_labelled(path, schema).features, streamed, to_features(FRAME, schema).features):
        assert (features != expected).nnz == 0


def test_a_missing_value_has_no_feature_and_rows_have_length_1():
    rows, schema = fit_features(FRAME, ReadOptions(**FIELDS))
    features = rows.features
    assert {term.split("[")[0] for term in named(features[1], schema)} == {"pot", "floor=2", "size"}
    assert {"category=drink", "floor=1"} < named(features[0], schema).keys() & named(
        features[3], schema
    ).keys()
    np.testing.assert_allclose(sparse.linalg.norm(features, axis=1), 1, rtol=1e-6)


def test_numbers_of_any_scale_are_alike_when_near():
    _, schema = fit_features({"n": np.geomspace(1, 1e12, 500)}, ReadOptions(numeric_columns=["n"]))
    x = to_features({"n": [10, 11, 1e4, 1e12, np.inf, 1, -5]}, schema).features.toarray()
    assert x[0] @ x[1] > 0.99 > 0.1 > x[0] @ x[2]
    np.testing.assert_array_equal(x[[3, 5]], x[[4, 6]])
    assert (
        to_features({"n": ["10,5", " 1E1"]}, schema).features
        != to_features({"n": [10.5, 10]}, schema).features
    ).nnz == 0


def test_vectors_are_centred_and_scaled_and_keep_their_size():
    rng = np.random.default_rng(0)
    vectors = rng.normal([1000, 0], [100, 0.01], (500, 2))
    rows, schema = fit_features({"v": list(vectors)}, ReadOptions(vector_columns=["v"]))
    features = rows.features
    x = features.toarray()
    np.testing.assert_allclose(x[:, :2] / x[:, 2:], (vectors - vectors.mean(0)) / vectors.std(0), atol=1e-4)
    with pytest.raises(DataError, match="3 numbers, but those of training had 2"):
        to_features({"v": [[1, 2, 3]]}, schema)


def test_a_table_needs_no_text(write, as_text, caplog):
    path = write("sku,kind,n,tags\n1,\"['a', 'b']\",,x\n2,c,NA,y\n", "a.csv")
    data, schema = read_training(path, ReadOptions(category_columns=["kind"], numeric_columns=["n"]))
    assert as_text(data, schema) == [({"x"}, {"kind=a", "kind=b"}), ({"y"}, {"kind=c"})]
    assert caplog.messages == ["No row has a value in the column 'n'."]
    with pytest.raises(DataError, match="takes only the columns"):
        list(stream_rows(write("tea\n"), schema))


def test_text_alone_is_taken_with_a_warning(write, caplog):
    _, schema = fit_features(FRAME, ReadOptions(**FIELDS))
    assert named(next(stream_rows(write("pot\n"), schema)).features, schema) == {"pot": 1}
    assert "count as missing" in caplog.text
    with pytest.raises(DataError, match="no column 'floor'"):
        to_features(FRAME.drop(columns="floor"), schema)
    with pytest.raises(DataError, match="text alone"):
        read_training(write("__label__a tea\n"), ReadOptions(**FIELDS))


def test_growth_keeps_every_id_knot_and_scale():
    rows, schema = fit_features(FRAME, ReadOptions(**FIELDS))
    before = rows.features
    more = FRAME.assign(title="new", category="toy", size=7, place=[[9, 9]] * 4)
    _, grown = fit_features(more, ReadOptions(), schema)
    assert grown.featurizer.vocabulary[schema.features :] == ["new", "category=toy"]
    assert (to_features(FRAME, grown).features[:, : schema.features] != before).nnz == 0
    with pytest.raises(ConfigError, match="has 'floor' in category_columns"):
        fit_features(more, ReadOptions(category_columns=["size"], numeric_columns=["floor"]), schema)
    with pytest.raises(ConfigError, match="trained with \\['size'\\]"):
        next(stream_rows("unread", schema, schema.reading({"numeric_columns": ["price"]})))


@pytest.mark.parametrize(
    ("cell", "key", "cause"),
    [
        ("1,500", "numeric_columns", "'1,500' could have decimals or thousands"),
        ("[1, 2]", "vector_columns", r"shape \[2\], where \[1\]"),
        ("[x]", "vector_columns", "'x' is not a number"),
        (str(np.zeros(2000)), "vector_columns", "cut short"),
    ],
)
def test_a_bad_value_is_refused_with_its_line(cell, key, cause, write):
    with pytest.raises(DataError, match=f"line 3: in 'n', .*{cause}"):
        read_training(write(f'text,n,tags\na,1,x\nb,"{cell}",y\n', "a.csv"), ReadOptions(**{key: ["n"]}))
