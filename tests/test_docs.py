"""Runs the python and sh blocks of each page, in order, in an empty folder."""

import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jslide

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
SET_UP = re.compile(r"^[ \t]*(make|pip|git)\b(.*\\\n)*.*", re.MULTILINE)
# Status 141 only says that a reader such as `head` closed the pipe.
PYTHON = (
    f'#!/bin/sh\n{shlex.quote(sys.executable)} "$@" || {{ status=$?; [ $status = 141 ] || exit $status; }}\n'
)


def steps(page):
    """A Python statement for each block. Padding makes an error give the page's own line number."""
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        code = "\n" * text.count("\n", 0, block.start(3)) + re.sub(rf"(?m)^{block[1]}", "", block[3])
        if block[2] == "python":
            yield f"exec(compile({code!r}, {str(page)!r}, 'exec'))"
        elif block[2] == "sh":
            command = ["bash", "-eo", "pipefail", "-c", SET_UP.sub("", code), page.name]
            yield f"__import__('subprocess').run({command!r}, check=True)"


def run_page(page, folder, source=ROOT):
    work, python = folder / "work", folder / "bin" / "python"
    for place in (work, python.parent):
        place.mkdir()
    for name in ("configs", "examples"):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, work / name)
    python.write_text(PYTHON)
    python.with_name("jslide").write_text('#!/bin/sh\nexec python -m jslide "$@"\n')
    for program in python.parent.iterdir():
        program.chmod(0o755)
    # A reader has one device, not the several that the other tests simulate.
    env = {key: value for key, value in os.environ.items() if key != "JAX_NUM_CPU_DEVICES"}
    env |= {"PATH": f"{python.parent}{os.pathsep}{env['PATH']}", "PYTHONPATH": str(source)}
    command = [sys.executable, "-c", "\n".join(steps(page))]
    return subprocess.run(
        command, cwd=work, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=900
    )


PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
ARCHITECTURE = ROOT / "docs" / "architecture.md"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(steps(page)) and page != ARCHITECTURE], ids=lambda page: page.name
)
@pytest.mark.slow
def test_the_code_on_a_page_runs(page, tmp_path):
    done = run_page(page, tmp_path)
    assert done.returncode == 0, f"{done.stdout[-2000:]}\n{done.stderr[-6000:]}"


@pytest.mark.slow
def test_a_component_is_added_as_the_architecture_page_says(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "jslide", source / "jslide")
    components = source / "jslide" / "components"
    (toy,) = (block[3] for block in BLOCK.finditer(ARCHITECTURE.read_text("utf-8")) if block[2] == "py")
    (components / "lengths").mkdir()
    (components / "lengths" / "__init__.py").touch()
    (components / "lengths" / "lengths.py").write_text(toy)
    registry, line = components / "__init__.py", "from jslide.components.lengths.lengths import Lengths\n"
    registry.write_text(registry.read_text().replace("from jslide", line + "from jslide", 1))
    done = run_page(ARCHITECTURE, tmp_path, source)
    assert done.returncode == 0, done.stderr[-6000:]


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.is_file(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize(
    ("last", "status"),
    [("sh\ntrue", 0), ("python\nassert x == 3", 1), ("sh\npython -c 'exit(2)' | head\ntrue", 1)],
)
def test_blocks_run_in_order_and_any_failure_counts(last, status, tmp_path):
    blocks = [
        "python\nx = 2",
        "sh\nmake nothing \\\n  at all\npython -c 'import jslide; print(5)' > five",
        "text\nfalse",
        "python\nprint(x * int(open('five').read()))",
        last,
    ]
    (page := tmp_path / "page.md").write_text("".join(f"```{block}\n```\n" for block in blocks))
    done = run_page(page, tmp_path)
    assert (done.stdout, done.returncode) == ("10\n", status)


@pytest.mark.parametrize("name", sorted(set(jslide.__all__) - {"PAD", "Model"}))
def test_a_public_name_s_docstring_describes_its_arguments(name):
    thing = getattr(jslide, name)
    assert inspect.getdoc(thing)
    if not callable(thing):  # a ready-made instance, such as `binary_loss`: its class says what it is
        assert getattr(jslide, type(thing).__name__) is type(thing)
    elif not (inspect.isclass(thing) and issubclass(thing, Exception)):
        described = set(re.findall(r"(?m)^    \*?(\w+): ", inspect.getdoc(thing)))
        assert set(inspect.signature(thing).parameters) - {"args", "kwargs"} <= described
