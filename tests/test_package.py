"""The package as a user's shell, editor and type checker see it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import jslide
from jslide.__main__ import COMMANDS

ROOT = Path(__file__).parents[1]


def run(*words, **options):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)


def test_the_command_has_a_version_which_the_changelog_describes():
    assert run(sys.executable, "-m", "jslide", "--version").stdout == f"jslide {jslide.__version__}\n"
    assert f"## {jslide.__version__.removesuffix('.0')}\n" in (ROOT / "CHANGELOG.md").read_text()


@pytest.mark.parametrize("command", COMMANDS)
def test_each_subcommand_starts(command):
    assert run(sys.executable, "-m", "jslide", command, "--help").stdout.startswith(
        f"usage: jslide {command}"
    )


@pytest.mark.slow
def test_mypy_knows_the_public_names(tmp_path):
    (tmp_path / "script.py").write_text('import jslide\nreveal_type(jslide.load("x"))\njslide.lod("x")\n')
    flags = ["--follow-imports=silent", "--no-site-packages", "--ignore-missing-imports"]
    found = run(
        sys.executable,
        "-m",
        "mypy",
        *flags,
        "script.py",
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(ROOT)},
    )
    assert '.Model"' in found.stdout and 'has no attribute "lod"' in found.stdout
