"""Label text, subwords, the reranker and its decisions, from commands and library, on made-up text."""

import contextlib
import csv
import gzip
import io
import json
import pickle
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jslide
from jslide.cli import evaluate, predict, train

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
WORDS = ["".join(RNG.choice(list("abcdefghijklmnop"), 7)) for _ in range(400)]
LABELS, UNSEEN = 100, 8  # the last have no training row
NAMES = [f"t{n:03}" for n in range(LABELS)]
TEXTS = {name: WORDS[n] for n, name in enumerate(NAMES)}
SETTINGS = "--set hidden=32 epochs=4 batch_size=64 learning_rate=0.03 ranker_rows=400 id_column=id"


def make_rows(count, labels, seed):
    """A label shows by its own word, or by one that it shares, or not at all. Some rows are labels too."""
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        own, *true = rng.choice(labels, 3, replace=False)
        words = [WORDS[n] if rng.random() < 0.6 else WORDS[100 + n // 2] for n in true if rng.random() < 0.85]
        words += [WORDS[own]] * (number % 4 == 0) + list(rng.choice(WORDS[200:], 3))
        key = NAMES[own] if number % 4 == 0 else f"row{number}"
        rows.append({"id": key, "text": " ".join(words), "labels": [NAMES[n] for n in true]})
    return rows


TRAIN, TEST = make_rows(1000, LABELS - UNSEEN, 1), make_rows(600, LABELS, 2)
FRAME = pd.DataFrame(TEST)


def run(command, line):
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(out := io.StringIO()):
        for module in ("train", "model_options"):
            patch.setattr(f"jslide.cli.{module}.prepare_jax", lambda cache: None)
        command.main(line.split())
    return out.getvalue().splitlines() if command is predict else json.loads(out.getvalue())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagging")
    for name, rows in (("train", TRAIN), ("test", TEST)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "labels.csv").write_text("code,title\n" + "".join(f"{k},{v}\n" for k, v in TEXTS.items()))
    with contextlib.chdir(folder):
        result = run(
            train, f"--train train.jsonl --test test.jsonl --label-text labels.csv --out model {SETTINGS}"
        )
    (folder / "result.json").write_text(json.dumps(result))
    return folder


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.fixture(scope="module")
def model(folder):
    return jslide.load(folder / "model")


def hits(model, ids):
    return np.array(
        [
            [i >= 0 and model.label_names[i] in row["labels"] for i in own]
            for own, row in zip(ids, TEST, strict=True)
        ]
    )


def test_the_ranker_is_calibrated_and_beats_the_network_and_finds_unseen_labels(model):
    result = run(evaluate, "model test.jsonl")
    assert result.items() <= json.loads(Path("result.json").read_text()).items()
    alone = run(evaluate, "model test.jsonl --set ranker=false neighbours=0")
    assert model.is_calibrated and result["ece@5"] < 4 and result["p@1"] > alone["p@1"] + 1
    assert result["by_training_rows"]["0"]["recall@5"] > 40  # six in ten name it, if it shows at all
    assert Path("model/training.png").stat().st_size > 30_000  # four panels


def test_a_misspelt_word_still_finds_its_label(model):
    ids, _ = model.predict([WORDS[n][:5] + "zz" + WORDS[n][5:] + "s" for n in range(40)], 1)
    assert (np.array(model.label_names)[ids[:, 0]] == NAMES[:40]).mean() > 0.8


def test_scores_depend_on_neither_k_nor_exclusions_and_every_label_has_a_probability(model):
    texts = FRAME["text"][:16]
    ids, scores = model.predict(texts, LABELS)
    assert (np.sort(ids) == np.arange(LABELS)).all() and (np.diff(scores) <= 0).all()
    few = model.predict(texts, 3, exclude=ids[:, :40:2].tolist())
    np.testing.assert_array_equal(few[0], ids[:, 1:6:2])
    np.testing.assert_allclose(few[1], scores[:, 1:6:2], atol=1e-4)
    chances = model.predict(texts, LABELS, probabilities=True)[1]
    np.testing.assert_allclose(chances, 1 / (1 + np.exp(-scores.astype(float))), rtol=1e-4)
    np.testing.assert_allclose(model.probabilities(texts, ids), chances, rtol=1e-3)
    np.testing.assert_allclose(np.take_along_axis(model.probabilities(texts), ids, 1), chances, rtol=1e-3)
    logits = np.take_along_axis(model.encode(texts) @ model.label_vectors().T, ids[:, -20:], 1)
    assert (np.diff(logits) < 1e-4).all()  # those off the shortlist are in the network's order


def test_a_copy_and_several_devices_give_the_same(model):
    wanted = model.predict(FRAME[:16])
    for other in (
        pickle.loads(pickle.dumps(model)),
        jslide.load("model", devices=min(3, jax.device_count())),
    ):
        np.testing.assert_allclose(other.predict(FRAME[:16]), wanted, atol=1e-3)


def test_jax_scores_many_rows_as_numpy_does(model):
    found, wanted = (each.predict(FRAME[:300])[1] for each in (jslide.load("model", backend="xla"), model))
    assert np.isclose(found, wanted, atol=1e-3).mean() > 0.99


def test_a_row_never_gets_the_label_that_it_is(model):
    rows = FRAME[::4]
    own = np.array([model.label_names.index(key) for key in rows["id"]])[:, None]
    assert (model.predict(rows["text"], 5)[0] == own).any(axis=1).mean() > 0.5
    for given in ({"X": rows}, {"X": rows["text"], "row_ids": list(rows["id"])}):
        assert not (model.predict(**given, k=LABELS)[0] == own).any()
        assert not model.probabilities(**given, ids=own).any()
    assert not any(f"{line[:4]}:" in line for line in run(predict, "model test.jsonl")[::4])


def test_a_precision_is_met_or_refused(model):
    ids, chances = model.select(FRAME, precision=0.8)
    assert 0.78 < hits(model, ids).sum() / (ids >= 0).sum() < 0.9
    assert chances[ids >= 0].min() >= model.threshold_for(0.8) and not chances[ids < 0].any()
    result = run(evaluate, "model test.jsonl --precision 0.8 --per-label each.csv")
    assert result["precision"] == pytest.approx(100 * hits(model, ids).sum() / (ids >= 0).sum(), abs=1e-3)
    with open("each.csv", newline="") as file:
        table = list(csv.DictReader(file))
    assert [row["label"] for row in table] == list(model.label_names)
    assert sum(int(row["selected"]) for row in table) == (ids >= 0).sum()
    assert np.mean([float(row["f1"]) for row in table if row["f1"]]) == pytest.approx(
        result["macro_f1"], abs=1e-3
    )
    with pytest.raises(jslide.InputError, match="no earlier --per-label file"):
        run(evaluate, "model test.jsonl --per-label train.jsonl")
    with pytest.raises(jslide.ConfigError, match=r"cannot be reached: the best that .* is 0.[89]"):
        model.threshold_for(1)
    with pytest.raises(jslide.ConfigError, match="not calibrated"):
        jslide.load("model", ranker=False).select(FRAME, precision=0.5)


def test_a_threshold_gives_every_label_that_passes_and_each_label_may_have_its_own(model):
    chances = model.probabilities(FRAME[:16])
    least = float(np.sort(chances[chances > 0])[chances.size // 2]) * 1.01
    own = np.where(np.arange(LABELS) % 2, 0.9, least)
    for threshold, wanted in (
        (least, least),
        (own, own),
        (dict(zip(model.label_names, own, strict=True)), own),
    ):
        ids, _ = model.select(FRAME[:16], threshold)
        assert [set(row[row >= 0]) for row in ids] == [set(np.flatnonzero(row)) for row in chances >= wanted]
    assert model.select(FRAME[:16], least, k=2)[0].shape == (16, 2)
    with pytest.raises(jslide.ConfigError, match="none of the model's labels"):
        model.select(FRAME[:1], {"nothing": 0.5})


def test_the_command_prints_probabilities_and_decisions(model):
    ids, chances = model.select(FRAME, 0.3)
    records = [json.loads(line) for line in run(predict, "model test.jsonl --threshold 0.3 --format jsonl")]
    assert [record["labels"] for record in records] == [
        [model.label_names[i] for i in row[row >= 0]] for row in ids
    ]
    table = list(csv.DictReader(run(predict, "model test.jsonl --threshold 0.3 --format csv")))
    assert [json.loads(row["labels"]) for row in table] == [record["labels"] for record in records]
    capped = list(csv.reader(run(predict, "model test.jsonl --threshold 0.3 --top-k 9 --format csv")))
    assert {len(row) for row in capped} == {19}
    best = [
        json.loads(line)["scores"][0]
        for line in run(predict, "model test.jsonl --probabilities --format jsonl")
    ]
    np.testing.assert_allclose(np.array(best)[ids[:, 0] >= 0], chances[ids[:, 0] >= 0, 0], rtol=1e-3)


def test_a_run_that_is_stopped_in_each_pass_ends_the_same(model, monkeypatch):
    from jslide.loop.pauses import Pauses

    calls = iter(range(1, 10**6))
    monkeypatch.setattr("jslide.loop.picture.draw", lambda *_: None)
    monkeypatch.setattr(Pauses, "is_due", lambda _: next(calls) % 70 == 0)
    monkeypatch.setattr(Pauses, "decide", lambda _: (True, True))
    line = f"--train train.jsonl --test test.jsonl --out stopped --resume {SETTINGS} label_text="
    for text in ("labels.csv", "./labels.csv"):
        with pytest.raises(KeyboardInterrupt):
            run(train, line + text)
    run(train, line + "labels.csv")
    if jax.default_backend() == "cpu":
        np.testing.assert_equal(jslide.load("stopped").predict(FRAME), model.predict(FRAME))


def test_resuming_a_finished_run_refuses_other_labels_or_text():
    line = f"--out model --resume {SETTINGS} --label-text labels.csv --test test.jsonl --train "
    assert run(train, line + "train.jsonl")["p@1"] == json.loads(Path("result.json").read_text())["p@1"]
    word = min(WORDS[200:])  # renamed so that it keeps its position in the vocabulary
    for old, new in ((word, word + "a"), ('"t001", "t', '"t002", "t')):
        Path("other.jsonl").write_text(Path("train.jsonl").read_text().replace(old, new))
        with pytest.raises(jslide.ConfigError, match="other training data"):
            run(train, line + "other.jsonl")


def test_the_estimator_takes_a_table_and_label_text_and_retrains(model, caplog):
    caplog.set_level("INFO", "jslide")
    options = {"hidden": 32, "epochs": 4, "batch_size": 64, "learning_rate": 0.03, "precision": 0.8}
    classifier = jslide.SlideClassifier(
        **options, label_text=TEXTS, settings={"ranker_rows": 400, "id_column": "id"}
    )
    table = pd.DataFrame(TRAIN)
    classifier.fit(table[["id", "text"]], table["labels"])
    assert list(classifier.classes_) == list(model.label_names)
    chosen = model.select(FRAME, precision=0.8)[0]
    assert (
        jslide.micro_f1_scorer(classifier, FRAME, [[model.label_names[i] for i in r[r >= 0]] for r in chosen])
        > 0.95
    )

    again = jslide.SlideClassifier(epochs=1, batch_size=64, label_text={"new": "zebra", "t000": WORDS[0]})
    again.fit([TRAIN[0]["text"].upper(), "zebra"], [["t000"], ["new"]], init_from=classifier)
    assert "its weights are averaged in" in caplog.text and "not calibrated" in caplog.text
    assert not again.model_.is_calibrated and again.predict_top_k(["zebra", WORDS[-UNSEEN - 301]], 1)[
        0
    ].tolist() == [["new"], ["t091"]]
    assert again.predict_top_k([WORDS[LABELS - 1]], 1)[0].tolist() == [["t099"]]  # it keeps its text
    again.set_params(precision=0.7).calibrate(FRAME, FRAME["labels"])
    pairs = [
        label in row["labels"] for own, row in zip(again.predict(FRAME), TEST, strict=True) for label in own
    ]
    assert 0.7 <= np.mean(pairs) < 0.8


def test_the_xmc_repository_s_raw_text_loads_with_no_settings(tmp_path, caplog):
    caplog.set_level("INFO", "jslide")
    rows = [{"uid": f"B{n}", "title": WORDS[n % 3], "content": "", "target_ind": [n % 3]} for n in range(9)]
    labels = [{"uid": f"L{n}", "title": WORDS[n], "content": ""} for n in range(4)]
    for name, records in (("trn", rows), ("lbl", labels)):
        (tmp_path / f"{name}.json.gz").write_bytes(
            gzip.compress("\n".join(map(json.dumps, records)).encode())
        )
    shutil.rmtree("xmc", ignore_errors=True)
    run(train, f"--train {tmp_path}/trn.json.gz --out xmc --set hidden=32 epochs=3")
    assert "not calibrated" in caplog.text
    found = jslide.load("xmc")
    assert not found.is_calibrated and found.label_names[found.predict([WORDS[3]], 1)[0][0, 0]] == "3"
