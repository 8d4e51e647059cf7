"""The predict, evaluate and export commands."""

import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest

from jslide.cli import evaluate, export, predict
from jslide.cli import model_options as model_command
from jslide.data.schema import Schema
from jslide.data.synthetic import make_synthetic, write_xmc
from jslide.errors import ConfigError, DataError, InputError
from jslide.model import evaluation as metrics
from jslide.model.model import Model, load
from tests.stored import Shape

ROOT = Path(__file__).parents[2]
TEXT_MODEL = str(ROOT / "tests" / "storage" / "formats" / "format-1")
DATA = make_synthetic(13, 41, 301)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    """It has a model and test.txt. The settings of this process's JAX are left alone."""
    monkeypatch.setattr(model_command, "prepare_jax", lambda cache: None)
    monkeypatch.chdir(tmp_path)
    net, rng = Shape(41, 301, (16,)), np.random.default_rng(0)
    weights = {name: rng.normal(size=shape).astype(np.float32) for name, shape in net.shapes().items()}
    counts = rng.integers(9, size=301)
    Model(Schema(41, 301), {}, {"network": net.network(weights, counts)}, counts, 500).save("model")
    write_xmc(DATA, "test.txt")


def test_predict_prints_pairs_and_filters_across_blocks(capsys, monkeypatch):
    monkeypatch.setattr(predict, "_MOST_PREDICTIONS", 15)
    ids, scores = load("model").predict(DATA.features, 4)
    Path("filter.txt").write_text(f"0 {ids[0, 0]}\n7 {ids[7, 0]}\n")
    predict.main(["model", "test.txt", "--top-k", "3", "--filter", "filter.txt"])
    lines = capsys.readouterr().out.splitlines()
    printed = np.array([[pair.split(":") for pair in line.split()] for line in lines], float)
    expected = np.dstack([ids, scores])
    expected[[0, 7], :3] = expected[[0, 7], 1:]
    np.testing.assert_allclose(printed, expected[:, :3], atol=1e-5)


def test_a_filter_for_a_longer_file_is_refused():
    Path("filter.txt").write_text("13 0\n")
    for command in (predict, evaluate):
        with pytest.raises(DataError, match="row 13, but the data has only 13"):
            command.main(["model", "test.txt", "--filter", "filter.txt"])


def test_predict_passes_ids_through_and_gives_blank_text_no_labels(capsys):
    Path("rows.csv").write_text("sku,text\n01,red apple\n02,\n03,nothing known\n")
    predict.main([TEXT_MODEL, "rows.csv", "--format", "jsonl", "--top-k", "2", "--set", "id_column=sku"])
    records = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(r["id"], r["labels"]) for r in records] == [
        ("01", ["café au lait", "drink"]),
        ("02", []),
        ("03", []),
    ]


def test_the_vote_can_be_turned_off(capsys):
    Path("rows.txt").write_text("green tea\n")
    for options, neighbours in [([], None), (["--set", "neighbours=0"], 0)]:
        predict.main([TEXT_MODEL, "rows.txt", "--format", "jsonl", *options])
        expected = load(TEXT_MODEL, neighbours=neighbours).predict(["green tea"])[1][0]
        np.testing.assert_allclose(json.loads(capsys.readouterr().out)["scores"], expected, atol=1e-4)
    assert not np.allclose(expected, load(TEXT_MODEL).predict(["green tea"])[1][0])


def test_evaluate_ends_with_the_metrics(capsys):
    Path("filter.txt").write_text(f"0 {DATA.labels.indices[0]}\n")
    evaluate.main(
        ["model", "test.txt", "--top-k", "301", "--filter", "filter.txt", "--set", "propensity_a=2"]
    )
    exclude = [[DATA.labels.indices[0]]] + [[]] * 12
    expected = metrics.evaluate(load("model"), DATA, (1, 3, 5, 301), exclude=exclude, propensity_a=2)
    assert json.loads(capsys.readouterr().out) == expected
    assert 90 < expected["recall@301"] < 100
    with pytest.raises(ConfigError, match="epochs"):
        evaluate.main(["model", "test.txt", "--set", "epochs=2"])


def test_export(monkeypatch):
    monkeypatch.setattr(export, "_CHUNK_VALUES", 8)
    export.main([TEXT_MODEL, "out/labels.npy"])
    model = load(TEXT_MODEL)
    np.testing.assert_array_equal(np.load("out/labels.npy"), model.label_vectors())
    assert json.loads(Path("out/labels.names.json").read_text()) == model.label_names
    with pytest.raises(InputError, match="--overwrite"):
        export.main(["model", "out/labels.npy"])
    export.main(["model", "out/labels.npy", "--overwrite"])
    assert not Path("out/labels.names.json").exists()  # this model has no names
    with pytest.raises(InputError, match="cannot write"):
        export.main(["model", "test.txt/labels.npy"])


def test_bad_input_is_refused_before_jax_is_imported(tmp_path):
    Path("bad.txt").write_text("1 3:x\n")
    script = """
import os, sys
from jslide.cli import evaluate
from jslide.cli import predict
from jslide.cli.process import run_command
os.chdir(sys.argv[1])
for command in (predict, evaluate):
    for line in ("absent test.txt", "model absent", "model bad.txt", "model test.txt --top-k 0",
                 "model test.txt --set encodng=x", "model test.txt --filter bad.txt"):
        try:
            run_command(lambda: command.main(line.split()))
        except SystemExit as stop:
            print(stop.code, "jax" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "2 False\n" * 12
    assert done.stderr.count("error: ") == 12


def test_predict_answers_a_pipe_as_it_goes_and_is_quiet_when_its_reader_leaves():
    environment = {**os.environ, "PYTHONIOENCODING": "ascii", "JAX_PLATFORMS": "cpu"}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-m", "jslide.predict", TEXT_MODEL, "-"]
    with subprocess.Popen(command, cwd=ROOT, env=environment, bufsize=0, **pipes) as process:
        process.stdin.write(b"red apple\n")
        assert unquote(process.stdout.readline().decode()).startswith("café au lait:1")
        process.stdout.close()
        process.stdin.write(b"tea\n")
        assert (process.wait(60), process.stderr.read()) == (141, b"")


def test_common_slips_get_their_remedy(capsys):
    with pytest.raises(ConfigError, match=r"order is MODEL_DIR FILE, so put model before test\.txt"):
        evaluate.main(["test.txt", "model"])
    Path("stopped/checkpoints/3").mkdir(parents=True)
    Path("stopped/checkpoints/3/facts.json").touch()
    with pytest.raises(InputError, match="--resume --out stopped"):
        predict.main(["stopped", "test.txt"])
    for flags, remedy in [
        ("-o f", "--output f"),
        ("--id-column=sku", "--set id_column=sku"),
        ("--zz", "--zz"),
    ]:
        with pytest.raises(SystemExit):
            predict.main(["model", "test.txt", *flags.split()])
        assert capsys.readouterr().err.endswith(f"{remedy}\n")
