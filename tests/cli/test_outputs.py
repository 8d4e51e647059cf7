"""What the commands write is whole or absent, and they replace only what is theirs."""

import errno
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jslide
from jslide.cli import export, predict, relabel, train
from jslide.errors import InputError

ROOT = Path(__file__).parents[2]
TRAIN = "--train rows.csv --out out --overwrite --set hidden=8 epochs=2"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch, quiet_command):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tests/storage/formats/format-1", "model")
    Path("rows.csv").write_text("text,label\n" + "red apple,a\ngreen pear,b\n" * 600)
    Path("gone.txt").write_text(jslide.load("model").label_names[0])


def contents(folder="."):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".lock")
    return {str(path): path.read_bytes() for path in files}


def with_little_room(line, **options):
    return subprocess.run(
        [sys.executable, "-m", "jslide", *line.split()],
        env={**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200)),
        stderr=subprocess.PIPE,
        **options,
    )


def test_a_short_write_to_standard_output_fails():
    with open("printed", "wb") as file:
        done = with_little_room("predict model rows.csv", stdout=file)
    assert done.returncode == 2 and b"too large" in done.stderr


@pytest.mark.parametrize(
    "line", ["predict model rows.csv --output old.npy", "export model old.npy --overwrite"]
)
def test_a_failed_write_leaves_the_old_files(line):
    Path("old.npy").write_text("old")
    Path("old.names.json").write_text("old")
    before = contents()
    assert with_little_room(line).returncode == 2
    assert contents() == before


def test_output_holds_what_would_be_printed_and_never_replaces_an_input(capsys):
    predict.main(["model", "rows.csv", "--format", "csv"])
    Path("link.csv").symlink_to("real")
    predict.main(["model", "rows.csv", "--output", "link.csv"])
    assert Path("real").read_text() == capsys.readouterr().out
    for name in ("rows.csv", "model/model.json"):
        with pytest.raises(InputError, match="one of the command's inputs"):
            predict.main(["model", "rows.csv", "--output", name])


def test_vectors_are_never_beside_other_names(monkeypatch):
    Path("v.npy").write_text("old")
    Path("v.names.json").write_text("old")
    states, replace = [], os.replace

    def watched(*paths):
        replace(*paths)
        states.append([Path(n).exists() and Path(n).read_bytes()[:1] for n in ("v.npy", "v.names.json")])

    monkeypatch.setattr(os, "replace", watched)
    export.main(["model", "v.npy", "--overwrite"])
    assert states == [[False, b"["], [b"\x93", b"["]]


@pytest.mark.parametrize("name", ["metrics.jsonl", "training.png", "config.toml", "checkpoints/7/my.pt"])
def test_training_replaces_no_file_of_the_user_s(name):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text("mine")
    relabel.main(["model", "out", "--remove", "gone.txt"])
    before = contents()
    with pytest.raises(InputError, match="is not from a jslide run"):
        train.main(TRAIN.split())
    assert contents() == before


def test_another_program_s_model_json_stays():
    Path("out").mkdir()
    Path("out/model.json").write_text('{"format": "layers-model"}')
    with pytest.raises(InputError, match="is not from jslide"):
        export.main(["model", "out", "--compact", "--overwrite"])


def test_a_model_and_its_records_are_replaced_together(monkeypatch):
    Path("out/checkpoints").mkdir(parents=True)
    Path("out/checkpoints/my.pt").write_text("mine")
    train.main(TRAIN.split())
    before = contents("out")

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left")

    with monkeypatch.context() as patch, pytest.raises(InputError, match="No space"):
        patch.setattr("jslide.storage.folder.write_manifest", full)
        train.main([*TRAIN.split(), "seed=5"])
    assert before.items() <= contents("out").items()

    train.main([*TRAIN.split(), "seed=6"])
    assert "seed = 6" in Path("out/config.toml").read_text() and jslide.load("out").settings["seed"] == 6
    assert len(contents("out")) == len(before)
    relabel.main(["model", "out", "--remove", "gone.txt", "--overwrite"])
    assert not Path("out/config.toml").exists() and not Path("out/metrics.jsonl").exists()
    assert Path("out/checkpoints/my.pt").read_text() == "mine"


def test_nothing_writes_into_a_folder_that_a_run_holds():
    hold = "from jslide.io.atomic import *\nwith claimed(Path('out')): print(flush=True), input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold], env={"PYTHONPATH": str(ROOT)}, **pipes) as run:
        run.stdout.readline()
        for write in (
            lambda: relabel.main(["model", "out", "--remove", "gone.txt"]),
            lambda: export.main(["model", "out", "--compact"]),
            lambda: jslide.load("model").save("out"),
            lambda: train.main(TRAIN.split()),
        ):
            with pytest.raises(InputError, match="another run"):
                write()
        run.communicate(b"\n")


@pytest.mark.parametrize(
    ("flag", "advice"), [("--threshold 0.5", "Give it to predict"), ("--labels tags.csv", "unrecognized")]
)
def test_a_flag_is_not_mistaken_for_a_key_of_another_meaning(flag, advice, capsys):
    with pytest.raises(SystemExit):
        train.main(["--train", "rows.csv", *flag.split()])
    assert advice in capsys.readouterr().err


def test_retraining_says_that_the_given_text_is_kept(caplog):
    caplog.set_level("INFO", "jslide")
    Path("rows.csv").write_text("text,label\nred apple,apple\ngreen pear,pear\n")
    Path("labels.csv").write_text("label,text\napple,a red fruit\npear,a green fruit\n")
    train.main([*TRAIN.split(), "--label-text", "labels.csv"])
    train.main([*TRAIN.split(), "--init-from", "out", "--out", "new"])
    assert "serve as their text" not in caplog.text
