"""How the models and the checkpoint of format 3 were made, in an empty folder. The data is synthetic.

Once a release has written a format, its fixtures must never be made again. They stand for users' files.
"""

import contextlib
import dataclasses
import json
import runpy
import shutil
from pathlib import Path
from unittest import mock

from jslide.config import Config
from jslide.data.schema import Schema
from jslide.data.sources import read_training
from jslide.data.synthetic import make_synthetic, write_xmc
from jslide.training.inputs import prepared
from jslide.training.run import Run

TESTS = Path(__file__).parents[2]
GIVEN = {"hidden": [8], "batch_size": 23, "epochs": 4, "learning_rate": 0.03, "active_labels": 160}


def checkpoint(out):
    out.mkdir()
    data, valid = make_synthetic(251, 67, 211), make_synthetic(40, 67, 211, seed=1)
    write_xmc(data, out / "train.txt")
    write_xmc(valid, out / "valid.txt")
    run = Run(Config.from_settings(GIVEN), data, Schema(67, 211), valid)
    losses = [line["loss"] for line in run.train().progress.history]
    (out / "run.json").write_text(json.dumps([GIVEN, losses]) + "\n")

    def after_two_epochs():
        return len((out / "metrics.jsonl").read_text().splitlines()) >= 2

    with contextlib.suppress(KeyboardInterrupt):
        dataclasses.replace(run, out=out, should_stop=after_two_epochs).train()
    shutil.move(out, TESTS / "training" / "saved" / "format-3")


def sparse_model(out):
    kinds = ["red apple", "green pear", "green tea", "black tea"]
    rows = (
        f"{kinds[n % 4]} {kinds[n % 3]} no{n % 7} at{n % 11},{kinds[n % 4]}|{kinds[n % 3]}|shop\n"
        for n in range(600)
    )
    config = Config(hidden=(4, 3), output_bias=True, label_separator="|", epochs=5, ranker_rows=100)
    with mock.patch("jslide.components.network.fit.LEAST_LABELS", 1):  # so that it has an index too
        save(config, rows, out, ["Red apple", "green tea, green pear", "tea"])


def encoder_model(out):
    helpers = runpy.run_path(TESTS / "encoders" / "conftest.py")
    words = helpers["WORDS"]
    helpers["write_encoder"](Path("tiny"), layers=1)
    rows = (f"{words[n % 7]} {words[7 + n % 11]} {words[n % 5]},{words[n % 7]}\n" for n in range(600))
    config = Config(encoder="tiny", hidden=(4,), epochs=2, ranker_rows=100, neighbours=5, subwords=False)
    save(config, rows, out, [f"{words[n]} {words[8]} {words[n + 1]}" for n in range(3)])


def save(config, rows, out, texts):
    Path("rows.csv").write_text("text,labels\n" + "".join(rows))
    model = Run(*prepared(config, *read_training("rows.csv", config), "auto", None)).train().model
    assert model.is_calibrated
    model.save(out)
    ids, scores = model.predict(texts, k=5)
    labels = [[model.label_names[i] for i in row] for row in ids]
    expected = {"texts": texts, "labels": labels, "scores": scores.tolist()}
    out.with_suffix(".json").write_text(json.dumps(expected) + "\n")
    for lock in out.glob(".*.lock"):
        lock.unlink()


if __name__ == "__main__":
    checkpoint(Path("run"))
    sparse_model(Path(__file__).with_name("format-3"))
    encoder_model(Path(__file__).with_name("format-3-encoder"))
