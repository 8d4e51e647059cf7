"""Synonyms, hierarchies and long documents, from the commands and the library, on synthetic text."""

import csv
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import jslide
from jslide.cli import evaluate, predict, relabel, train
from jslide.components.passages.passages import MOST_CHARACTERS

RNG = np.random.default_rng(0)
WORDS = ["".join(RNG.choice(list("abcdefghijklmnop"), 7)) for _ in range(400)]
FILLER, LEAVES = WORDS[200:], 24
SETTINGS = "--set hidden=32 epochs=4 batch_size=64 learning_rate=0.03 ranker_rows=200"


@pytest.fixture
def run(capsys, quiet_command):
    def run(command, line, *more):
        capsys.readouterr()
        command.main([*line.split(), *more])
        return capsys.readouterr().out.splitlines()

    return run


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def path_of(leaf):
    return f"{WORDS[100 + leaf // 12]} > {WORDS[110 + leaf // 3]} > {WORDS[leaf]}, new"


def products(count, seed):
    """A third name only the leaf's family."""
    rng = np.random.default_rng(seed)
    leaves = rng.integers(LEAVES, size=count).tolist()
    words = [WORDS[120 + leaf // 3] if rng.random() < 1 / 3 else WORDS[leaf] for leaf in leaves]
    return [" ".join([word, *rng.choice(FILLER, 3)]) for word in words], list(map(path_of, leaves))


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    settings = {"path_separator": " > ", "ranker_rows": 600}
    classifier = jslide.SlideClassifier(
        hidden=32, epochs=4, batch_size=64, learning_rate=0.03, settings=settings
    )
    classifier.fit(*products(1200, 1)).save(folder := tmp_path_factory.mktemp("shop"))
    return folder


def test_one_label_s_probabilities_sum_to_at_most_one_and_a_parent_has_its_children_s(shop):
    model, texts = pickle.loads(pickle.dumps(jslide.load(shop))), products(50, 2)[0]
    ids, found = model.schema.label_ids, model.probabilities(texts)
    leaves = [ids[path_of(leaf)] for leaf in range(LEAVES)]
    assert model.is_single_label and (found[:, leaves].sum(axis=1) <= 1).all()
    np.testing.assert_allclose(found[:, ids[WORDS[100]]], found[:, leaves[:12]].sum(axis=1), rtol=1e-4)
    best, scores = model.predict(texts, 100)
    assert set(best.ravel()) == {*leaves, -1}
    np.testing.assert_allclose(model.probabilities(texts, best), 1 / (1 + np.exp(-scores)), rtol=1e-3)
    best, shares = model.predict(texts, 4, probabilities=True, parents=True)
    np.testing.assert_allclose(shares, -np.sort(-found)[:, :4], rtol=1e-3)
    np.testing.assert_allclose(model.probabilities(texts, best), shares, rtol=1e-3)


def test_an_unsure_row_gets_its_deepest_sure_ancestor_and_candidates(shop, run):
    write("test.jsonl", rows := [{"text": t, "labels": [p]} for t, p in zip(*products(300, 3), strict=True)])
    line = f"{shop} test.jsonl --precision 0.9"
    plain, records = (
        list(map(json.loads, run(predict, f"{line} --format jsonl {more}")))
        for more in ("", "--parents --candidates 3")
    )
    assert all(
        new["labels"] == old["labels"] for old, new in zip(plain, records, strict=True) if old["labels"]
    )
    added = [
        (new, row)
        for old, new, row in zip(plain, records, rows, strict=True)
        if new["labels"] != old["labels"]
    ]
    assert len(added) > 30 and all(row["labels"][0].startswith(new["labels"][0]) for new, row in added)
    assert np.mean([new["labels"][0].count(">") == 1 for new, _ in added]) > 0.8
    assert np.mean([row["labels"][0] in new["candidates"] for new, row in added]) > 0.9
    assert all(new["texts"] == [name.split(" > ")[-1] for name in new["labels"]] for new in records)
    table = csv.DictReader(run(predict, f"{line} --format csv --candidates 3"))
    assert [json.loads(row["candidates"]) for row in table] == [new["candidates"] for new in records]
    assert {len(row.split("\t")[1].split()) for row in run(predict, f"{line} --candidates 3")} == {3}

    result = json.loads(run(evaluate, line)[0])
    assert result["with_parents"]["answered"] == pytest.approx(result["answered"] + len(added) / 3, abs=0.01)
    assert result["with_parents"]["precision"] > 90 and result["by_level"]["2"]["p@1"] > 95
    assert result["by_level"]["3"]["p@1"] == pytest.approx(result["p@1"], abs=0.01)

    model, family = jslide.load(shop), added[0][0]["labels"][0]
    ids = model.select([added[0][1]["text"]], precision=0.9, parents=True, exclude=[[family]])[0]
    assert [model.label_names[i] for i in ids[0]] == [family.split(" > ")[0]]


def test_relabel_remembers_old_names_and_keeps_the_hierarchy(shop, run, caplog):
    first, second, third, fourth = map(path_of, range(4))
    family = first.rpartition(" > ")[0]
    model = jslide.load(shop).relabel({f"{family} > jugs": "jugs"}, [third], {first: second})
    model = model.relabel(rename={second: fourth, fourth: "other", family: "family"})
    assert model.schema.retired == {first: [fourth], second: [fourth], third: [], family: ["family"]}
    assert model.schema.vocabulary.parents[f"{family} > jugs"] == ["family"]
    assert model.explain(["two jugs"], [[model.schema.labels - 1]])[0][0].phrases == ["jugs"]
    with pytest.raises(jslide.DataError, match="cycle"):
        model.relabel(rename={WORDS[100]: fourth})
    model.save("new")
    write("test.jsonl", [{"text": WORDS[1], "labels": [first, third]}])
    assert json.loads(run(evaluate, "new test.jsonl")[0])["recall@1"] == 100
    assert "1 mapped to their replacements, and 1 dropped" in caplog.text

    Path("more.csv").write_text("label,text,synonyms,parents\nurn,urn,samovar,family\n")
    run(relabel, "new newer --add more.csv")
    record = json.loads(run(predict, "newer test.jsonl --top-k 99 --format jsonl")[0])
    assert "urn" in record["labels"] and jslide.load("newer").schema.vocabulary.synonyms["urn"] == ["samovar"]


def write_vocabulary():
    rows = [
        {"label": f"c{n}", "text": WORDS[n], "synonyms": [f"{WORDS[n + 50]} {WORDS[n + 100]}"]}
        for n in range(40)
    ]
    write("vocabulary.jsonl", rows)


def documents(count, seed, first_word=0):
    """Each has 200 words, of which one or two tell each of its five labels."""
    rng, rows = np.random.default_rng(seed), []
    for _ in range(count):
        words, labels = list(rng.choice(FILLER, 200)), rng.choice(40, 5, replace=False)
        for label, at in zip(labels, rng.choice(200, 5, replace=False), strict=True):
            words[at] = f"{WORDS[label + 50]} {WORDS[label + 100]}" if first_word else WORDS[label + 150]
        rows.append({"text": " ".join(words), "labels": [f"c{label}" for label in labels]})
    return rows


@pytest.mark.slow
def test_a_vocabulary_alone_makes_a_model_and_retraining_follows_a_newer_one(run):
    write_vocabulary()
    write("test.jsonl", documents(20, 1, first_word=50))
    result = json.loads(run(train, f"--label-text vocabulary.jsonl --test test.jsonl --out m {SETTINGS}")[0])
    assert result["p@5"] > 95 and jslide.load("m").training_rows == 0
    explanation = json.loads(run(predict, "m test.jsonl --explain")[0])["explanations"][0]
    label = int(explanation["label"][1:])
    assert explanation["phrases"] == [f"{WORDS[label + 50]} {WORDS[label + 100]}"]
    with pytest.raises(jslide.ConfigError, match="no parents"):
        run(predict, "m test.jsonl --threshold 0.1 --parents")

    Path("newer.csv").write_text("label,text,replaced_by\nc0,,c1\n")
    write("rows.jsonl", [{"text": WORDS[n], "labels": [f"c{n}"]} for n in range(40)])
    run(train, f"--train rows.jsonl --label-text newer.csv --init-from m --out n {SETTINGS}")
    model = jslide.load("n")
    assert "c0" not in model.label_names and model.label_names[model.predict([WORDS[50]], 1)[0][0, 0]] == "c1"


@pytest.mark.slow
def test_short_titles_teach_a_model_of_long_documents(run):
    rng = np.random.default_rng(0)
    titles = [(" ".join([WORDS[n % 40 + 150], *rng.choice(FILLER, 3)]), f"c{n % 40}") for n in range(1000)]
    write("train.jsonl", [{"text": text, "labels": [label]} for text, label in titles])
    write("valid.jsonl", documents(200, 1))
    write("test.jsonl", rows := documents(40, 2))
    result = json.loads(
        run(train, f"--train train.jsonl --valid valid.jsonl --test test.jsonl --out m {SETTINGS}")[0]
    )
    whole = json.loads(run(evaluate, "m test.jsonl --set ranker=false")[0])
    assert result["p@5"] > max(90, whole["p@5"] + 15) and result["ece@5"] < 10

    model, texts = jslide.load("m"), [rows[0]["text"], titles[7][0], ""]
    assert not model.is_single_label and model.label_names[model.predict(texts)[0][1, 0]] == "c7"
    np.testing.assert_allclose(model.predict(texts)[1][1:2], model.predict(texts[1:2])[1], atol=1e-3)
    np.testing.assert_allclose(
        jslide.load("m", backend="xla").predict(texts), model.predict(texts), atol=1e-2
    )
    best = model.explain(texts)[0][0]
    assert WORDS[int(best.label[1:]) + 150] in best.passage and best.passage in texts[0]
    with pytest.raises(jslide.DataError, match="the limit is"):
        model.predict(["a " * MOST_CHARACTERS])
