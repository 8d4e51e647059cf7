import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse
from scipy.special import softmax

from jslide.data.dataset import Dataset
from jslide.data.schema import Schema
from jslide.data.tfidf import Featurizer
from jslide.errors import ConfigError, DataError
from jslide.lsh.tables import query_codes
from jslide.model.evaluation import evaluate
from jslide.model.model import load
from jslide.ops.sparse import PAD
from jslide.scoring import jax_ops
from tests import stored
from tests.stored import Shape

SLIDE = Shape(41, 5, (12, 7), activation="relu", scale=None, output_bias=True, normalize=False)


def test_predictions_equal_a_dense_network(backend, make_model, X, dense_logits, assert_best):
    model = make_model()
    model = dataclasses.replace(model, backend=backend) if model.needs_jax() else model
    ids, scores = model.predict(X)
    assert (ids.dtype, scores.dtype) == (np.int32, np.float32)
    assert_best((ids, scores), dense_logits(model, X), 5)


def test_k_above_the_labels_gives_each_label_once(make_model, X, dense_logits, assert_best):
    model = make_model(SLIDE)
    assert_best(model.predict(X, 1000), dense_logits(model, X), 5)


def test_tables_of_bfloat16_and_of_8_bits(model, X, dense_logits, assert_best):
    tables = {
        name: stored.weights_of(model)[name].astype(jnp.bfloat16) for name in ("input_table", "label_table")
    }
    rounded = stored.with_components(model, model.components["network"].compact())
    assert_best(
        (narrow := stored.with_weights(model, **tables)).predict(X, 400), dense_logits(narrow, X), 301
    )
    np.testing.assert_allclose(
        rounded.encode(X) @ rounded.label_vectors().T, dense_logits(model, X), atol=0.15
    )
    assert stored.dtypes_of(rounded) == {"int8"}


def test_narrower_wider_and_dense_input(model, X, dense_logits, assert_best, caplog):
    narrow = X[:, :30]
    assert_best(
        model.predict(narrow.toarray()), dense_logits(model, sparse.hstack([narrow, 0 * X[:, 30:]])), 5
    )
    assert not caplog.records
    fresh = dataclasses.replace(model)
    for _ in range(2):
        assert_best(fresh.predict(sparse.hstack([X, X])), dense_logits(model, X), 5)
    assert [record.message for record in caplog.records] == [
        "Features with ids from 41 up were not in training, and are ignored."
    ]
    assert model.predict(X[:0], 3)[0].shape == model.predict([], 3)[1].shape == (0, 3)


def test_exclusions_apply_before_the_top_k(model, X, dense_logits, assert_best):
    logits = dense_logits(model, X)
    order = np.argsort(-logits, axis=1)
    lists = [order[row, :count].tolist() for row, count in enumerate([0, 1, 3, 299, 301, 2, 290] + [1] * 6)]
    for row, labels in enumerate(lists):
        logits[row, labels] = -np.inf
    lists[1] += [*lists[1], 5000]  # a repeat, and a label that the model lacks
    for exclude in (lists, sparse.coo_matrix(np.isinf(logits)), np.isinf(logits)):
        assert_best(model.predict(X, exclude=exclude), logits, 5)
    stored_zeros = sparse.csr_matrix(np.ones(logits.shape))
    stored_zeros.data[:] = 0
    assert_best(model.predict(X, exclude=stored_zeros), dense_logits(model, X), 5)
    assert stored_zeros.nnz == logits.size


def test_text_and_names(make_model, dense_logits, assert_best):
    featurizer = Featurizer([f"word{i}" for i in range(41)], np.linspace(1, 3, 41, dtype=np.float32))
    model = make_model(schema=Schema(41, 301, [f"tag {i}" for i in range(301)], featurizer))
    texts = ["Word3 word7 word7", "word40 unknown"]
    logits = dense_logits(model, featurizer.transform(texts).features)
    for given in (texts, np.array(texts), iter(texts)):
        assert_best(model.predict(given), logits, 5)
    best = logits[0].argmax()
    logits[0, best] = -np.inf
    assert_best(model.predict(texts, exclude=[[model.label_names[best], "no such tag"], []]), logits, 5)
    with pytest.raises(DataError, match=r"pass \[text\]"):
        model.predict("word3")
    texts = ["zzz", "word3", ""]
    ids, scores = model.predict(iter(texts))
    for blank in (ids == -1, scores == -np.inf, model.probabilities(texts, [[0, 1]] * 3) == 0):
        assert blank.all(axis=1).tolist() == [True, False, True]
    every_label = sparse.csr_matrix(np.ones((3, 301), np.float32))
    assert evaluate(model, Dataset(featurizer.transform(texts).features, every_label))[
        "p@1"
    ] == pytest.approx(100 / 3, 1e-4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"k": 0}, ConfigError, "k must"),
        ({"k": 2.5}, ConfigError, "k must"),
        ({"search": "fast"}, ConfigError, "exact, tables"),
        ({"exclude": [[1]]}, DataError, "1 rows, but the data has 13"),
        ({"exclude": [1] * 13}, DataError, "a list for each row"),
        ({"exclude": [["name"]] * 13}, DataError, "no label id"),
        ({"exclude": [[-2]] * 13}, DataError, "no label id"),
        ({"X": ["some text"]}, DataError, "numbered features"),
        ({"X": [[np.nan]]}, DataError, "NaN"),
    ],
)
def test_bad_requests_are_refused(model, X, arguments, error, message):
    with pytest.raises(error, match=message):
        model.predict(**{"X": X, **arguments})


def test_scores_that_overflow_are_refused(make_model, X):
    huge = X.toarray()
    huge[7] = 3e38
    with pytest.raises(DataError, match="row 7"):
        make_model(SLIDE).predict(huge)


def test_probabilities(model, X, dense_logits):
    shares = softmax(dense_logits(model, X), axis=1)
    expected = 1 - (1 - shares) ** 2
    np.testing.assert_allclose(model.probabilities(X), expected, rtol=1e-3, atol=1e-12)
    ids = model.predict(X)[0]
    ids[2, 3:] = -1
    wanted = np.where(ids < 0, 0, np.take_along_axis(expected, ids, axis=1))
    np.testing.assert_allclose(model.probabilities(X, ids), wanted, rtol=1e-3)
    one_a_row = dataclasses.replace(model, label_counts=np.ones(301, int), training_rows=301)
    np.testing.assert_allclose(one_a_row.probabilities(X), shares, rtol=1e-3, atol=1e-12)
    with pytest.raises(DataError, match="below 301"):
        model.probabilities(X, ids + 301)


@pytest.mark.parametrize("changes", [{}, dataclasses.asdict(SLIDE)])
def test_vectors_multiply_to_the_scores(model, make_model, X, dense_logits, changes):
    model = make_model(dataclasses.replace(stored.architecture_of(model), **changes))
    np.testing.assert_allclose(model.encode(X) @ model.label_vectors().T, dense_logits(model, X), atol=1e-3)
    np.testing.assert_array_equal(model.label_vectors(2, 4), model.label_vectors()[2:4])


@pytest.mark.parametrize(("devices", "changes"), [(3, {}), (8, dataclasses.asdict(SLIDE))])
@pytest.mark.parametrize("make_model", ["jax"], indirect=True)
def test_shards_give_the_same_answers(
    model, make_model, X, dense_logits, assert_best, tmp_path, devices, changes
):
    if jax.device_count() < devices:
        pytest.skip(f"needs {devices} devices")
    whole = make_model(dataclasses.replace(stored.architecture_of(model), **changes))
    if changes:  # fewer labels than devices, all of which score below the padding's 0
        stored.weights_of(whole)["label_bias"][:] -= 1000
    whole.save(tmp_path / "one")
    spread, labels = load(tmp_path / "one", devices), stored.architecture_of(whole).labels
    assert len(spread._runtime.get("exact")[0].encoder.labels.vectors.codes.sharding.device_set) == devices
    assert_best(spread.predict(X, labels), dense_logits(whole, X), labels)
    assert_best(spread.predict(X, labels, search="tables"), dense_logits(whole, X), labels)
    ids = whole.predict(X)[0]
    np.testing.assert_allclose(spread.probabilities(X, ids), whole.probabilities(X, ids), atol=1e-3)
    np.testing.assert_allclose(spread.probabilities(X), whole.probabilities(X), atol=1e-3)
    spread.save(tmp_path / "many")
    for name, array in stored.weights_of(load(tmp_path / "many")).items():
        np.testing.assert_array_equal(array, stored.weights_of(whole)[name])
    with pytest.raises(ConfigError, match="devices is 99"):
        load(tmp_path / "one", 99)


@pytest.mark.parametrize("make_model", ["jax"], indirect=True)
@pytest.mark.slow
def test_threads_and_mixed_sizes_share_a_few_compilations(voting, make_voting, X, assert_best):
    rng = np.random.default_rng(0)
    calls = [(rng.integers(13, size=int(600 ** rng.random())), int(rng.integers(1, 9))) for _ in range(200)]
    shared, (ids, scores) = make_voting(), voting.predict(X, 301)
    logits = np.take_along_axis(scores, np.argsort(ids), axis=1)
    before = jax_ops._compiled._cache_size()

    def call(job):
        rows, k = job
        assert_best(shared.predict(X[rows], k), logits[rows], k)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, calls))
    after = jax_ops._compiled._cache_size()
    assert after - before <= 8
    make_voting().predict(X)
    assert jax_ops._compiled._cache_size() == after


def test_blocks_keep_their_rows(voting, X, monkeypatch):
    expected = voting.predict(X, exclude=np.eye(13, 301, dtype=bool))
    monkeypatch.setattr("jslide.model.model._BLOCK_VALUES", 15)
    np.testing.assert_allclose(voting.predict(X, exclude=np.eye(13, 301, dtype=bool)), expected, atol=1e-4)


def test_a_pickled_copy_predicts_the_same(model, X):
    np.testing.assert_allclose(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X), atol=1e-4)


@pytest.mark.parametrize("name", ["label_table", "input_table", "bias_0"])
def test_weights_of_the_wrong_shape_are_refused(model, name):
    with pytest.raises(ValueError, match=r"do(es)? not fit"):
        stored.with_weights(model, **{name: stored.weights_of(model)[name][:-1]}).components[
            "network"
        ].check()


@pytest.mark.parametrize("make_model", ["jax"], indirect=True)
def test_a_per_row_model_ranks_what_its_own_buckets_hold(make_model, X, dense_logits, assert_best):
    settings = {"sampler": "per_row", "hash": "wta", "tables": 6, "digits": 2, "bin_size": 4, "threshold": 3}
    model = make_model(Shape(41, 301, (16,), scale=None), settings=settings | {"bucket_capacity": 64})
    found, own = model.predict(X, 60, search="tables"), model._runtime.get("tables")[1]
    tables = jax.device_get(own.tables)
    codes = jax.jit(query_codes, static_argnums=0)(own.union.family, tables, model.encode(X))
    assert tables.slots.shape == (6, 16, 64)
    logits = dense_logits(model, X)
    for row, buckets in enumerate(tables.slots[np.arange(6), np.asarray(codes)]):
        logits[row, np.bincount(buckets[buckets != PAD], minlength=301) < 3] = -np.inf
    assert_best(found, logits, 60)
    assert (found[0][:, 0] >= 0).any() and (found[0][:, -1] == -1).all()
