import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from jslide.cli import jax_setup
from jslide.io import cache

ROOT = Path(__file__).parents[2]


@pytest.fixture
def environment(monkeypatch, tmp_path):
    """What `prepare_jax` sees before JAX is imported."""
    monkeypatch.setattr(os, "environ", {"JSLIDE_CACHE_DIR": str(tmp_path)})
    monkeypatch.setattr(cache, "SPARE_BYTES", 0)
    monkeypatch.delitem(sys.modules, "jax")
    return os.environ


@pytest.mark.parametrize(
    ("given", "preallocate"),
    [
        ({}, "false"),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, "true"),
        ({"XLA_CLIENT_MEM_FRACTION": ".5"}, None),
    ],
)
def test_the_gpus_memory_is_taken_only_on_request(environment, given, preallocate):
    environment.update(given)
    jax_setup.prepare_jax(cache=False)
    assert environment.get("XLA_PYTHON_CLIENT_PREALLOCATE") == preallocate
    assert given.items() <= environment.items()
    assert "JAX_COMPILATION_CACHE_DIR" not in environment


def test_the_compilation_cache_keeps_the_newest_entries(environment, tmp_path, monkeypatch):
    (tmp_path / "jax").mkdir()
    for age in range(4):
        (path := tmp_path / "jax" / str(age)).write_bytes(bytes(10))
        os.utime(path, (100 - age, 100 - age))
    monkeypatch.setattr(jax_setup, "COMPILED_BYTES", 25)
    jax_setup.prepare_jax()
    assert sorted(os.listdir(environment["JAX_COMPILATION_CACHE_DIR"])) == ["0", "1"]


def test_an_unusable_cache_folder_is_done_without(environment, tmp_path):
    (tmp_path / "jax").touch()
    jax_setup.prepare_jax()
    assert "JAX_COMPILATION_CACHE_DIR" not in environment


def test_a_torn_cache_entry_is_compiled_again_in_silence(tmp_path):
    script = """
from jslide.cli import jax_setup
from jslide.io import cache
cache.SPARE_BYTES = 0
jax_setup.prepare_jax()
import jax
def seven(): return jax.numpy.arange(8).max()
print(jax.jit(seven)())
(entry,) = (cache.cache_folder() / "jax").glob("jit_seven-*")
entry.write_bytes(entry.read_bytes()[:20])
jax.clear_caches()
print(jax.jit(seven)())
"""
    environment = {**os.environ, "JSLIDE_CACHE_DIR": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    environment = {name: value for name, value in environment.items() if not re.match("JAX_.*CACHE", name)}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("7\n7\n", "")


@pytest.mark.parametrize(
    ("gpu", "platform", "given", "warned"),
    [
        (True, "cpu", {}, True),
        (True, "gpu", {}, False),
        (False, "cpu", {}, False),
        (True, "cpu", {"JAX_PLATFORMS": "cpu"}, False),
    ],
)
def test_an_unused_gpu_is_pointed_out(monkeypatch, caplog, gpu, platform, given, warned):
    monkeypatch.setattr(os, "environ", given)
    monkeypatch.setattr(jax_setup, "has_nvidia_gpu", lambda: gpu)
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    jax_setup.warn_if_gpu_unused()
    assert ("NVIDIA GPU" in caplog.text) == warned
