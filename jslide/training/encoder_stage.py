"""The place of a pretrained encoder in a run: it comes first, and later checkpoints keep what it gave."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from jslide.config import Config
from jslide.data.dataset import take_rows
from jslide.errors import ConfigError
from jslide.training.checkpoints import read_carried
from jslide.training.encoder_plan import EncoderPlan
from jslide.training.finetuning import Finetuning, Tuned
from jslide.training.folds import LEAST_ROWS, Fold
from jslide.training.job import Job, examples_of
from jslide.training.progress import Progress
from jslide.training.report import ENCODER_MARK, Report

_VALID_ROWS = 1000  # of those held out for the ranker


def plan_encoder(job: Job, config: Config, folds: Sequence[Fold]) -> EncoderPlan:
    if job.data.texts is None:
        raise ConfigError(
            "a pretrained encoder reads text, but the rows are numbered features. Leave it unset."
        )
    if not folds and (columns := list(job.schema.options.fields)):
        raise ConfigError(
            f"with no ranker the encoder is all that predicts, and it cannot read {columns}. Leave those "
            f"columns out, or train with a ranker, which takes {LEAST_ROWS} labelled rows."
        )
    return EncoderPlan.of(config, job.data, folds[0].rows if folds else np.arange(len(job.data.texts)))


def tune_encoder(job: Job, plan: EncoderPlan, config: Config, folds: Sequence[Fold], report: Report) -> Tuned:
    """`config` is the whole run's, as it is to be recorded."""
    began, tuning, own_report = time.perf_counter(), Finetuning(plan), report.for_encoder(config)
    if job.out and (finished := job.recorded.get("encoder")):
        arrays, progress = read_carried(job.out), Progress(**finished)
    elif config.finetune:
        held = job.valid or (take_rows(job.data, folds[0].held[:_VALID_ROWS]) if folds else None)
        valid = tuning.with_tokens(examples_of(held, config, job.schema), held) if held else None
        examples = examples_of(job.data, config, job.schema, job.row_weights)
        options = job.task_options(settings=config.settings(), encoder=None)
        arrays, progress = tuning.train(examples, valid, own_report, began, options)
    else:
        with own_report.training(config, progress := Progress(0, 0)):
            arrays = tuning.frozen()
        progress.seconds["train"] = time.perf_counter() - began
    report.earlier = [ENCODER_MARK | line for line in progress.history]
    return tuning.finish(arrays, progress, embeds_rows=bool(folds))


def options_after(job: Job, tuned: Tuned) -> dict[str, Any]:
    """For the sparse network's `Task`. It resumes only from a checkpoint of its own."""
    options = job.task_options(encoder=dataclasses.asdict(tuned.progress))
    return options | {"resume": bool(job.recorded.get("encoder")), "carried": tuned.arrays}
