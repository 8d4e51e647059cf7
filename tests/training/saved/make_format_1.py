"""How format-1/ was made: python tests/training/saved/make_format_1.py

Once a release has written this format, that folder must never be made again. It stands for users' runs.
"""

import contextlib
import dataclasses
import json
import shutil
import tempfile
from pathlib import Path

from jslide.config import Config
from jslide.data.schema import Schema
from jslide.data.synthetic import make_synthetic, write_xmc
from jslide.training.loop import Job, train
from jslide.training.progress import Progress
from jslide.training.report import Report

GIVEN = {"hidden": [8], "batch_size": 23, "epochs": 4, "learning_rate": 0.03, "active_labels": 160}


class SecondEpoch(Report):
    has_ended = False

    def epoch(self, progress: Progress) -> None:
        self.has_ended = progress.epoch >= 2


if __name__ == "__main__":
    out = Path(tempfile.mkdtemp())  # Orbax notes the path in what it writes
    data, valid = make_synthetic(251, 67, 211), make_synthetic(40, 67, 211, seed=1)
    write_xmc(data, out / "train.txt")
    write_xmc(valid, out / "valid.txt")
    job, report = Job(Config.from_settings(GIVEN), data, Schema(67, 211), valid), SecondEpoch()
    losses = [line["loss"] for line in train(job)[1].history]
    (out / "run.json").write_text(json.dumps([GIVEN, losses]) + "\n")
    with contextlib.suppress(KeyboardInterrupt):
        train(dataclasses.replace(job, out=out, should_stop=lambda: report.has_ended), report)
    shutil.rmtree(kept := Path(__file__).with_name("format-1"), ignore_errors=True)
    shutil.move(out, kept)
