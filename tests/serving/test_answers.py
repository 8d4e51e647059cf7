"""Both back ends, the index, `only`, and explanations."""

import json
from pathlib import Path

import numpy as np
import pytest

import jslide
from jslide.cli import evaluate, predict
from jslide.scoring import jax_ops
from jslide.scoring.index import Index
from tests import stored
from tests.model.conftest import X, dense_logits, random_model  # noqa: F401
from tests.serving.conftest import LABELS, TEXTS, WORDS, run
from tests.stored import Shape

pytestmark = pytest.mark.usefixtures("inside")


def test_jax_gives_the_same_ranked_scores_and_compiles_nothing_after_warming_up(model):
    other = jslide.load("model", backend="xla")
    other.warm_up(rows=1)
    compiled = jax_ops._compiled._cache_size()
    for text in (*TEXTS[:3], " ".join(WORDS[:12])):
        np.testing.assert_allclose(other.predict([text], 3), model.predict([text], 3), atol=2e-3)
    assert jax_ops._compiled._cache_size() == compiled


def test_an_index_is_saved_and_follows_its_labels(X, tmp_path, monkeypatch):  # noqa: F811
    big = random_model(Shape(41, 3000, (16,)))
    big.warm_up(search="tables")
    big.save(tmp_path)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.delattr(Index, "fit")
    ids = (loaded := jslide.load(tmp_path)).predict(X, search="tables")[0]
    np.testing.assert_array_equal(ids, big.predict(X, search="tables")[0])
    fewer = loaded.relabel(remove=ids[:, 0])
    found = np.array(fewer.label_names, int)[fewer.predict(X, 1, search="tables")[0]]
    assert (found[:, 0] == ids[:, 1]).mean() > 0.8


@pytest.mark.parametrize("options", [{}, {"ranker": False}, {"ranker": False, "neighbours": 0}])
def test_only_is_excluding_all_the_others(options):
    model, texts, ids = jslide.load("model", **options), TEXTS[:20], np.arange(3, LABELS, 9)
    others = [np.delete(np.arange(LABELS), ids)] * len(texts)
    for only in (ids, [model.label_names[i] for i in ids]):
        for ask in (
            lambda **limit: model.predict(texts, 5, **limit),
            lambda **limit: model.predict(texts, 20, probabilities=True, **limit),
            lambda **limit: model.select(texts, 0.01, **limit),
        ):
            np.testing.assert_allclose(ask(only=only), ask(exclude=others), atol=1e-4)
    assert model.predict(texts[:1], 2, only=ids[:2], exclude=[ids[:1]])[0].tolist() == [[ids[1], -1]]


@pytest.mark.parametrize(
    ("only", "message"),
    [
        ([], "empty"),
        ("t1", "must be a list"),
        (["t1", "zz"], "'zz'"),
        (np.array([-1]), "-1"),
        ([True], "True"),
    ],
)
def test_a_bad_only_is_refused(model, only, message):
    with pytest.raises(jslide.DataError, match=message):
        model.predict(TEXTS[:1], only=only)


def test_the_commands_take_a_file_of_the_only_labels(caplog):
    Path("only.csv").write_bytes(b'\xef\xbb\xbfLabel,\r\n"t1",\r\n\r\n t2 \r\nsold out\r\n')
    lines = run(predict, "model test.jsonl --only only.csv")
    assert {pair.partition(":")[0] for line in lines for pair in line.split()} == {"t1", "t2"}
    assert "line 5: 'sold out' is none" in caplog.text
    assert 0 < json.loads(run(evaluate, "model test.jsonl --only only.csv")[0])["p@1"] < 15
    with pytest.raises(jslide.DataError, match="line 1"):
        run(predict, "model test.jsonl --only test.jsonl")


def test_an_explanation_names_the_words_and_rows_behind_a_label(model):
    label, text = model.label_names.index("t7"), f"{WORDS[200]} {WORDS[7]} {WORDS[201]}"
    (found,), nothing = model.explain([text, ""], [[label, -1], [-1, -1]])
    assert (found.label, next(iter(found.words)), found.matched, nothing) == ("t7", WORDS[7], [WORDS[7]], [])
    assert max(found.cues, key=found.cues.get) == WORDS[7] and found.cues[WORDS[7]] > 0.8
    assert not any(word.startswith("~") for word in found.words)
    assert len(found.rows) == 3 and found.rows[0].cosine >= found.rows[2].cosine > 0
    assert all(
        model.components["neighbours"].dataset(model.schema).labels[near.row, label] for near in found.rows
    )
    assert WORDS[7] in found.rows[0].words
    record = json.loads(run(predict, "model test.jsonl --explain --top-k 1")[0])
    assert [each["label"] for each in record["explanations"]] == record["labels"]
    assert record["explanations"][0]["rows"][0].keys() == {"row", "cosine", "words"}


@pytest.mark.parametrize("scale", [None, 9.0])
def test_what_the_features_add_is_the_logit_less_the_biases(X, dense_logits, scale):  # noqa: F811
    net = random_model(Shape(41, 30, (12, 7), activation="relu", scale=scale, value_power=0.5))
    for name in ("bias_0", "bias_1"):
        stored.weights_of(net)[name][:] = 0
    rows = X.multiply(np.arange(41) % 8 == 0).tocsr()
    rows.eliminate_zeros()
    rows = rows[np.diff(rows.indptr) == 1]  # so that nothing is hidden by counting against the label
    sums = [sum(own[0].words.values()) for own in net.explain(rows)]
    np.testing.assert_allclose(sums, dense_logits(net, rows).max(axis=1), atol=1e-3)
    assert max(sums) > 1
