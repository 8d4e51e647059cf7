"""A small model with label text, cues, neighbours and a reranker. The text is synthetic."""

import contextlib
import dataclasses
import io
import json

import numpy as np
import pytest

import jslide
from jslide.components.cues.cues import Cues
from jslide.components.label_text.label_text import LabelText
from jslide.components.neighbours.neighbours import Neighbours
from jslide.components.reranker.fit import HeldOut, fit_reranker, with_hits
from jslide.data.dataset import Dataset
from jslide.data.memory import fit_features
from jslide.io.arrays import as_label_matrix
from jslide.io.matrices import column_counts
from jslide.io.options import ReadOptions
from jslide.scoring.numpy_ops import NumpyOps
from jslide.scoring.scorer import Scorer
from tests.stored import Shape, fitted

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


def make_model():
    """To spare training, words have random vectors and a label has its text's. The rest is fitted."""
    rows, names = make_rows(700, LABELS - 6, 1) + make_rows(300, LABELS, 3), [f"t{n}" for n in range(LABELS)]
    given, schema = fit_features([row["text"] for row in rows], ReadOptions(subwords=True))
    schema = dataclasses.replace(schema, labels=LABELS, label_names=names)
    y = as_label_matrix([[names.index(name) for name in row["labels"]] for row in rows])
    texts = schema.featurizer.transform(WORDS[:LABELS]).features
    table = np.random.default_rng(0).normal(size=(schema.features, 64)).astype(np.float32)
    weights = {"input_table": table, "bias_0": np.zeros(64, np.float32), "label_table": texts @ table}
    data, held = (Dataset.of(given, y).take(rows) for rows in np.split(np.arange(1000), [700]))
    network = Shape(schema.features, LABELS, (64,)).network(weights, counts := column_counts(data.labels))
    neighbours = fitted(Neighbours, data, schema, data.features @ table, neighbours=50)
    components = {
        c.kind: c for c in (network, LabelText.of(texts, schema), fitted(Cues, data, schema), neighbours)
    }
    scorer = Scorer(NumpyOps(), components)  # some labels of the held rows have no training row
    listed = with_hits(scorer.shortlists(scorer.rows(held.unlabelled, np.full(300, -1))), held)
    reranker = fit_reranker([HeldOut(listed, held, np.arange(300))], seed=0).reranker
    return jslide.Model(schema, {}, components, counts, 700, (reranker,))


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    make_model().save(folder / "model")
    (folder / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in TEST))
    return folder


@pytest.fixture
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.fixture(scope="session")
def model(folder):
    return jslide.load(folder / "model")
