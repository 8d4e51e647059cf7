"""What release 0.2 saved still opens. See make_0_2.py."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import jslide
from jslide import train
from tests.encoders.conftest import write_encoder
from tests.released.test_0_1 import close

SAVED = Path(__file__).with_name("0.2")
EXPECTED = json.loads((SAVED / "expected.json").read_text())
TEXTS = EXPECTED["texts"]
OPTIONS = {"whole": {}, "no neighbours": {"neighbours": 0}, "no ranker": {"ranker": False}}


def unpickle(name):
    return pickle.loads((SAVED / f"{name}.pickle").read_bytes())


def assert_answers(model, expected):
    ids, scores = model.predict(TEXTS, len(expected["ids"][0]))
    close(scores, expected["scores"])
    assert ids.tolist() == expected["ids"]
    close(model.probabilities(TEXTS), expected["probabilities"])


@pytest.fixture
def copied(tmp_path, monkeypatch, quiet_command):
    monkeypatch.chdir(shutil.copytree(SAVED, tmp_path / "copy"))


@pytest.mark.parametrize("name", OPTIONS)
def test_a_model_answers_as_it_did_and_so_does_its_copy(name, tmp_path):
    jslide.load(SAVED / "model").save(tmp_path)
    for folder in (SAVED / "model", tmp_path):
        assert_answers(jslide.load(folder, **OPTIONS[name]), EXPECTED[name])


def test_it_keeps_its_thresholds_and_answers_alike_in_jax():
    model = jslide.load(SAVED / "model", backend="xla")
    assert model.threshold_for(0.6) == EXPECTED["threshold"]
    close(model.predict(TEXTS)[1], np.array(EXPECTED["whole"]["scores"])[:, :5])


def test_a_pickled_compact_model_and_its_relabelled_copy():
    assert_answers(model := unpickle("compact"), EXPECTED["compact"])
    more = model.relabel(add={"new": "quagga zebra"}, remove=["t5"])
    assert more.label_names[more.predict(["quagga zebra"], 1)[0][0, 0]] == "new"


def test_a_pickled_classifier():
    expected = EXPECTED["classifier"]
    close(unpickle("classifier").predict_proba(expected["table"]), expected["probabilities"])


def test_a_pickled_head_trains_as_it_did():
    head, hidden = unpickle("head"), np.sin(np.arange(48, dtype=np.float32)).reshape(6, 8)
    head.update(head.loss(hidden, np.arange(6) * 7)[1])
    close(head.table.weights[...], EXPECTED["head"])


@pytest.mark.slow
def test_a_run_that_was_stopped_after_a_fold_ends_with_the_same_network(copied):
    train.main(["--resume", "--out", "stopped-in-fold"])
    resumed, unbroken = jslide.load("stopped-in-fold"), jslide.load("model")
    close(resumed.label_vectors(), unbroken.label_vectors(), atol=1e-3)
    assert resumed.is_calibrated and jslide.load("stopped-in-fold", neighbours=0).is_calibrated
    found, wanted = (each.probabilities(TEXTS) for each in (resumed, unbroken))
    assert np.corrcoef(found.ravel(), wanted.ravel())[0, 1] > 0.9


@pytest.mark.slow
def test_a_run_that_was_stopped_after_its_encoder_resumes(copied):
    write_encoder(Path("tiny"), layers=1)
    train.main(["--resume", "--out", "stopped-after-encoder"])
    model = jslide.load("stopped-after-encoder")
    assert model.is_calibrated and {"pretrained", "encoder_neighbours"} < model.components.keys()


def test_a_finished_run_is_only_scored_again_and_can_be_retrained(copied, capsys, caplog):
    train.main(["--resume", "--out", "model"])
    assert json.loads(capsys.readouterr().out)["scored"] == "training rows"
    assert_answers(jslide.load("model"), EXPECTED["whole"])
    Path("new.csv").write_text("text,labels\nwords solitary,t2\n")
    train.main(
        ["--train", "new.csv", "--init-from", "model", "--out", "new", "--set", "epochs=3", "batch_size=32"]
    )
    model = jslide.load("new")
    assert "none is replaced" in caplog.text and model.training_rows == 562
    assert model.rerankers and not model.is_calibrated and "neighbours" in model.components
