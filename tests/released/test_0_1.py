"""What release 0.1 saved still opens. See make_0_1.py."""

import functools
import json
import pickle
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import jslide
from jslide import train
from tests import stored

SAVED = Path(__file__).with_name("0.1")
EXPECTED = json.loads((SAVED / "expected.json").read_text())
TEXTS, ROWS = EXPECTED["texts"], ["C++ and C#", "İstanbul ISPARTA", "chesss", "green tea leaves word3"]
RUNS = {"plain": "float32", "deep": "bfloat16"}
SAMPLERS = {
    "shared": lambda: jslide.SharedSampler(50, 16, tables=2, bucket_capacity=8),
    "unigram": lambda: jslide.UnigramSampler(1000 / np.arange(1, 51) ** 2, 16),
}
close = functools.partial(np.testing.assert_allclose, atol=1e-4 if jax.default_backend() == "cpu" else 5e-2)


def unpickle(name):
    return pickle.loads((SAVED / f"{name}.pickle").read_bytes())


def assert_answers(model, expected):
    ids, scores = model.predict(TEXTS, 3)
    assert ids.tolist() == expected["ids"]
    close(scores, expected["scores"])
    close(model.probabilities(TEXTS), expected["probabilities"])


def assert_features_and_precision(folder, run):
    model, released = jslide.load(folder), jslide.load(SAVED / f"{run}-model")
    found, wanted = (each.schema.featurizer.transform(ROWS).features for each in (model, released))
    np.testing.assert_allclose(found.toarray(), wanted.toarray(), atol=1e-6)
    assert model.settings["weights_dtype"] == RUNS[run]
    assert stored.dtypes_of(model) == {RUNS[run] if model.settings["full_precision"] else "int8"}


@pytest.fixture
def copied(tmp_path, monkeypatch, quiet_command):
    monkeypatch.chdir(shutil.copytree(SAVED, tmp_path / "copy"))


@pytest.mark.parametrize("run", RUNS)
def test_a_model_answers_as_it_did_and_so_does_its_copy(run, tmp_path):
    model = jslide.load(SAVED / f"{run}-model")
    model.save(tmp_path)
    for each in (model, jslide.load(tmp_path), pickle.loads(pickle.dumps(model))):
        assert_answers(each, EXPECTED[run])


def test_a_pickled_model():
    assert_answers(unpickle("model"), EXPECTED["plain"])


def test_a_pickled_classifier():
    classifier, expected = unpickle("classifier"), EXPECTED["classifier"]
    assert classifier.predict(np.eye(12)) == expected["labels"]
    close(classifier.predict_proba(np.eye(12)), expected["probabilities"])
    assert classifier.get_params()["threshold"] == 0.2 and "hidden=8" in repr(classifier)


@pytest.mark.parametrize("kept_as", ["state", "pickle"])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_saved_head_ranks_and_trains_as_it_did(sampler, kept_as):
    import orbax.checkpoint as ocp

    if kept_as == "pickle":
        head = unpickle(f"head-{sampler}")
    else:
        options = {"rngs": jax.random.key(1), "sampler": SAMPLERS[sampler](), "use_bias": True}
        head = jslide.SampledHead(50, 8, jslide.RowAdam(0.05), **options)
        with ocp.StandardCheckpointer() as saver:
            nnx.update(head, saver.restore(SAVED / f"head-{sampler}", nnx.state(head)))
    hidden, targets = np.sin(np.arange(48, dtype=np.float32)).reshape(6, 8), np.arange(6) * 7

    @jax.jit
    def step(head):
        (ids, logits), (loss, update) = head.top_k(hidden, 3), head.loss(hidden, targets)
        head.update(update)
        return {"ids": ids, "logits": logits, "loss": loss, "weights_after_a_step": head.table.weights[...]}

    for name, found in step(head).items():
        close(found, EXPECTED[sampler][name], err_msg=name)


@pytest.mark.parametrize(("run", "tolerance"), [("plain", 1e-3), ("deep", 3e-2)])
def test_a_stopped_run_resumes_with_its_features_and_precision(run, tolerance, copied):
    train.main(["--resume", "--out", f"{run}-stopped"])
    lines = Path(f"{run}-stopped/metrics.jsonl").read_text().splitlines()
    np.testing.assert_allclose(
        [json.loads(line)["loss"] for line in lines], EXPECTED[run]["losses"], tolerance
    )
    assert_features_and_precision(f"{run}-stopped", run)


@pytest.mark.parametrize("run", RUNS)
def test_retraining_keeps_a_model_s_features_and_precision(run, copied):
    settings = ["--set", "epochs=1", "batch_size=16", "dropout=0"]
    train.main(["--train", "rows.csv", "--init-from", f"{run}-model", "--out", "new", *settings])
    assert_features_and_precision("new", run)


def test_a_finished_run_is_only_scored_again(copied, capsys):
    train.main(["--resume", "--out", "plain-model"])
    assert json.loads(capsys.readouterr().out)["p@1"] == 100
    assert_answers(jslide.load("plain-model"), EXPECTED["plain"])
