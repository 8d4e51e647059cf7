import errno
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from jslide.cli import process as command
from jslide.errors import DataError

ROOT = Path(__file__).parents[2]


@pytest.fixture
def own_logger(monkeypatch):
    monkeypatch.setattr(command, "logger", logging.Logger("command"))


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


def test_a_fault_of_the_program_keeps_its_traceback(own_logger):
    with pytest.raises(ZeroDivisionError):
        command.run_command(lambda: 1 / 0)


def test_ctrl_c_during_the_first_imports_prints_nothing(tmp_path):
    (tmp_path / "numpy.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    done = subprocess.run(
        [sys.executable, "-m", "jslide.train"],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        capture_output=True,
    )
    assert (done.returncode, done.stderr) == (130, b"")


def test_ctrl_c_inside_a_compiled_import_is_ctrl_c(own_logger):
    def main():
        raise ImportError("initialization failed") from KeyboardInterrupt()

    with pytest.raises(SystemExit, match="130"):
        command.run_command(main)
