"""Models made from a model: relabelled, and compact."""

import json
from pathlib import Path

import numpy as np
import pytest

import jslide
from jslide.cli import evaluate, export, relabel
from tests import stored
from tests.model.conftest import X, random_model  # noqa: F401
from tests.serving.conftest import ADDED, LABELS, TEST, TEXTS, WORDS, make_rows, run

pytestmark = pytest.mark.usefixtures("inside")
NEW = {f"t{n}": WORDS[n] for n in range(LABELS, LABELS + ADDED)}


def best(model, texts):
    return [model.label_names[i] for i in model.predict(texts, 1)[0][:, 0]]


def precision(model):
    return 100 * np.mean([name in row["labels"] for name, row in zip(best(model, TEXTS), TEST, strict=True)])


@pytest.fixture(scope="module")
def compact(model):
    return stored.with_components(model, model.components["network"].compact())


@pytest.mark.parametrize("which", ["model", "compact"])
def test_a_label_added_by_words_that_are_new_is_found_and_the_others_stay(which, request, tmp_path):
    before = request.getfixturevalue(which)
    before.relabel(add=NEW).save(tmp_path)
    after = jslide.load(tmp_path)
    assert best(after, [f"{word} {WORDS[200]}" for word in NEW.values()]) == list(NEW)
    assert precision(after) > precision(before) - 2 > 70
    assert before.schema.labels == LABELS and after.label_counts[LABELS:].tolist() == [0] * ADDED
    assert stored.dtypes_of(after) == stored.dtypes_of(before)


def test_renaming_changes_no_score_and_a_removed_label_is_gone(model):
    swapped = model.relabel(rename={"t1": "t2", "t2": "t1", 0: "first"})
    np.testing.assert_allclose(swapped.predict(TEXTS), model.predict(TEXTS), atol=1e-4)
    assert best(swapped, [WORDS[1], WORDS[2]]) == ["t2", "t1"] and swapped.label_names[0] == "first"
    fewer = model.relabel(remove=["t1", "t30"])
    assert set(model.label_names) - set(fewer.label_names) == {"t1", "t30"}
    assert best(fewer, WORDS[31:LABELS]) == [f"t{n}" for n in range(31, LABELS)]
    assert best(model.relabel(add={"t1": WORDS[70]}, remove=["t1"]), [WORDS[70]]) == ["t1"]


def test_merged_labels_are_found_by_the_words_of_each_and_a_row_counts_once(model):
    rows = model.components["neighbours"].labels.matrix(LABELS)
    pair = [model.label_names[i] for i in rows[0].indices]
    merged = model.relabel(rename={pair[0]: pair[1]})
    assert best(merged, [WORDS[int(name[1:])] for name in pair]) == [pair[1]] * 2
    with_either = np.count_nonzero(np.diff(rows[:, rows[0].indices].indptr))
    assert merged.label_counts[merged.label_names.index(pair[1])] == with_either
    assert merged.components["neighbours"].labels.matrix(LABELS)[0].nnz == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"add": {"t1": "tea"}}, "a label already"),
        ({"add": {"new": " "}}, "needs a text"),
        ({"add": {"new": "?!"}}, "has no word"),
        ({"add": ["new"]}, "must be a mapping"),
        ({"remove": ["zz"]}, "'zz', which is none"),
        ({"remove": range(LABELS)}, "every label"),
        ({"remove": ["t1"], "rename": {"t1": "x"}}, "both removed and renamed"),
        ({"rename": {"t1": ""}}, "as a label's name"),
    ],
)
def test_a_bad_change_is_refused(model, change, message):
    with pytest.raises(jslide.DataError, match=message):
        model.relabel(**change)


def test_numbered_labels_keep_their_numbers(X):  # noqa: F811
    before = random_model()
    ids = before.predict(X)[0]
    after = before.relabel(remove=[ids[0, 0]])
    assert after.label_names[after.predict(X)[0][0, 0]] == str(ids[0, 1])
    with pytest.raises(jslide.ConfigError, match="not trained on labels' text"):
        before.relabel(add={301: "tea"})
    with pytest.raises(jslide.DataError, match="as numbers"):
        before.relabel(rename={1: "tea"})


def test_the_relabel_command_reads_its_three_files():
    Path("add.csv").write_text(f"label,text\nnew,{WORDS[80]}\n")
    Path("remove.txt").write_text("t1\n")
    Path("rename.csv").write_text('old;new\nt2;"pots, pans"\nt3\tt4\n')
    line = "model changed --add add.csv --remove remove.txt --rename rename.csv"
    run(relabel, line)
    assert best(jslide.load("changed"), [WORDS[n] for n in (80, 2, 3)]) == ["new", "pots, pans", "t4"]
    with pytest.raises(jslide.InputError, match="add --overwrite"):
        run(relabel, line)
    for flag, text, message in (
        ("remove", "t1\nt11x\n", "line 2: 't11x' is none"),
        ("rename", "t1,a\nt1,b\n", "line 2: 't1' is renamed twice"),
        ("rename", "t1,a,b\n", "line 1"),
        ("add", "some text\n", "names no labels"),
    ):
        Path("bad.txt").write_text(text)
        with pytest.raises(jslide.DataError, match=message):
            run(relabel, f"model other --{flag} bad.txt")


def test_a_compact_model_is_smaller_and_nearly_as_right(model):
    report = json.loads(run(export, "model compact --compact --test test.jsonl")[0])
    assert report["after"]["megabytes"] < report["before"]["megabytes"] * 0.7
    loaded = jslide.load("compact")
    assert report["after"]["p@1"] == pytest.approx(precision(loaded)) and abs(report["change"]["p@1"]) <= 2
    np.testing.assert_allclose(loaded.label_vectors(), model.label_vectors(), atol=0.01)
    on_jax = jslide.load("compact", backend="xla")
    np.testing.assert_allclose(on_jax.predict(TEXTS[:1]), loaded.predict(TEXTS[:1]), atol=2e-2)
    with pytest.raises(jslide.InputError, match="the model itself"):
        run(export, "model model --compact --overwrite")


def test_other_labels_need_a_new_calibration_which_then_holds(model, caplog):
    assert model.relabel(rename={"t1": "first"}).is_calibrated
    merges = {f"t{n}": f"t{n + 1}" for n in range(0, LABELS, 2)}
    valid, test = (make_rows(600, LABELS, seed) for seed in (4, 5))
    for row in (*valid, *test):
        row["labels"] = [merges.get(name, name) for name in row["labels"]]
    for change in ({"add": NEW}, {"remove": ["t1"]}, {"rename": merges}):
        with pytest.raises(jslide.ConfigError, match="not calibrated"):
            (changed := model.relabel(**change)).select(TEXTS, precision=0.9)
    with pytest.raises(jslide.DataError, match="takes 500 labelled rows"):
        changed.calibrate(TEXTS, [row["labels"] for row in TEST])

    Path("merges.csv").write_text("".join(f"{old},{new}\n" for old, new in merges.items()))
    for name, rows in (("valid", valid), ("merged", test)):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run(relabel, "model rough --rename merges.csv")
    assert "not calibrated" in caplog.text
    run(relabel, "rough fine --valid valid.jsonl")
    result = json.loads(run(evaluate, "fine merged.jsonl --precision 0.8")[0])
    assert 80 <= result["precision"] < 86
    assert result["ece@5"] < json.loads(run(evaluate, "rough merged.jsonl")[0])["ece@5"]
