import dataclasses
import json

import numpy as np
import pytest
from scipy import sparse

import jslide
from jslide.cli import train as command
from jslide.components.neighbours.neighbours import Neighbours
from jslide.components.network.fit import averaged
from jslide.data.dataset import Dataset
from jslide.data.synthetic import make_synthetic
from jslide.model.evaluation import evaluate
from jslide.training.retraining import training_set
from tests import stored
from tests.training.conftest import train

pytestmark = pytest.mark.slow

OLD_LABELS = 25  # whole groups of the synthetic labels, so that no row has both kinds
NETWORK = {"hidden": [16], "batch_size": 32, "epochs": 12, "learning_rate": 0.02}


def with_rows(model, data):
    return stored.with_components(model, stored.fitted(Neighbours, data, neighbours=3))


def joined(run, base):
    return training_set(run.config, run.data, run.schema, base)


def split(data):
    is_old = data.labels.indices[data.labels.indptr[:-1]] < OLD_LABELS
    old = Dataset(data.features[is_old], data.labels[is_old][:, :OLD_LABELS])
    return old, Dataset(data.features[~is_old], data.labels[~is_old])


@pytest.fixture(scope="module")
def parts():
    return split(make_synthetic(800, 150, 35))


@pytest.fixture(scope="module")
def base(make_run, parts, tmp_path_factory):
    train(make_run(parts[0], **NETWORK, full_precision=False))[0].save(
        folder := tmp_path_factory.mktemp("base")
    )
    return jslide.load(folder)


def test_old_labels_are_kept_and_new_ones_learned(make_run, parts, base):
    def scores(model):
        return [evaluate(model, part)["p@1"] for part in split(make_synthetic(800, 150, 35, seed=1))]

    def retrained(base, **settings):
        return train(make_run(parts[1], **NETWORK, base=base, full_precision=False, **settings))[0]

    before = scores(base)[0]
    assert scores(retrained(base, rehearse=False))[0] < before - 25
    rehearsed = retrained(with_rows(base, parts[0]), neighbours=3)
    counts = np.bincount(np.concatenate([part.labels.indices for part in parts]))
    for model, allowance in [(rehearsed, 4), (retrained(base), 10)]:
        old, new = scores(model)
        assert old > before - allowance and new > 60
        assert (model.label_counts.tolist(), model.training_rows) == (counts.tolist(), 800)
    assert len(rehearsed.components["neighbours"].labels) == 800


def test_a_row_that_is_given_again_counts_once_with_its_new_labels(make_run, parts, base):
    old = parts[0]
    again = Dataset(old.features[:10], sparse.csr_matrix(np.eye(10, OLD_LABELS, dtype=np.float32)))
    rows = joined(make_run(again), with_rows(base, old))
    assert (rows.data.features != old.features).nnz == 0
    assert (rows.data.labels != sparse.vstack([again.labels, old.labels[10:]])).nnz == 0


def test_rows_that_the_base_model_saw_do_not_validate(make_run, parts, base):
    rows = joined(make_run(make_synthetic(800, 150, 35)), with_rows(base, parts[0]))
    assert len(rows.unseen) > 50 and rows.data.labels[rows.unseen].indices.min() >= OLD_LABELS


def test_nothing_is_averaged_when_the_new_data_has_the_old(make_run, parts, base):
    assert joined(make_run(parts[0]), base).base_share == 0


def test_averaging_spares_labels_that_only_one_model_saw(base):
    base = dataclasses.replace(base.components["network"], counts=np.arange(OLD_LABELS) != 13)
    shape = stored.Shape(150, 35, (16,))
    new = shape.network(
        {name: np.ones(s, np.float32) for name, s in shape.shapes().items()}, np.arange(35) != 14
    )
    old, expected = base.labels.vectors.rows(), np.ones((35, 16))
    expected[:OLD_LABELS] = 0.75 + 0.25 * old
    expected[13], expected[14] = 1, old[14]
    np.testing.assert_allclose(averaged(new, base, 0.25).labels.vectors.rows(), expected, atol=1e-6)


def test_a_kept_row_is_replaced_by_its_id_or_its_text_and_not_by_its_words(caplog):
    def fit(rows, **options):
        ids, texts, labels = zip(*rows, strict=True)
        classifier = jslide.SlideClassifier(hidden=4, epochs=1, settings={"neighbours": 3, "id_column": "id"})
        return classifier.fit({"id": ids, "text": texts}, [[label] for label in labels], **options).model_

    first = fit(
        [(f"a{n}", "milk chocolate", "sweet") for n in range(3)] + [("b", "tea", "x"), ("c", "iced tea", "x")]
    )
    new = [("d", "chocolate milk", "drink"), ("b", "green tea", "drink"), ("e", "Iced tea", "drink")]
    second = fit(new, init_from=first)
    assert second.components["neighbours"].dataset(second.schema).row_ids == ["d", "b", "e", "a0", "a1", "a2"]
    assert dict(zip(second.label_names, second.label_counts, strict=True)) == {"sweet": 3, "x": 0, "drink": 3}


def test_words_and_labels_are_matched_by_name(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "prepare_jax", lambda *_: None)
    monkeypatch.setattr("jslide.training.results._draw", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    old = {"pear": "green sweet", "tomato": "red sauce", "walnut": "hard shell"}
    new = {"almond": "blanched flakes", "tomato": "ketchup bottle"}  # these sort ahead of the old ones
    for name, texts in {"old": old, "new": new, "both": old | new}.items():
        (tmp_path / f"{name}.txt").write_text("".join(f"__label__{k} {v}\n" for k, v in texts.items()))
    settings = ["--set", "hidden=[16]", "epochs=40", "learning_rate=0.02", "neighbours=3"]
    command.main(["--train", "old.txt", "--out", "first", *settings])
    command.main(
        ["--train", "new.txt", "--test", "both.txt", "--out", "second", "--init-from", "first", *settings]
    )
    first, second = jslide.load("first"), jslide.load("second")
    assert list(second.label_names) == [*old, "almond"]
    known = first.schema.featurizer.vocabulary
    assert second.schema.featurizer.vocabulary[: len(known)] == known
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["p@1"] == 100
