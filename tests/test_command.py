import errno
import logging
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path
from unittest.mock import Mock

import jax
import pytest

from jslide import command
from jslide.errors import DataError

ROOT = Path(__file__).parents[1]


@pytest.fixture
def own_logger(monkeypatch):
    monkeypatch.setattr(command, "logger", logging.Logger("command"))


@pytest.fixture
def environment(monkeypatch, tmp_path):
    """What `prepare_jax` sees before JAX is imported."""
    monkeypatch.setattr(os, "environ", {"JSLIDE_CACHE_DIR": str(tmp_path)})
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)
    monkeypatch.setattr(command, "SPARE_BYTES", 0)
    monkeypatch.delitem(sys.modules, "jax")
    return os.environ


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        (None, 0, ""),
        (DataError("no good.", "a.txt", 3), 2, "error: a.txt, line 3: no good.\n"),
        (OSError(errno.ENOSPC, "No space left", "out"), 2, "error: out: No space left.\n"),
        (KeyboardInterrupt(), 130, ""),
        (BrokenPipeError(), 141, ""),
    ],
)
def test_exit_status_and_message(own_logger, capsys, fault, status, message):
    def main():
        command.logger.info("news")
        if fault:
            raise fault

    with pytest.raises(SystemExit) as stop:
        command.run_command(main)
    assert (stop.value.code, *capsys.readouterr()) == (status, "", "news\n" + message)


@pytest.mark.parametrize(("environment", "options"), [({}, 2), ({"MALLOC_ARENA_MAX": "2"}, 0)])
def test_a_user_s_own_allocator_settings_are_left_alone(monkeypatch, environment, options):
    library = Mock()
    monkeypatch.setattr(command.ctypes, "CDLL", lambda _: library)
    monkeypatch.setattr(command, "os", Mock(environ=environment))
    monkeypatch.setattr(command, "sys", Mock(platform="linux"))
    command.keep_freed_memory()
    assert library.mallopt.call_count == options


SKIPS_TEARDOWN = """
import atexit, sys, threading
from jslide.command import run_command

class Slow:
    def __del__(self, print=print):
        print("teardown")

def main():
    global kept
    kept = Slow()
    atexit.register(print, "handler")
    threading.Timer(0.1, print, ["thread"]).start()
    if sys.argv[1] != "0":
        sys.exit(int(sys.argv[1]))

run_command(main, skip_teardown=True)
"""


@pytest.mark.parametrize("status", [0, 3])
def test_skipping_the_teardown_loses_no_work_and_no_failure(status):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
    line = [sys.executable, "-c", SKIPS_TEARDOWN, str(status)]
    done = subprocess.run(line, cwd=ROOT, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (
        status,
        ["thread", "handler"] + ["teardown"] * bool(status),
    )


def test_a_fault_of_the_program_keeps_its_traceback(own_logger):
    with pytest.raises(ZeroDivisionError):
        command.run_command(lambda: 1 / 0)


@pytest.mark.parametrize(
    ("given", "preallocate"),
    [
        ({}, "false"),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, "true"),
        ({"XLA_CLIENT_MEM_FRACTION": ".5"}, None),
    ],
)
def test_the_cards_memory_is_taken_only_on_request(environment, given, preallocate):
    environment.update(given)
    command.prepare_jax(cache=False)
    assert environment.get("XLA_PYTHON_CLIENT_PREALLOCATE") == preallocate
    assert given.items() <= environment.items()
    assert "JAX_COMPILATION_CACHE_DIR" not in environment


def test_the_compilation_cache_keeps_the_newest_entries(environment, tmp_path, monkeypatch):
    (tmp_path / "jax").mkdir()
    for age in range(4):
        (path := tmp_path / "jax" / str(age)).write_bytes(bytes(10))
        os.utime(path, (100 - age, 100 - age))
    monkeypatch.setattr(command, "COMPILED_BYTES", 25)
    command.prepare_jax()
    assert sorted(os.listdir(environment["JAX_COMPILATION_CACHE_DIR"])) == ["0", "1"]


def test_an_unusable_cache_folder_is_done_without(environment, tmp_path):
    (tmp_path / "jax").touch()
    command.prepare_jax()
    assert "JAX_COMPILATION_CACHE_DIR" not in environment


def test_a_torn_cache_entry_is_removed_in_silence(tmp_path):
    script = """
from jslide import command
command.SPARE_BYTES = 0
command.prepare_jax()
import jax
def seven(): return jax.numpy.arange(8).max()
def run():
    jax.clear_caches()
    print(jax.jit(seven)())
    return list((command.cache_folder() / "jax").glob("jit_seven-*"))
(entry,) = run()
entry.write_bytes(entry.read_bytes()[:20])
run()
print(run() == [entry], entry.stat().st_size > 20)
"""
    environment = {**os.environ, "JSLIDE_CACHE_DIR": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("7\n7\n7\nTrue True\n", "")


@pytest.mark.parametrize(
    ("card", "platform", "given", "warned"),
    [
        (True, "cpu", {}, True),
        (True, "gpu", {}, False),
        (False, "cpu", {}, False),
        (True, "cpu", {"JAX_PLATFORMS": "cpu"}, False),
    ],
)
def test_an_unused_card_is_pointed_out(monkeypatch, caplog, card, platform, given, warned):
    monkeypatch.setattr(os, "environ", given)
    monkeypatch.setattr(command, "_has_nvidia_card", lambda: card)
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    command.warn_if_gpu_unused()
    assert ("NVIDIA card" in caplog.text) == warned


def test_ctrl_c_during_the_first_imports_prints_nothing(tmp_path):
    (tmp_path / "numpy.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    done = subprocess.run(
        [sys.executable, "-m", "jslide.train"],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        capture_output=True,
    )
    assert (done.returncode, done.stderr) == (-signal.SIGINT, b"")


def test_ctrl_c_inside_a_compiled_import_is_ctrl_c(own_logger):
    def main():
        raise ImportError("initialization failed") from KeyboardInterrupt()

    with pytest.raises(SystemExit, match="130"):
        command.run_command(main)
