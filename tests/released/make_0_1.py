"""How 0.1/ was made. It runs only on the code of that release, commit cf93750, and must never run again.

The folder stands for what users of 0.1 hold. All of its data is synthetic.
"""

import contextlib
import json
import pickle
import shutil
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx

import jslide
from jslide import train
from jslide.training.pauses import Pauses

TOPICS = [
    "C++ C# compiler",
    "ISPARTA İstanbul",
    "green tea leaves",
    "clay cups",
    "chess board",
    "text editor",
]
TEXTS = ["c++ compiler word3", "Green tea", "chess editor word7 word8", "istanbul"]
RUNS = {
    "plain": "hidden=[8] epochs=6 batch_size=16 learning_rate=0.03 dropout=0 ngrams=2",
    "deep": "hidden=[8,6] epochs=6 batch_size=16 learning_rate=0.01 dropout=0 activation=relu head=dot "
    "output_bias=true init_scale=0.3 b1=0.9 second_moment=row weights_dtype=bfloat16 neighbours=0",
}


def write_rows():
    rng, lines = np.random.default_rng(0), ["text,labels"]
    for row in range(96):
        topics = sorted({row % 6, rng.integers(6)})
        words = [TOPICS[topic] for topic in topics] + [f"word{rng.integers(12)}"]
        lines.append(f'{" ".join(words)},"{",".join(f"tag{topic}" for topic in topics)}"')
    Path("rows.csv").write_text("\n".join(lines) + "\n", "utf-8")


def answers(model):
    ids, scores = model.predict(TEXTS, 3)
    return {"ids": ids, "scores": scores, "probabilities": model.probabilities(TEXTS)}


def runs(expected):
    for name, settings in RUNS.items():
        command = ["--train", "rows.csv", "--set", "cache=false", *settings.split()]
        train.main([*command, "--out", f"{name}-model"])
        lines = Path(f"{name}-model/metrics.jsonl").read_text().splitlines()
        expected[name] = answers(jslide.load(f"{name}-model"))
        expected[name]["losses"] = [json.loads(line)["loss"] for line in lines]
        for record in ("metrics.jsonl", "training.png"):
            Path(f"{name}-model", record).unlink()
        with (
            mock.patch.object(Pauses, "is_due", side_effect=[False] * 14 + [True]),
            mock.patch.object(Pauses, "decide", return_value=(True, True)),
            contextlib.suppress(KeyboardInterrupt),
        ):
            train.main([*command, "--out", f"{name}-stopped"])
    Path("model.pickle").write_bytes(pickle.dumps(jslide.load("plain-model")))


def classifier(expected):
    rows = np.arange(48) % 12
    tags = [[f"tag{i}", f"tag{(i + 1) % 12}"] for i in rows]
    fitted = jslide.SlideClassifier(hidden=8, epochs=12, learning_rate=0.02, threshold=0.2)
    fitted.fit(np.eye(12)[rows], tags)
    Path("classifier.pickle").write_bytes(pickle.dumps(fitted))
    expected["classifier"] = {
        "labels": fitted.predict(np.eye(12)),
        "probabilities": fitted.predict_proba(np.eye(12)),
    }


def heads(expected):
    hidden, targets = np.sin(np.arange(48, dtype=np.float32)).reshape(6, 8), np.arange(6) * 7
    samplers = {
        "shared": jslide.SharedSampler(50, 16, tables=2, bucket_capacity=8),
        "unigram": jslide.UnigramSampler(1000 / np.arange(1, 51) ** 2, 16),
    }
    for name, sampler in samplers.items():
        adam = jslide.RowAdam(0.05)
        head = jslide.SampledHead(50, 8, adam, rngs=jax.random.key(0), sampler=sampler, use_bias=True)
        for _ in range(3):
            head.update(head.loss(hidden, targets)[1])
        head.rebuild()
        with ocp.StandardCheckpointer() as saver:
            saver.save(Path(f"head-{name}").absolute(), nnx.state(head))
        Path(f"head-{name}.pickle").write_bytes(pickle.dumps(head))
        before, (loss, update) = head.top_k(hidden, 3), head.loss(hidden, targets)
        head.update(update)
        expected[name] = {"ids": before[0], "logits": before[1], "loss": loss}
        expected[name]["weights_after_a_step"] = head.table.weights[...]


if __name__ == "__main__":
    shutil.rmtree(folder := Path("0.1"), ignore_errors=True)
    folder.mkdir()
    with contextlib.chdir(folder):
        write_rows()
        expected = {"texts": TEXTS}
        for make in (runs, classifier, heads):
            make(expected)
        Path("expected.json").write_text(json.dumps(expected, default=lambda array: array.tolist()) + "\n")
