import dataclasses
import errno
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from jslide import read_xmc
from jslide.config.keys import KEYS, Config
from jslide.data.dataset import Dataset
from jslide.data.schema import Schema
from jslide.errors import ConfigError, DivergedError, ModelError
from jslide.loop import checkpoints, resuming, validation
from jslide.loop.engine import Engine
from jslide.model.model import load
from jslide.storage.migrations.checkpoints import BEFORE_KEY_EXISTED
from jslide.storage.run_folder import checkpoint_numbers
from jslide.training.results import rescore
from jslide.training.results import train_and_save as run
from jslide.training.run import Run
from tests import stored
from tests.training.conftest import train

SAVED = Path(__file__).with_name("saved")
many_devices = pytest.mark.skipif(jax.device_count() < 3, reason="needs simulated devices")


def stop(job):
    with pytest.raises(KeyboardInterrupt):
        train(job)


def timeless(history):
    return [{key: value for key, value in line.items() if "seconds" not in key} for line in history]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def stopped(make_run, after, tmp_path_factory):
    stop(make_run(out=(out := tmp_path_factory.mktemp("stopped")), should_stop=after(2), seed=3))
    return out


@pytest.fixture
def out(stopped, tmp_path):
    """Holds the checkpoint of a run with seed 3."""
    return Path(shutil.copytree(stopped, tmp_path / "out"))


@pytest.mark.parametrize(
    "settings",
    [
        {"valid_rows": 40, "epochs": 2},
        {"valid": "reversed", "epochs": 4, "patience": 0},
        pytest.param({"valid": "reversed", "devices": 3, "b1": 0.9, "loss": "softmax"}, marks=many_devices),
        {"sampler": "per_row", "min_active_labels": 9, "active_labels": 12, "weights_dtype": "bfloat16"}
        | {"data_on_device": False, "epochs": 2},
        {"hard_negatives": 2, "epochs": 4},
    ],
    ids=["refit", "best weights", "devices", "per row", "hard negatives"],
)
@pytest.mark.slow
def test_a_run_stopped_anywhere_ends_the_same(
    make_run, data, after, weights_of, tmp_path, settings, monkeypatch
):
    if "valid" in settings:  # the weights of the second epoch must outlast the stops
        settings = settings | {"valid": Dataset(-data.features, data.labels)}
        monkeypatch.setattr(validation, "is_best", lambda scores, rows: len(scores) < 3)
    expected, whole = train(make_run(**settings))
    assert "valid" not in settings or whole.best_epoch < whole.epoch
    stops = 0
    while True:
        try:
            job = make_run(**settings, out=tmp_path, resume=stops > 0, should_stop=after(11 if stops else 1))
            model, progress = train(job)
            break
        except KeyboardInterrupt:
            stops += 1
    assert stops >= 2 and len(checkpoint_numbers(tmp_path)) == 1
    assert timeless(progress.history) == timeless(whole.history)
    if jax.default_backend() == "cpu":
        np.testing.assert_equal(weights_of(model), weights_of(expected))


@many_devices
@pytest.mark.slow
def test_a_checkpoint_resumes_on_other_devices(make_run, after, weights_of, tmp_path):
    exact = {"sampler": "full", "eps": 1e-3, "learning_rate": 0.01, "epochs": 2, "input_dropout": 0.1}
    expected, _ = train(make_run(**exact))
    stop(make_run(**exact, out=tmp_path, devices=3, should_stop=after(1)))
    stop(make_run(**exact, out=tmp_path, devices=8, resume=True, should_stop=after(1)))
    model, _ = train(make_run(**exact, out=tmp_path, resume=True))
    for name, weight in weights_of(model).items():
        np.testing.assert_allclose(weight, stored.weights_of(expected)[name], atol=5e-5)


@many_devices
def test_tables_that_no_longer_fit_are_rebuilt(make_run, out):
    _, progress = train(make_run(out=out, resume=True, seed=3, devices=3))
    assert progress.history[-1]["loss"] < progress.history[0]["loss"]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"hidden": [9]}, r"hidden = \[8\], and now \[9\]"),
        ({"seed": 0}, "seed = 3, and now 0"),
        ({"head": "dot", "epochs": 4}, 'head = "cosine", and now "dot"; epochs = 3, and now 4'),
    ],
)
def test_other_settings_are_refused_by_name(make_run, out, changes, named):
    with pytest.raises(ConfigError, match=named):
        train(make_run(**{"seed": 3} | changes, out=out, resume=True))


def test_other_data_is_refused_by_name(make_run, data, out):
    features = data.features.copy()
    features.data[100] += 0.001
    for changes, named in [
        ({"data": Dataset(features, data.labels)}, "training data was 251 rows.* now it is 251 rows"),
        ({"data": Dataset(data.features, data.labels[::-1])}, "training data"),
        ({"valid": data}, "validation data was absent"),
    ]:
        with pytest.raises(ConfigError, match=named):
            train(make_run(**changes, seed=3, out=out, resume=True))


def test_later_defaults_and_keys_do_not_strand_a_checkpoint(out, monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Later(Config):
        weight_decay: float = 0.25
        novelty: int = 7

    monkeypatch.setattr(resuming, "KEYS", (*KEYS, "novelty"))
    monkeypatch.setattr(resuming, "Config", Later)
    monkeypatch.setitem(BEFORE_KEY_EXISTED, "novelty", 0)
    config = resuming.resumed_config(Later(seed=3, full_precision=True, backend="interpret"), out)
    assert (config.weight_decay, config.novelty, config.hidden, config.backend) == (0, 0, (8,), "interpret")
    with pytest.raises(ConfigError, match="novelty = 0, and now 5"):
        resuming.resumed_config(Later(seed=3, full_precision=True, novelty=5), out)


@pytest.mark.parametrize("version", range(1, resuming.FORMAT + 1))
def test_a_checkpoint_of_each_format_resumes(version, tmp_path):
    out = Path(shutil.copytree(SAVED / f"format-{version}", tmp_path / "out"))
    data, valid = read_xmc(out / "train.txt"), read_xmc(out / "valid.txt")
    given, expected = json.loads((out / "run.json").read_text())
    before = resuming.read_facts(out)["progress"]["history"]
    schema = Schema(data.features.shape[1], data.labels.shape[1])
    _, progress = train(Run(Config.from_settings(given), data, schema, valid, out=out, resume=True))
    assert before and progress.history[: len(before)] == before
    # Another release may draw other negatives, but it goes on from the same weights and moments.
    losses = [line["loss"] for line in progress.history]
    np.testing.assert_allclose(losses, expected, rtol=0.15)


def test_every_key_has_a_value_for_checkpoints_of_format_1():
    known = resuming.read_facts(SAVED / "format-1")["settings"].keys() | resuming.FREE_KEYS
    assert set(KEYS) - known == BEFORE_KEY_EXISTED.keys() - {"word_rule", "split_rule"}


def test_damage_is_reported(make_run, out):
    job = make_run(seed=3, out=out, resume=True)
    files = contents(out)
    largest = max((path for path in files if path.parent.name == "d"), key=lambda path: len(files[path]))
    facts, manifest = resuming.latest(out) / "facts.json", resuming.latest(out) / "arrays/manifest.ocdbt"
    middle = len(files[largest]) // 2
    for path, damaged in [
        (facts, files[facts][:100]),
        (facts, files[facts].replace(b'"epoch": 0', b'"epoch": 1')),
        (manifest, b""),
        (largest, files[largest][:middle]),
        (largest, files[largest][:middle] + b"\x55" * 4 + files[largest][middle + 4 :]),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(ModelError, match=r"is damaged \(.*--overwrite"):
            train(job)
        path.write_bytes(files[path])
    largest.unlink()
    with pytest.raises(ModelError, match=f"{largest.name} is missing"):
        train(job)


def test_a_newer_format_is_refused(make_run, out):
    (resuming.latest(out) / "facts.json").write_text('{"format": 99}')
    with pytest.raises(ModelError, match=r"format 99.*Upgrade"):
        train(make_run(out=out, resume=True))


def test_a_full_disk_costs_neither_the_run_nor_the_last_checkpoint(make_run, out, after, monkeypatch, caplog):
    def fill(folder, _):
        folder.mkdir()
        (folder / "half").write_bytes(b"0")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoints, "_write", fill)
    before = contents(out)
    _, progress = train(make_run(seed=3, out=out, resume=True, checkpoint_seconds=1e-9))
    assert progress.epoch == 3 and "(No space left on device). Training goes on" in caplog.text
    with pytest.raises(OSError, match=r"No space left.*--resume"):
        train(make_run(seed=3, out=out, resume=True, should_stop=after(1)))
    assert contents(out) == before


@pytest.mark.parametrize("saving", [{}, {"checkpoint_seconds": 1e-9}], ids=["at the end", "at a checkpoint"])
@pytest.mark.parametrize("row", ["in use", "never read"])
def test_what_is_not_finite_is_never_saved(make_run, out, monkeypatch, saving, row):
    def spoiling(self, *arguments, run_epoch=Engine.run_epoch):
        for rows in run_epoch(self, *arguments):
            state, totals, sampler = self.get()
            if row == "in use":
                totals = totals._replace(loss=totals.loss * np.float32("nan"))
            else:
                table = state.network["head"]["table"]["weights"]
                table.set_value(table[...].at[-1, 0].set(np.inf))
            self.set(state, totals, sampler)
            yield rows

    monkeypatch.setattr(Engine, "run_epoch", spoiling)
    before = contents(out / "checkpoints")
    with pytest.raises(DivergedError, match="not finite in epoch 1"):
        run(make_run(seed=3, out=out, resume=True, **saving), None)
    assert contents(out / "checkpoints") == before and not (out / "model.json").exists()


def test_a_diverging_run_leaves_the_model_that_was_there(make_run, other_data, tmp_path, monkeypatch):
    monkeypatch.setattr("jslide.training.results._draw", lambda *_: None)
    job = make_run(out=tmp_path, test=other_data, neighbours=3)
    result, before = run(job, None), (tmp_path / "model.json").read_bytes()
    with pytest.raises(DivergedError, match="Lower learning_rate"):
        run(make_run(out=tmp_path, learning_rate=1e38, checkpoint_seconds=1000), None)
    assert (tmp_path / "model.json").read_bytes() == before

    assert rescore(job, load(tmp_path), None)["p@1"] == result["p@1"]
    with pytest.raises(ConfigError, match="finished, with other training data; epochs = 3, and now 4"):
        scaled = Dataset(job.data.features * 2, job.data.labels)
        rescore(make_run(scaled, out=tmp_path, epochs=4, neighbours=3), load(tmp_path), None)
