"""How the models and the checkpoint of format 2 were made, in an empty folder. The data is synthetic.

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
from jslide.data.label_text import with_meanings
from jslide.data.schema import Schema
from jslide.data.sources import read_training
from jslide.data.synthetic import make_synthetic, write_xmc
from jslide.inference import compaction
from jslide.inference.model import from_saved
from jslide.saved.folder import read_model
from jslide.training.job import Job
from jslide.training.progress import Progress
from jslide.training.report import Report
from jslide.training.stages import train

TESTS = Path(__file__).parents[2]
GIVEN = {"hidden": [8], "batch_size": 23, "epochs": 4, "learning_rate": 0.03, "active_labels": 160}
TEXTS = ["Red apple", "green tea, green pear", "tea"]


class SecondEpoch(Report):
    has_ended = False

    def epoch(self, progress: Progress) -> None:
        self.has_ended = progress.epoch >= 2


def checkpoint(out):
    out.mkdir()
    data, valid = make_synthetic(251, 67, 211), make_synthetic(40, 67, 211, seed=1)
    write_xmc(data, out / "train.txt")
    write_xmc(valid, out / "valid.txt")
    job, report = Job(Config.from_settings(GIVEN), data, Schema(67, 211), valid), SecondEpoch()
    losses = [line["loss"] for line in train(job)[1].history]
    (out / "run.json").write_text(json.dumps([GIVEN, losses]) + "\n")
    with contextlib.suppress(KeyboardInterrupt):
        train(dataclasses.replace(job, out=out, should_stop=lambda: report.has_ended), report)
    shutil.move(out, TESTS / "training" / "saved" / "format-2")


def model(out):
    kinds = ["red apple", "green pear", "green tea", "black tea"]
    rows = (
        f"{kinds[n % 4]} {kinds[n % 3]} no{n % 7},{kinds[n % 4]}|{kinds[n % 3]}|shop\n" for n in range(600)
    )
    Path("rows.csv").write_text("text,labels\n" + "".join(rows))
    config = Config(
        hidden=(4, 3),
        output_bias=True,
        weights_dtype="bfloat16",
        label_separator="|",
        epochs=5,
        ranker_rows=100,
        neighbours=5,
    )
    trained, _ = train(Job(config, *with_meanings(*read_training("rows.csv", config), "auto")))
    assert trained.is_calibrated
    save(trained, out, TEXTS)


def compact(source, out):
    with mock.patch.object(compaction, "_INDEXED_LABELS", 1):  # so that it has the labels' buckets too
        save(from_saved(compaction.compacted(read_model(source))), out, TEXTS)


def encoder(out):
    helpers = runpy.run_path(TESTS / "encoders" / "conftest.py")
    words = helpers["WORDS"]
    helpers["write_encoder"](Path("tiny"), layers=1)
    rows = (f"{words[n % 7]} {words[7 + n % 11]} {words[n % 5]},{words[n % 7]}\n" for n in range(600))
    Path("words.csv").write_text("text,labels\n" + "".join(rows))
    config = Config(encoder="tiny", hidden=(4,), epochs=2, ranker_rows=100, neighbours=5, subwords=False)
    trained, _ = train(Job(config, *with_meanings(*read_training("words.csv", config), "auto")))
    assert trained.is_calibrated
    save(trained, out, [f"{words[n]} {words[8]} {words[n + 1]}" for n in range(3)])


def save(trained, out, texts):
    trained.save(out)
    ids, scores = trained.predict(texts, k=5)
    labels = [[trained.label_names[i] for i in row] for row in ids]
    expected = {"texts": texts, "labels": labels, "scores": scores.tolist()}
    out.with_suffix(".json").write_text(json.dumps(expected) + "\n")
    (out / ".save.lock").unlink(missing_ok=True)


if __name__ == "__main__":
    checkpoint(Path("run"))
    model(whole := Path(__file__).with_name("format-2"))
    compact(whole, whole.with_name("format-2-compact"))
    encoder(whole.with_name("format-2-encoder"))
