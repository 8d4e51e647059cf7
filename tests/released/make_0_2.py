"""How 0.2/ was made. It runs only on the code of that release, commit 02923e2, and must never run again.

The folder stands for what users of 0.2 hold. All of its data is synthetic.
"""

import contextlib
import json
import pickle
import runpy
import shutil
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import jslide
from jslide import export, train
from jslide.saved.manifest import read_manifest, write_manifest
from jslide.training.loop import Loop
from jslide.training.pauses import Pauses

ENCODERS = runpy.run_path(str(Path(__file__).parents[1] / "encoders" / "conftest.py"))
WORDS, LABELS = ENCODERS["WORDS"], 60
TEXTS = [f"{WORDS[n]} {WORDS[LABELS + 2 * n]} {WORDS[3 * n + 1]}" for n in range(6)]
RUN = "--train rows.csv --label-text labels.csv --set cache=false hidden=8 epochs=3 learning_rate=0.03"
RUN += " batch_size=32 ranker_rows=200 neighbours=5"


def write_rows():
    rng, lines = np.random.default_rng(0), ["text,labels"]
    for _ in range(560):
        topics = np.unique(rng.integers(LABELS - 2, size=2))
        words = [WORDS[rng.choice([topic, LABELS + topic])] for topic in topics] + list(rng.choice(WORDS, 2))
        lines.append(f'{" ".join(words)},"{",".join(f"t{topic}" for topic in topics)}"')
    Path("rows.csv").write_text("\n".join([*lines, "solitary words,t1\n"]))
    Path("labels.csv").write_text("label,text\n" + "".join(f"t{n},{WORDS[n]} thing\n" for n in range(LABELS)))


def answers(model):
    ids, scores = model.predict(TEXTS, LABELS - 2)
    return {"ids": ids, "scores": scores, "probabilities": model.probabilities(TEXTS)}


def stop(out, more, when):
    """After the first step of the pass that follows the one in which `when` holds."""

    def end_epoch(loop, loss, original=Loop._end_epoch):
        original(loop, loss)
        if when(loop):
            stack.enter_context(mock.patch.object(Pauses, "is_due", return_value=True))
            stack.enter_context(mock.patch.object(Pauses, "decide", return_value=(True, True)))

    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        stack.enter_context(mock.patch.object(Loop, "_end_epoch", end_epoch))
        train.main([*RUN.split(), *more, "--out", out])
    home = Path(out, "checkpoints", "1")
    facts = read_manifest(home / "facts.json", 2)
    (home / "arrays/commit_success.txt").write_text("")  # Orbax puts the folder's whole path there
    facts["files"]["arrays/commit_success.txt"] = 0
    write_manifest(home / "facts.json", facts)


def models(expected):
    train.main([*RUN.split(), "--out", "model"])
    Path("model/training.png").unlink()
    for name, options in {
        "whole": {},
        "no neighbours": {"neighbours": 0},
        "no ranker": {"ranker": False},
    }.items():
        expected[name] = answers(jslide.load("model", **options))
    expected["threshold"] = jslide.load("model").threshold_for(0.6)
    export.main(["model", "compact", "--compact"])
    expected["compact"] = answers(compact := jslide.load("compact"))
    Path("compact.pickle").write_bytes(pickle.dumps(compact))
    stop("stopped-in-fold", [], lambda loop: loop.progress.fold == 0)
    ENCODERS["write_encoder"](Path("tiny"), layers=1)
    stop("stopped-after-encoder", ["encoder=tiny"], lambda loop: loop.task.carried)


def classifier(expected):
    table = {"text": TEXTS * 4, "brand": ["a", "b", "c"] * 8, "price": list(range(24))}
    settings = {"category_columns": ["brand"], "numeric_columns": ["price"]}
    fitted = jslide.SlideClassifier(hidden=8, epochs=12, settings=settings).fit(table, list("uvwxyz") * 4)
    Path("classifier.pickle").write_bytes(pickle.dumps(fitted))
    expected["classifier"] = {"table": table, "probabilities": fitted.predict_proba(table)}


def head(expected):
    hidden, targets = np.sin(np.arange(48, dtype=np.float32)).reshape(6, 8), np.arange(6) * 7
    sampler = jslide.SharedSampler(50, 16, tables=2, bucket_capacity=8)
    head = jslide.SampledHead(50, 8, jslide.RowAdam(0.05), rngs=jax.random.key(0), sampler=sampler)
    head.update(head.loss(hidden, targets)[1])
    Path("head.pickle").write_bytes(pickle.dumps(head))
    head.update(head.loss(hidden, targets)[1])
    expected["head"] = head.table.weights[...]


if __name__ == "__main__":
    Path("0.2").mkdir()
    with contextlib.chdir("0.2"):
        write_rows()
        expected = {"texts": TEXTS}
        for make in (models, classifier, head):
            make(expected)
        for made in ("compact", "tiny"):
            shutil.rmtree(made)
        Path("expected.json").write_text(json.dumps(expected, default=lambda array: array.tolist()) + "\n")
