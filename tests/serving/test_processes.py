"""Serving as it is deployed: with no JAX, in forked workers, and from a bare environment."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest

import jslide
from jslide.scoring import hardware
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
open("gone.txt", "w").write("t1")
relabel.main("model fewer --remove gone.txt --overwrite".split())
export.main("fewer small --compact --overwrite".split())
predict.main("small test.jsonl --explain --search tables".split())
evaluate.main("small test.jsonl".split())
print(sorted({"jax", "jaxlib", "flax", "optax", "sklearn"} & set(sys.modules)))
"""


def test_no_command_on_a_sparse_model_imports_jax():
    done = subprocess.run(
        [sys.executable, "-c", EVERY_COMMAND], env=ENVIRONMENT, capture_output=True, text=True
    )
    assert done.stdout.splitlines()[-1:] == ["[]"], done.stderr


@pytest.mark.network
def test_the_requirements_file_is_enough(tmp_path):
    source, python = tmp_path / "source", tmp_path / "bare" / "bin" / "python"
    shutil.copytree(ROOT / "jslide", source / "jslide")  # since a build litters its source
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    bare = {name: value for name, value in os.environ.items() if not name.startswith(("JAX", "PYTHON"))}
    for what in (["-r", ROOT / "docs" / "examples" / "requirements-serving.txt"], ["--no-deps", source]):
        subprocess.run([python, "-m", "pip", "install", "-q", "--no-compile", *what], env=bare, check=True)
    done = subprocess.run([python, "-c", EVERY_COMMAND], env=bare, capture_output=True, text=True)
    assert json.loads(done.stdout.splitlines()[-2])["p@1"] > 70, done.stderr
    line = [python, "-m", "jslide.predict", "model", "test.jsonl", "--devices", "2"]
    done = subprocess.run(line, env=bare, capture_output=True, text=True)
    assert (done.returncode, "needs JAX" in done.stderr) == (2, True)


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


def test_the_example_server_answers_through_a_swap(model, tmp_path):
    model.save(tmp_path)
    best = model.label_names[model.predict(TEXTS[:1])[0][0, 0]]
    line = [sys.executable, ROOT / "docs" / "examples" / "server.py", tmp_path, "--port", "0"]
    with subprocess.Popen(
        line, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as server:

        def post(**request):
            connection = HTTPConnection("127.0.0.1", port, timeout=60)
            connection.request("POST", "/", json.dumps({"texts": TEXTS[:1], "k": 1} | request))
            with connection.getresponse() as response:
                return response.status, list(json.load(response)[0]) if response.status == 200 else None

        try:
            port = int(server.stdout.readline().split()[-1])
            assert (post(), post(k=0), post(only=["t3"])) == ((200, [best]), (400, None), (200, ["t3"]))
            model.relabel(rename={best: "new"}).save(tmp_path, overwrite=True)
            assert post() == (200, [best])  # from files that are gone
            with ThreadPoolExecutor(1) as pool:
                server.send_signal(signal.SIGHUP)
                swapped = pool.submit(server.stdout.readline)
                while not swapped.done():
                    assert post() in ((200, [best]), (200, ["new"]))
            assert (swapped.result(), post()) == ("Swapped\n", (200, ["new"]))
            (tmp_path / "model.json").write_text("{")
            server.send_signal(signal.SIGHUP)
            assert server.stdout.readline().startswith("Keeping the old") and post() == (200, ["new"])
        finally:
            server.terminate()
    assert server.returncode == 0
