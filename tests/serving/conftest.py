"""A small model with label text, neighbours and a ranker. The text is synthetic."""

import contextlib
import dataclasses
import io
import json

import numpy as np
import pytest

import jslide
from jslide.data.dataset import Dataset
from jslide.data.memory import fit_features
from jslide.inference.host.backend import HostBackend
from jslide.inference.neighbours import keep_rows
from jslide.inference.requests import Rows
from jslide.inference.signals.label_text import label_text_part
from jslide.inference.signals.neighbours import row_vectors_part
from jslide.io.arrays import as_label_matrix
from jslide.io.matrices import column_counts
from jslide.io.options import ReadOptions
from jslide.saved.folder import write_model
from jslide.saved.format_1 import Architecture, to_parts
from jslide.saved.parts import Saved
from jslide.training import ranker

RNG = np.random.default_rng(0)
WORDS = ["".join(RNG.choice(list("abcdefghijklmnop"), 7)) for _ in range(900)]
LABELS, ADDED = 60, 10  # label n is called tn, and has word n as its text. Training has none of the added


def make_rows(count, labels, seed):
    """A row has its labels' words, common words, and now and then a rare one."""
    rng, rows = np.random.default_rng(seed), []
    for _ in range(count):
        true = rng.choice(labels, 2, replace=False)
        words = [WORDS[n] if rng.random() < 0.7 else WORDS[100 + n // 2] for n in true]
        words += [*rng.choice(WORDS[200:240], 3), *rng.choice(WORDS[300:], int(rng.random() < 0.2))]
        rows.append({"text": " ".join(words), "labels": [f"t{n}" for n in true]})
    return rows


def run(command, line):
    with contextlib.redirect_stdout(out := io.StringIO()):
        command.main(line.split())
    return out.getvalue().splitlines()


TEST = make_rows(200, LABELS, 2)
TEXTS = [row["text"] for row in TEST]


def make_saved():
    """To spare training, words have random vectors and a label has its text's. The ranker is fitted."""
    rows, names = make_rows(700, LABELS - 6, 1) + make_rows(300, LABELS, 3), [f"t{n}" for n in range(LABELS)]
    given, schema = fit_features([row["text"] for row in rows], ReadOptions(subwords=True))
    schema = dataclasses.replace(schema, labels=LABELS, label_names=names)
    x, y = given.features, as_label_matrix([[names.index(name) for name in row["labels"]] for row in rows])
    texts = schema.featurizer.transform(WORDS[:LABELS])
    table = np.random.default_rng(0).normal(size=(schema.features, 64)).astype(np.float32)
    weights = {"input_table": table, "bias_0": np.zeros(64, np.float32), "label_table": texts @ table}
    parts = to_parts(Architecture(schema.features, LABELS, (64,)), weights, column_counts(y[:700]), 700, {})
    backend = HostBackend(saved := Saved(parts, schema, {}), lambda part: part)
    parts += [
        *keep_rows(Dataset(x[:700], y[:700]), 50),
        label_text_part(texts),
        row_vectors_part(x[:700], backend),
    ]
    held = Rows(x[700:], x[700:], np.full(300, -1), None, np.arange(300))
    study = ranker.study(saved, backend, held, y[700:])  # in which some labels have no training row
    parts += ranker.fit_rankers([{name: x for name, x in study.items() if "neighbours" in name}], seed=0)
    return saved


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    write_model(folder / "model", make_saved())
    (folder / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in TEST))
    return folder


@pytest.fixture
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.fixture(scope="session")
def model(folder):
    return jslide.load(folder / "model")
