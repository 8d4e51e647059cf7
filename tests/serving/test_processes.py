"""Serving as it is deployed: with no JAX, in forked workers, and from a bare environment."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import jslide
from jslide.scoring import hardware
from tests.server.conftest import started
from tests.serving.conftest import TEXTS

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
pytestmark = [
    pytest.mark.usefixtures("inside"),
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
]

EVERY_COMMAND = """
import sys
from jslide.cli import evaluate, export, predict, relabel
from jslide.server import workers
open("gone.txt", "w").write("t1")
relabel.main("model fewer --remove gone.txt --overwrite".split())
export.main("fewer small --compact --overwrite".split())
predict.main("small test.jsonl --explain --search tables".split())
export.main([sys.argv[1], "rounded", "--compact", "--overwrite"])
for with_encoder in (sys.argv[1], "rounded"):
    predict.main([with_encoder, "test.jsonl"])
evaluate.main("small test.jsonl".split())
print(sorted({"jax", "jaxlib", "flax", "optax", "sklearn"} & set(sys.modules)))
"""
WITH_ENCODER = ROOT / "tests" / "storage" / "formats" / "format-3-encoder"


def test_no_command_on_a_saved_model_imports_jax():
    line = [sys.executable, "-c", EVERY_COMMAND, WITH_ENCODER]
    done = subprocess.run(line, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["[]"], done.stderr


@pytest.mark.network
def test_the_documented_light_install_is_small_and_enough(tmp_path):
    source, python = tmp_path / "source", tmp_path / "bare" / "bin" / "python"
    for name in ("jslide", "docs"):  # since a build litters its source
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", python.parents[1]], check=True)
    bare = {name: value for name, value in os.environ.items() if not name.startswith(("JAX", "PYTHON"))}
    commands = re.findall(r"(?m)^\$ pip (install --no-compile .*)", (source / "docs/serving.md").read_text())
    for command in commands:
        line = [sys.executable, "-m", "pip", "--python", python, *shlex.split(command), "-q"]
        subprocess.run(line, env=bare, cwd=source, check=True)
    files = (path for path in (python.parents[1] / "lib").rglob("*") if path.is_file())
    assert len(commands) == 2 and sum(path.stat().st_size for path in files) < 450e6

    line = [python, "-c", EVERY_COMMAND, WITH_ENCODER]
    done = subprocess.run(line, env=bare, capture_output=True, text=True)
    assert done.returncode == 0 and json.loads(done.stdout.splitlines()[-2])["p@1"] > 70, done.stderr
    with started("rounded", "--workers", "2", python=python, environment=bare) as (_, client):
        assert client.predict(texts=["bam ban"])[0]["labels"]
    for command in ("predict model test.jsonl --devices 2", "train --train test.jsonl --out trained"):
        line = [python, "-m", "jslide", *command.split()]
        done = subprocess.run(line, env=bare, capture_output=True, text=True)
        assert (done.returncode, "needs JAX" in done.stderr) == (2, True), done.stderr


def test_threads_share_a_model_from_its_first_call(model):
    (ids, scores), fresh, rng = model.predict(TEXTS, 40), jslide.load("model"), np.random.default_rng(0)

    def call(job):
        rows, k = job
        found = fresh.predict([TEXTS[row] for row in rows], k)
        np.testing.assert_allclose(found[1], scores[rows, :k], atol=1e-3)
        np.testing.assert_array_equal(found[0][:, 0], ids[rows, 0])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, [(rng.integers(200, size=n), k) for n, k in rng.integers(1, 40, (24, 2))]))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_a_fork_numpy_answers_and_jax_refuses(model, monkeypatch):
    on_numpy, on_jax = jslide.load("model"), jslide.load("model", backend="xla")
    wanted = on_numpy.predict(TEXTS)[0]
    hardware.note_jax_started()
    if not (pid := os.fork()):
        status = 1
        try:
            signal.alarm(60)
            assert (on_numpy.predict(TEXTS)[0] == wanted).all()
            with pytest.raises(jslide.ConfigError, match="forked after JAX had started"):
                on_jax.predict(TEXTS)
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize(
    ("given", "gpu", "installed", "wanted"),
    [
        ({}, True, "jax_plugins", True),
        ({}, True, "nothing", False),
        ({}, False, "jax_plugins", False),
        ({}, False, "libtpu", True),
        ({"CUDA_VISIBLE_DEVICES": ""}, True, "jax_plugins", False),
        ({"JAX_PLATFORMS": "cpu"}, True, "jax_plugins", False),
        ({"JAX_PLATFORMS": "cuda"}, False, "nothing", True),
    ],
)
def test_jax_is_started_only_for_a_gpu_that_it_can_use(monkeypatch, given, gpu, installed, wanted):
    monkeypatch.setattr(os, "environ", given)
    monkeypatch.setattr(hardware.sys, "modules", {})
    monkeypatch.setattr(hardware, "has_nvidia_gpu", lambda: gpu)
    monkeypatch.setattr(hardware.importlib.util, "find_spec", lambda name: name == installed or None)
    assert hardware.has_accelerator() == wanted
