import dataclasses
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jslide.config.files import as_toml
from jslide.config.keys import Config
from jslide.data.schema import Schema
from jslide.data.synthetic import make_synthetic, write_xmc
from jslide.training.defaults import resolve
from jslide.training.run import Run, start_engine
from tests import stored

ROOT = Path(__file__).parents[2]
# Sizes that no number of devices divides. Most tests keep them, and so share their compiled programs.
ROWS, FEATURES, LABELS = 251, 67, 211
SAMPLED = {
    "hidden": [8],
    "batch_size": 23,
    "epochs": 3,
    "learning_rate": 0.03,
    "scale": 12.0,
    "dropout": 0.2,
    "value_power": 1.0,
    "full_precision": True,
    "active_labels": 160,
    "tables": 2,
    "bucket_capacity": 8,
    "rebuild_rows": 70,
    "reshuffle_rows": 140,
    "backend": "xla",
}


def train(run):
    return run.train()


@pytest.fixture(scope="session")
def data():
    return make_synthetic(ROWS, FEATURES, LABELS)


@pytest.fixture(scope="session")
def other_data():
    return make_synthetic(ROWS, FEATURES, LABELS, seed=1)


@pytest.fixture(scope="session")
def make_run(data):
    """Takes config keys and fields of `Run` alike."""
    fields = {field.name for field in dataclasses.fields(Run)}

    def make(data=data, **changes):
        parts = {name: changes.pop(name) for name in fields & changes.keys()}
        schema = Schema(data.features.shape[1], data.labels.shape[1])
        return Run(Config.from_settings(SAMPLED | changes), data, schema, **parts)

    return make


@pytest.fixture(scope="session")
def after():
    """Makes a `should_stop` that says yes from its nth call on."""

    def make(calls):
        counter = itertools.count(1)
        return lambda: next(counter) >= calls

    return make


@pytest.fixture(scope="session")
def weights_of():
    return stored.weights_of


@pytest.fixture
def start(data, tmp_path):
    """Starts the train command on the CPU, with its messages in a file. All end with the test."""
    write_xmc(data, tmp_path / "train.txt")
    (tmp_path / "small.toml").write_text(as_toml(SAMPLED))
    env = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    started = []

    def run(*arguments, **options):
        command = [sys.executable, "-m", "jslide.train", "--config", "small.toml", "--train", "train.txt"]
        with open(log := tmp_path / f"{len(started)}.log", "w") as file:
            streams = {"stdout": subprocess.PIPE, "stderr": file, "text": True}
            process = subprocess.Popen([*command, *arguments], cwd=tmp_path, env=env, **streams, **options)
        process.log = log.read_text
        started.append(process)
        return process

    yield run
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture(scope="session")
def started():
    """The engine of a job, ready for its first step."""

    def start(job):
        architecture, engine = start_engine(resolve(job.config, job.data), job.data)
        engine.start(architecture.build(job.config.seed))
        return engine

    return start
