import json

import jax
import numpy as np
import pytest
from scipy import sparse

import jslide
from jslide.cli import train as command
from jslide.data.dataset import Dataset
from jslide.data.synthetic import make_synthetic
from jslide.inference.metrics import evaluate
from jslide.inference.model import from_saved
from jslide.inference.neighbours import keep_rows, kept_rows
from jslide.ops.shards import Shards, make_mesh
from jslide.saved.folder import read_model
from jslide.saved.parts import Part, counts_part
from jslide.training import retraining, validation
from jslide.training.stages import train

OLD_LABELS = 25  # whole groups of the synthetic labels, so that no row has both kinds
NETWORK = {"hidden": [16], "batch_size": 32, "epochs": 12, "learning_rate": 0.02}


def with_rows(saved, data):
    return saved._replace(parts=saved.parts + keep_rows(data, 3))


def split(data):
    is_old = data.labels.indices[data.labels.indptr[:-1]] < OLD_LABELS
    old = Dataset(data.features[is_old], data.labels[is_old][:, :OLD_LABELS])
    return old, Dataset(data.features[~is_old], data.labels[~is_old])


@pytest.fixture(scope="module")
def parts():
    return split(make_synthetic(800, 150, 35))


@pytest.fixture(scope="module")
def earlier(make_job, parts, tmp_path_factory):
    train(make_job(parts[0], **NETWORK))[0].save(folder := tmp_path_factory.mktemp("earlier"))
    return read_model(folder)


def test_old_labels_are_kept_and_new_ones_learned(make_job, parts, earlier):
    def scores(model):
        return [evaluate(model, part)["p@1"] for part in split(make_synthetic(800, 150, 35, seed=1))]

    def retrained(earlier, **settings):
        return train(make_job(parts[1], **NETWORK, earlier=earlier, **settings))[0]

    before = scores(from_saved(earlier))[0]
    assert scores(retrained(earlier, rehearse=False))[0] < before - 25
    rehearsed = retrained(with_rows(earlier, parts[0]), neighbours=3)
    counts = np.bincount(np.concatenate([part.labels.indices for part in parts]))
    for model, allowance in [(rehearsed, 4), (retrained(earlier), 10)]:
        old, new = scores(model)
        assert old > before - allowance and new > 60
        assert (model.label_counts.tolist(), model.training_rows) == (counts.tolist(), 800)
    assert kept_rows(rehearsed._saved).labels.shape == (800, 35)


def test_a_row_that_is_given_again_counts_once_with_its_new_labels(make_job, parts, earlier):
    old = parts[0]
    again = Dataset(old.features[:10], sparse.csr_matrix(np.eye(10, OLD_LABELS, dtype=np.float32)))
    rows = retraining.training_set(make_job().config, again, None, with_rows(earlier, old))
    assert (rows.data.features != old.features).nnz == 0
    assert (rows.data.labels != sparse.vstack([again.labels, old.labels[10:]])).nnz == 0


def test_rows_that_the_earlier_model_saw_do_not_validate(make_job, parts, earlier):
    data = make_synthetic(800, 150, 35)
    kept = with_rows(earlier, parts[0])
    rows = retraining.training_set(make_job().config, data, None, kept)
    held = validation.hold_out(rows.data.labels, 50, 0, rows.fresh_rows)
    assert len(held) == 50 and rows.data.labels[held].indices.min() >= OLD_LABELS


def test_nothing_is_averaged_when_the_new_data_has_the_old(make_job, parts, earlier):
    assert retraining.training_set(make_job().config, parts[0], None, earlier).earlier_share == 0


def test_averaging_on_shards_spares_labels_that_only_one_model_saw(earlier):
    earlier = earlier._replace(parts=[*earlier.parts[:2], counts_part(np.arange(OLD_LABELS) != 13, 1)])
    shards = Shards.along(make_mesh(min(3, jax.device_count())))
    new = [
        Part("", {}, {}),
        Part("", {}, {"label_table": shards.put(np.ones((35, 16), np.float32), shards.split)}),
    ]
    found = np.asarray(retraining.averaged(new, earlier, 0.25, np.arange(35) != 14)[1].arrays["label_table"])
    old, expected = earlier.parts[1].arrays["label_table"], np.ones((35, 16))
    expected[:OLD_LABELS] = 0.75 + 0.25 * old
    expected[13], expected[14] = 1, old[14]
    np.testing.assert_allclose(found[:35], expected, atol=1e-6)


def test_words_and_labels_are_matched_by_name(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "prepare_jax", lambda *_: None)
    monkeypatch.setattr("jslide.training.run._draw", lambda *_: None)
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
