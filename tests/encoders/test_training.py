"""A tiny random encoder, from the command to an exported folder. The text is synthetic."""

import contextlib
import io
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import jslide
from jslide.cli import evaluate, export, predict, train
from jslide.components.pretrained.embedding import embed
from jslide.components.pretrained.files import read_pretrained
from jslide.components.pretrained.fit import Finetuning
from jslide.components.pretrained.tokens import tokenizer_of
from jslide.components.pretrained.transformer import Transformer
from jslide.loop import pauses
from jslide.loop.feed import Feeder
from tests import stored

pytestmark = pytest.mark.slow

LABELS = 150
RUN = (
    "--train train.jsonl --test test.jsonl --label-text labels.csv --set encoder=tiny hidden=16 epochs=3 "
    "batch_size=16 learning_rate=0.03 encoder_learning_rate=0.003 mining=tables neighbours=9"
)


def run(command, line):
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(out := io.StringIO()):
        for module in ("train", "model_options"):
            patch.setattr(f"jslide.cli.{module}.prepare_jax", lambda cache: None)
        patch.setattr("jslide.loop.picture.draw", lambda *_: None)
        command.main(line.split())
    return json.loads(out.getvalue()) if command in (train, evaluate) else out.getvalue().splitlines()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, make_encoder, words):
    """A label's text is a word that its rows have among three others, which only training can tell apart."""
    folder, rng = tmp_path_factory.mktemp("encoder"), np.random.default_rng(0)
    for name, count in (("train", 800), ("test", 200)):
        labels = rng.integers(LABELS, size=count)
        texts = (" ".join(rng.permutation([words[n], *rng.choice(words[LABELS:], 3)])) for n in labels)
        rows = (
            json.dumps({"text": text, "labels": [f"t{n}"]}) for text, n in zip(texts, labels, strict=True)
        )
        (folder / f"{name}.jsonl").write_text("\n".join(rows))
    (folder / "labels.csv").write_text("label,text\n" + "".join(f"t{n},{words[n]}\n" for n in range(LABELS)))
    make_encoder(folder / "tiny", layers=1)
    return folder


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.fixture(scope="module")
def shuffles():
    return []


@pytest.fixture(scope="module")
def minings():
    return []


@pytest.fixture(scope="module")
def tuned(folder, shuffles, minings):
    def recording(self, rows, number, shuffle=Feeder.shuffle):
        epoch = shuffle(self, rows, number)
        shuffles.append((rows, number, epoch.order))
        return epoch

    def mining(self, data, network, mine=Finetuning._mine):
        mine(self, data, network)
        minings.append((data.labels.indices, np.array(network.encoder.mined.get_value().negatives)))

    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Feeder, "shuffle", recording)
        patch.setattr(Finetuning, "_mine", mining)
        return run(train, f"{RUN} --out tuned")


def test_each_epoch_mines_two_new_wrong_labels_a_row(tuned, minings):
    assert len(minings) == 3
    for true, mined in minings:
        assert mined.shape == (len(true), 2) and (mined >= 0).all()
        assert (mined != true[:, None]).all() and (mined[:, 0] != mined[:, 1]).all()
    assert (minings[1][1] != minings[2][1]).mean() > 0.8


@pytest.fixture(scope="module")
def zero_shot(folder):
    with contextlib.chdir(folder):
        return run(
            train,
            "--label-text labels.csv --test test.jsonl --out zero --set encoder=tiny full_precision=true",
        )


def vectors_of(name, texts):
    pretrained = read_pretrained(name)
    return embed(Transformer.of(*pretrained[:2], None), tokenizer_of(pretrained).encode(texts)[0])


def test_fine_tuning_improves_the_encoder_and_the_ranker_joins_it(tuned, zero_shot):
    alone = run(evaluate, "tuned test.jsonl --set ranker=false")
    assert zero_shot["p@1"] + 20 < alone["p@1"] <= tuned["p@1"] and tuned["p@1"] > 95
    assert {"pretrained", "encoder_neighbours"} < jslide.load("tuned").rerankers[0].kinds
    without = run(evaluate, "tuned test.jsonl --set neighbours=0")
    assert without["p@1"] > 95 and without["ece@5"] < 3 and without["threshold"] != tuned["threshold"]
    lines = map(json.loads, Path("tuned/metrics.jsonl").read_text().splitlines())
    assert [line["epoch"] for line in lines if line.get("stage") == "encoder"] == [1, 2, 3]


def test_the_saved_model_is_whole(tuned, tmp_path, monkeypatch, words):
    shutil.copytree("tuned", tmp_path / "copy")
    shutil.copy("test.jsonl", tmp_path)
    monkeypatch.chdir(tmp_path)  # where there is no encoder of that name
    assert run(evaluate, "copy test.jsonl")["p@1"] == tuned["p@1"]
    model = pickle.loads(pickle.dumps(jslide.load("copy")))
    ids = model.predict([words[7], " ", "unheard"], 1)[0][:, 0]
    assert model.label_names[ids[0]] == "t7" and ids[1] == -1 and ids[2] >= 0
    assert run(predict, "copy test.jsonl --precision 0.9")[0].startswith("t")
    with pytest.raises(jslide.DataError, match="takes texts"):
        model.predict(np.ones((1, model.schema.features)))


def test_a_zero_shot_model_ranks_by_the_encoder_s_cosine(zero_shot, words):
    model, texts = jslide.load("zero"), ["bam dot", "gip kit lap"]
    cosines = vectors_of("tiny", texts) @ vectors_of("tiny", words[:LABELS]).T
    np.testing.assert_array_equal(model.predict(texts)[0], np.argsort(-cosines)[:, :5])
    assert not model.is_calibrated
    with pytest.raises(jslide.ConfigError, match="not calibrated"):
        run(predict, "zero test.jsonl --precision 0.9")


def test_synonyms_alone_teach_an_encoder_that_reads_past_its_cut_off(words):
    synonyms = [f"{words[n + 40]} {words[n + 80]}" for n in range(40)]
    rows = (f"t{n},{words[n]},{synonym}\n" for n, synonym in enumerate(synonyms))
    Path("synonyms.csv").write_text("label,text,synonyms\n" + "".join(rows))
    run(train, "--label-text synonyms.csv --out synonyms --set encoder=tiny encoder_learning_rate=0.003")
    model, alone = jslide.load("synonyms"), jslide.load("synonyms", ranker=False)
    assert (alone.predict(synonyms, 1)[0][:, 0] == np.arange(40)).mean() > 0.9
    # In this order they are no phrase. The encoder's own 16 tokens end before them.
    texts = [f"{words[170]} " * 24 + f"{words[n + 80]} {words[n + 40]}" for n in range(40)]
    found, cut = (
        (each.predict(texts, 5)[0] == np.arange(40)[:, None]).any(axis=1) for each in (model, alone)
    )
    assert found.mean() > cut.mean() + 0.15
    explanation = model.explain([texts[3] + " " + synonyms[3]], [[3]])[0][0]
    assert explanation.phrases == [synonyms[3]] and words[43] in explanation.encoder_passage


def test_the_exported_encoder_is_the_tuned_one(tuned, words):
    run(export, "tuned exported --encoder --onnx")
    exported = vectors_of("exported", words[:4])
    for backend, rounding in (("xla", 1e-5), ("auto", 5e-3)):  # ONNX Runtime rounds the activations too
        hidden = jslide.load("tuned", ranker=False, backend=backend).encode(words[:4])
        np.testing.assert_allclose(exported, hidden / np.linalg.norm(hidden[0]), atol=rounding)
    assert np.abs(exported - vectors_of("tiny", words[:4])).max() > 0.01
    ids = tokenizer_of(read_pretrained("exported")).encode(words[:4])[0].indices.reshape(4, -1).astype(int)
    session = onnxruntime.InferenceSession("exported/model.onnx")
    (found,) = session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})
    np.testing.assert_allclose(found, exported, atol=1e-5)


def write_new_rows(words):
    """Of one new label, and one old."""
    rows = (
        {"text": f"{words[n % 2 - 1]} {words[151 + n % 20]}", "labels": [("new", "t0")[n % 2]]}
        for n in range(40)
    )
    Path("new.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_retraining_keeps_the_encoder_and_its_labels_texts(tuned, words, tmp_path, monkeypatch, caplog):
    shutil.copytree("tuned", tmp_path / "tuned")
    shutil.copy("test.jsonl", tmp_path)
    monkeypatch.chdir(tmp_path)  # where there is no encoder of that name
    write_new_rows(words)
    line = "--train new.jsonl --init-from tuned --out again --set finetune=false ranker=false"
    run(train, line)
    assert "kept rows have no text" in caplog.text
    assert run(evaluate, "again new.jsonl")["p@1"] > 90
    before = run(evaluate, "tuned test.jsonl --set ranker=false")["p@1"]
    assert run(evaluate, "again test.jsonl")["p@1"] > before - 10
    model = jslide.load("again").relabel({"added": words[5]}, ["t1"])
    texts = [words[int(name[1:])] if name[0] == "t" else "" for name in model.label_names[:-1]] + [words[5]]
    wanted = tokenizer_of(model.components["pretrained"].pretrained()).encode(texts)[0]
    kept = model.components["pretrained"].label_tokens
    np.testing.assert_equal((kept.offsets, kept.ids), (wanted.indptr, wanted.indices))


def test_a_retrained_encoder_learns_new_labels_and_keeps_the_old(tuned, words):
    write_new_rows(words)
    settings = "epochs=20 learning_rate=0.03 encoder_learning_rate=0.001 batch_size=20"
    run(train, f"--train new.jsonl --init-from tuned --out again --set {settings}")
    old, new = (jslide.load(name).components["pretrained"] for name in ("tuned", "again"))
    assert (old.weights["up_kernel"] != new.weights["up_kernel"]).any()
    assert "pretrained" in jslide.load("again").rerankers[0].kinds
    for flags in ("", "--set ranker=false"):
        assert run(evaluate, f"again new.jsonl {flags}")["p@1"] > 90
        before, after = (run(evaluate, f"{name} test.jsonl {flags}")["p@1"] for name in ("tuned", "again"))
        assert after > before - 10


def test_an_encoder_joins_a_sparse_base_model_only_with_validation_rows(tuned):
    settings = "--set hidden=16 epochs=3 batch_size=16 learning_rate=0.03"
    run(train, f"--train test.jsonl --out sparse {settings}")
    line = f"--train test.jsonl --init-from sparse --out joined {settings} encoder=tiny finetune=false"
    with pytest.raises(jslide.ConfigError, match="as --valid"):
        run(train, line)
    run(train, f"{line} --valid train.jsonl")
    assert {"network", "pretrained"} <= jslide.load("joined").rerankers[0].kinds


@pytest.mark.parametrize("architecture", ["mpnet", "modernbert"])
def test_every_weight_of_a_newer_architecture_is_tuned(make_encoder, words, tmp_path, architecture):
    X, y = [" ".join([words[n % 4], *words[n + 4 : n + 8]]) for n in range(16)], ["w", "x", "y", "z"] * 4
    settings = {"full_precision": True, "encoder_learning_rate": 0.003}
    classifier = jslide.SlideClassifier(encoder=make_encoder(tmp_path, architecture), settings=settings)
    assert classifier.fit(X, y).predict(X).tolist() == y
    tuned = classifier.model_.components["pretrained"].pretrained().weights
    assert all((tuned[name] != array).any() for name, array in read_pretrained(tmp_path).weights.items())


def test_a_run_that_is_stopped_in_each_stage_resumes_to_the_same_model(tuned, monkeypatch):
    stages = []
    for steps in (50, 90, None):
        left = iter(range(steps or 1 << 30, -1, -1))
        monkeypatch.setattr(pauses.Pauses, "is_due", lambda self, left=left: not next(left))
        monkeypatch.setattr(pauses.Pauses, "decide", lambda self: (True, True))
        with pytest.raises(KeyboardInterrupt) if steps else contextlib.nullcontext():
            run(train, f"{RUN} --out stopped --resume")
        stages += [(path / "encoder.npz").exists() for path in Path("stopped").glob("checkpoints/*")]
    assert stages == [False, True]
    np.testing.assert_equal(*(stored.arrays_of(jslide.load(name)) for name in ("tuned", "stopped")))


def test_each_epoch_feeds_new_groups_of_rows_side_by_side(tuned, shuffles):
    epochs = {number: (rows, order) for rows, number, order in shuffles if rows.ndim == 2}
    for groups, order in (epochs[number] for number in range(3)):
        places = np.argsort(order)
        assert sorted(order) == list(range(len(order)))
        assert (np.diff(places[groups[:-1]]) == 1).all()
    assert (epochs[0][0] != epochs[1][0]).mean() > 0.9


def test_two_devices_split_the_batch_and_learn_as_much(tuned):
    result = run(train, f"{RUN} devices=2 ranker=false --out split")
    assert result["p@1"] > run(evaluate, "tuned test.jsonl --set ranker=false")["p@1"] - 10
    assert run(evaluate, "split test.jsonl")["p@1"] == result["p@1"]
    # JAX does not round a layer's inputs to 8 bits, as ONNX Runtime does.
    assert run(evaluate, "split test.jsonl --devices 2")["p@1"] == pytest.approx(result["p@1"], abs=1)


@pytest.mark.parametrize("finetune", [False, True])
def test_the_estimator_learns_from_few_rows_with_no_label_text(folder, words, caplog, finetune):
    caplog.set_level("INFO", "jslide")
    X, y = [f"{words[n % 4]} {words[n + 4]}" for n in range(16)], ["w", "x", "y", "z"] * 4
    settings = {"finetune": finetune, "full_precision": True}
    classifier = jslide.SlideClassifier(encoder=folder / "tiny", settings=settings).fit(X, y)
    assert classifier.predict(words[:4]).tolist() == y[:4]
    assert (
        read_pretrained("tiny").weights["up_kernel"]
        != classifier.model_.components["pretrained"].weights["up_kernel"]
    ).any() == finetune
    assert (
        "On this CPU, the encoder will take about" in caplog.text and "cuts 0.0% of the rows" in caplog.text
    )


def test_the_batch_is_halved_until_it_fits(monkeypatch):
    from jslide.components.pretrained.plan import EncoderPlan
    from jslide.config import Config
    from jslide.data.sources import read_training

    config = Config(encoder="tiny", batch_size=256)
    data = read_training("train.jsonl", config)[0]
    needed = EncoderPlan.of(config, data, np.arange(800))._needed_bytes()
    monkeypatch.setattr("jslide.loop.memory.free_bytes", lambda *_: needed - 1)
    assert EncoderPlan.of(config, data, np.arange(800)).batch_size == 128
    with pytest.raises(jslide.ConfigError, match="Lower encoder_batch_size"):
        EncoderPlan.of(Config(encoder="tiny", encoder_batch_size=256), data, np.arange(800))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--set encoder=tiny", "needs --label-text"),
        ("--train ids.txt --set encoder=tiny", "rows are numbered features"),
        ("--train train.jsonl --init-from tuned --set encoder=other", 'tuned has "tiny"'),
        ("--label-text labels.csv --init-from tuned --set encoder=tiny", "needs --train"),
        ("--train train.jsonl --set encoder=./missing/folder", "is no folder"),
    ],
)
def test_what_an_encoder_cannot_do_is_refused(tuned, line, message):
    Path("ids.txt").write_text("0 0:1\n1 1:1\n")
    with pytest.raises(jslide.ConfigError, match=message):
        run(train, f"--out refused {line}")


@pytest.mark.parametrize("ranker", [True, False])
def test_a_model_with_an_encoder_is_compacted_relabelled_and_explained(tuned, words, ranker):
    run(export, "tuned small --compact --overwrite")
    model = jslide.load("small", ranker=ranker).relabel({"new": words[1]}, ["t1"], {"t2": "t3"})
    names, ids = model.label_names, model.predict(words[:16], 1, only=["new", "t3", "t4"])[0]
    assert [names[i] for i in ids[1:5, 0]] == ["new", "t3", "t3", "t4"]
    if ranker:
        assert model.explain(words[:16], ids)[1][0].matched == [words[1]]
    else:
        with pytest.raises(jslide.ConfigError, match="only a pretrained encoder"):
            model.explain(words[:1])
