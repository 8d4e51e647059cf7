"""What a model with default settings promises, on made-up text."""

import json
import logging
import os
import sys

import numpy as np
import pytest

import jslide
from jslide.cli import train
from jslide.storage.folder import model_files
from tests import stored
from tests.test_tagging import WORDS, run

SMALL = {"hidden": 16, "epochs": 3, "batch_size": 64, "learning_rate": 0.03, "settings": {"ranker_rows": 500}}


def noisy_rows(count, seed):
    """Two labels in three show by a word. A row's other words are rare enough to be known by."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(30, size=count)
    shown = np.where(rng.random(count) < 0.67, labels, rng.integers(30, size=count))
    texts = [" ".join([WORDS[n]] * rng.integers(1, 3) + list(rng.choice(WORDS[30:], 5))) for n in shown]
    return texts, [[f"t{n}"] for n in labels]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    folder, (texts, labels) = tmp_path_factory.mktemp("planted"), noisy_rows(1998, 0)
    texts += ["Quentin Zyzzyva 5550199 xerostomia"] * 2
    rows = zip(texts, [*labels, ["t1"], ["t1"]], strict=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps({"text": x, "labels": y}) + "\n" for x, y in rows))
    line = f"--train {folder}/rows.jsonl --out {folder}/model"
    line += " --set hidden=16 epochs=3 batch_size=64 learning_rate=0.03"
    return folder / "model", run(train, f"{line} ranker_rows=500")


def test_no_file_holds_the_words_of_one_row_or_an_entry_for_each_row(planted):
    content = b"".join(path.read_bytes() for path in model_files(planted[0])).lower()
    assert WORDS[0].encode() in content
    assert not any(word in content for word in (b"quen", b"zyzz", b"5550199", b"xero", b"tomi"))
    model = jslide.load(planted[0])
    assert not any(set(array.shape) & set(range(1999, 2002)) for array in stored.arrays_of(model).values())
    assert model.predict(["Quentin Zyzzyva"])[0].tolist() == [[-1] * 5] and stored.dtypes_of(model) == {
        "int8"
    }


def test_with_no_test_file_the_figures_are_of_held_out_rows(planted):
    assert "held out" in planted[1]["scored"] and planted[1]["rows"] == 800
    assert 50 < planted[1]["p@1"] < 72
    assert run(train, f"--out {planted[0]} --resume")["p@1"] == planted[1]["p@1"]


@pytest.mark.slow
def test_repeated_rows_do_not_flatter_the_precision():
    texts, labels = noisy_rows(600, 1)
    model = jslide.SlideClassifier(**SMALL | {"epochs": 12}).fit(texts * 2, labels * 2).model_
    texts, labels = noisy_rows(1000, 2)
    ids, _ = model.select(texts, precision=0.55)
    hits = [
        model.label_names[i] in true for row, true in zip(ids, labels, strict=True) for i in row[row >= 0]
    ]
    assert len(hits) > 200 and np.mean(hits) >= 0.55


@pytest.mark.parametrize("neighbours", [0, 10])
def test_a_stale_label_of_little_weight_loses_and_the_process_is_left_alone(neighbours):
    def process():
        loggers = [logging.getLogger(name) for name in ("", "absl", "asyncio", "jslide")]
        return dict(os.environ), sys.unraisablehook, [(each.level, len(each.filters)) for each in loggers]

    texts = [f"{WORDS[n % 20]} {WORDS[30 + n]}" for n in range(160)]
    labels = [[f"{age}{n % 20}"] for age in ("stale", "stale", "stale", "right") for n in range(160)]
    classifier = jslide.SlideClassifier(
        **SMALL | {"settings": {"neighbours": neighbours, "ranker_rows": 256}}
    )
    before = process()
    classifier.fit(texts * 4, labels, sample_weight=np.repeat([0.01, 0.01, 0.01, 1], 160))
    assert classifier.model_.is_calibrated and process() == before
    assert classifier.predict_top_k(texts[:40], 1)[0].tolist() == labels[480:520]
