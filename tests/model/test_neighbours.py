import dataclasses
import pickle

import jax
import numpy as np
import pytest
from scipy.special import softmax
from sklearn.preprocessing import normalize

from jslide.components.neighbours import index_cues, neighbours
from jslide.components.neighbours.neighbours import Neighbours
from jslide.data.dataset import Dataset
from jslide.errors import ConfigError, ModelError
from jslide.io.arrays import as_features
from jslide.model.model import load
from tests import stored


def keeping(model, data, count):
    return stored.with_components(model, stored.fitted(Neighbours, data, neighbours=count))


@pytest.fixture
def dense_scores(training_rows, dense_logits):
    """What `Rule` describes, with no limit on the search or on the labels that get a bonus."""
    x, y = training_rows.features.toarray().astype(np.float64), training_rows.labels.toarray()

    def scores(model, X):
        rule, result = model.components["neighbours"].rule, dense_logits(model, X)
        kept, queries = (
            np.sign(m) * np.sqrt(abs(m)) * model.components["neighbours"].index.weights
            for m in (x, X.toarray())
        )
        for row, cosines in enumerate(normalize(queries) @ normalize(kept).T):
            votes, cue = np.zeros(y.shape[1]), np.zeros(y.shape[1])
            for rank, near in enumerate(np.argsort(-cosines)[: int(rule.neighbours)]):
                if cosines[near] > 0 and y[near].any():
                    share = (y[near].sum() / y.sum(axis=1).mean()) ** -rule.sharing
                    share *= (cosines[near] / cosines.max()) ** rule.focus
                    votes += (
                        y[near] * share * np.exp(-rule.damping * cosines[near]) / (rule.rank_offset + rank)
                    )
            for feature in np.flatnonzero(queries[row]):
                alike = y[x[:, feature] * queries[row, feature] > 0]
                cues = (alike.sum(axis=0) - 1) / (len(alike) + 1)
                best = np.argsort(cues, kind="stable")[-8:]
                cue[best] += np.where(cues[best] >= 0.05, cues[best], 0) ** 8
            result[row] += (
                rule.weight * np.log1p(votes / rule.floor) + rule.cue_weight * np.minimum(cue, 1) ** 0.125
            )
        return result

    return scores


def test_features_get_the_rarity_that_their_values_lack():
    rng = np.random.default_rng(0)
    present = rng.random((400, 300)) < 1 / np.arange(2, 302)
    idf = 1 + np.log(401 / (1 + present.sum(axis=0)))
    for values in (present, present * idf):
        features = as_features(values)
        weights = stored.fitted(
            Neighbours, Dataset(features, as_features(present)), neighbours=5
        ).index.weights
        ratios = (weights * np.sqrt(values.max(axis=0)) / idf**0.6)[present.any(axis=0)]
        np.testing.assert_allclose(ratios, ratios[0], rtol=1e-4)


def test_dense_rows_vote_too(make_model, dense_logits):
    x = as_features(np.random.default_rng(0).normal(size=(60, 41)))
    model = keeping(make_model(), Dataset(x, as_features(np.eye(60, 301))), 1)
    ids, scores = model.predict(x[:13], 301)
    bonuses = scores - np.take_along_axis(dense_logits(model, x[:13]), ids, axis=1)
    np.testing.assert_array_equal(bonuses > 1e-3, ids == np.arange(13)[:, None])


@pytest.mark.parametrize(
    ("x", "y"), [([[0.0] * 41], [[1]]), (np.eye(1, 41), [[1]]), (np.eye(3, 41), [[0]] * 3)]
)
def test_next_to_no_rows(make_model, X, x, y):
    data = Dataset(as_features(x), as_features(np.pad(y, ((0, 0), (0, 300)))))
    assert np.isfinite(keeping(make_model(), data, 50).predict(X)[1]).all()


def test_scores_are_logits_plus_bonuses_for_any_k(make_voting, X, dense_scores, dense_logits, assert_best):
    model = make_voting()
    scores, logits = dense_scores(model, X), dense_logits(model, X)
    for k in (5, 1000):
        assert_best(model.predict(X, k), scores, k)
    network_ranks = np.argsort(np.argsort(-logits), axis=1)
    assert np.take_along_axis(network_ranks, model.predict(X)[0], axis=1).max() >= 8  # one it never fetched
    np.testing.assert_array_equal(scores[4], logits[4])  # the blank row


def test_only_the_labels_with_the_most_votes_get_a_bonus(voting, make_model, X, dense_scores, dense_logits):
    kept = voting.components["neighbours"]
    other = stored.with_components(
        voting, dataclasses.replace(kept, rule=dataclasses.replace(kept.rule, labels=3, weight=2.5))
    )
    logits = dense_logits(voting, X)
    ids, scores = other.predict(X, 301)
    bonuses = -np.sort(np.take_along_axis(logits, ids, axis=1) - scores)
    expected = -np.sort(logits - dense_scores(other, X))
    np.testing.assert_allclose(bonuses[:, :3], expected[:, :3], atol=1e-4)
    np.testing.assert_allclose(bonuses[:, 3:], 0, atol=1e-4)


def test_exclusions_probabilities_and_vectors(voting, X, dense_scores, dense_logits, assert_best):
    scores = dense_scores(voting, X)
    expected, ids = 1 - (1 - softmax(scores, axis=1)) ** 2, voting.predict(X)[0]
    np.testing.assert_allclose(voting.probabilities(X), expected, rtol=1e-3, atol=1e-12)
    np.testing.assert_allclose(
        voting.probabilities(X, ids), np.take_along_axis(expected, ids, axis=1), rtol=1e-3
    )
    assert not voting.probabilities(X, np.full_like(ids, -1)).any()
    np.testing.assert_allclose(
        voting.encode(X) @ voting.label_vectors().T, dense_logits(voting, X), atol=1e-3
    )
    np.put_along_axis(scores, ids[:, :3], -np.inf, axis=1)
    assert_best(voting.predict(X, exclude=ids[:, :3]), scores, 5)


def test_blocks_and_threads_change_nothing(make_voting, X, dense_scores, assert_best, monkeypatch):
    monkeypatch.setattr(neighbours, "_BLOCK_ROWS", 7)
    monkeypatch.setattr(index_cues, "_BLOCK_PAIRS", 30)
    model, rows = make_voting(), np.arange(300) % 13
    assert_best(model.predict(X[rows]), dense_scores(model, X)[rows], 5)
    assert model.predict(X[:0])[0].shape == (0, 5)


def test_shards_and_tables_give_the_same_answers(voting, X, dense_scores, assert_best, tmp_path):
    if jax.device_count() < 3:
        pytest.skip("needs 3 devices")
    voting.save(tmp_path)
    spread, ids = load(tmp_path, 3), voting.predict(X)[0]
    for search in ("exact", "tables"):
        assert_best(spread.predict(X, search=search), dense_scores(voting, X), 5)
    for wanted in (ids, None):
        np.testing.assert_allclose(
            spread.probabilities(X, wanted), voting.probabilities(X, wanted), atol=1e-4
        )


def test_the_voters_can_be_changed_at_load(
    voting, model, X, dense_scores, dense_logits, assert_best, tmp_path
):
    voting.save(tmp_path / "voting")
    assert_best(load(tmp_path / "voting", neighbours=0).predict(X), dense_logits(voting, X), 5)
    one = pickle.loads(pickle.dumps(load(tmp_path / "voting", neighbours=1)))
    assert_best(one.predict(X), dense_scores(one, X), 5)
    assert not np.allclose(one.predict(X)[1], voting.predict(X)[1])
    model.save(tmp_path / "plain")
    for folder, count, message in [
        ("plain", 5, "kept no training rows"),
        ("voting", -1, "neighbours must be"),
    ]:
        with pytest.raises(ConfigError, match=message):
            load(tmp_path / folder, neighbours=count)


def test_the_rows_come_back_as_they_were(voting, training_rows, tmp_path):
    voting.save(tmp_path)
    kept = load(tmp_path).components["neighbours"].dataset(voting.schema)
    assert (kept.features != training_rows.features).nnz == (kept.labels != training_rows.labels).nnz == 0
    assert not np.shares_memory(voting.components["neighbours"].features.values, training_rows.features.data)
    assert stored.fitted(Neighbours, training_rows) is None


def test_a_light_row_hardly_votes(model, training_rows, X, dense_logits):
    def bonuses(weight):
        weights = np.where(training_rows.labels[:, 20].toarray()[:, 0], weight, 1)
        voting = keeping(model, dataclasses.replace(training_rows, weights=weights), 45)
        ids, scores = voting.predict(X, 301)
        return scores[ids == 20] - dense_logits(model, X)[:, 20]

    assert bonuses(1e-4).max() < 0.02 and bonuses(1).max() > 2


@pytest.mark.parametrize("name", ["features_ids", "labels_offsets", "index_positions", "index_order"])
def test_saved_ids_out_of_range_are_refused(make_voting, tmp_path, name):
    model = make_voting()
    stored.arrays_of(model)[f"neighbours_{name}"][3] = 10**6
    model.save(tmp_path)
    with pytest.raises(ModelError, match="damaged"):
        load(tmp_path)
