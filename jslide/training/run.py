"""A whole run on files that have been read: train, score, and fill the output folder."""

from __future__ import annotations

import dataclasses
import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy.sparse import csr_matrix

from jslide.config.keys import KEYS
from jslide.data.dataset import take_rows
from jslide.data.schema import Schema
from jslide.errors import ConfigError, InputError
from jslide.inference.metrics import evaluate
from jslide.inference.model import Model, from_saved
from jslide.inference.neighbours import kept_rows
from jslide.io.atomic import write_file
from jslide.io.matrices import column_counts
from jslide.saved import run_folder
from jslide.saved.folder import has_model
from jslide.saved.parts import Saved
from jslide.training import picture
from jslide.training.job import Job
from jslide.training.pauses import stop_requests
from jslide.training.progress import Progress
from jslide.training.report import Report
from jslide.training.resuming import describe_data, inherit_settings
from jslide.training.stages import train

logger = logging.getLogger("jslide")

_SCORED_ROWS = 10_000  # of the training set, when there is nothing else to score


def run(job: Job, exclude: csr_matrix | None) -> dict[str, Any]:
    """The final metrics, what they were scored on, and the seconds of each stage."""
    assert job.out
    with stop_requests() as should_stop:
        model, progress = train(dataclasses.replace(job, should_stop=should_stop), Report(job.out))
        began = time.perf_counter()
        with ThreadPoolExecutor(2) as pool:
            saving = pool.submit(_save, model, job.out)
            if jax.process_index() == 0 and progress.history:
                pool.submit(_draw, progress, model, job.out / run_folder.PICTURE, saving)
            if jax.process_count() > 1:  # every process must start its programs in the same order
                saving.result()
            result = _score(model, job, exclude, progress)
            scored = time.perf_counter()
            saving.result()
    if jax.process_index() == 0:
        run_folder.remove_checkpoints(job.out)
    logger.info(f"Saved the model in {job.out}.")
    last = progress.history[-1] if progress.history else {"epoch": 0}
    if "trimmed_negatives" in last:
        result["trimmed_negatives"] = last["trimmed_negatives"]
    seconds = {**progress.seconds, "test": scored - began, "save": time.perf_counter() - scored}
    return (
        result | {"epochs": last["epoch"]} | {f"{part}_seconds": round(s, 3) for part, s in seconds.items()}
    )


def rescore(job: Job, saved: Saved, exclude: csr_matrix | None) -> dict[str, Any]:
    """For resuming a run that had finished."""
    assert job.out
    model = from_saved(saved)
    _, changes = inherit_settings(job.config, model.settings, unset=KEYS)
    counts = column_counts(job.data.labels)
    if trained_on := saved.part("sources"):
        is_same = trained_on.config == job.sources
    elif job.earlier:  # rehearsed rows were counted too
        is_same = counts.shape == model.label_counts.shape and bool((counts <= model.label_counts).all())
    elif kept := kept_rows(saved):
        is_text = job.schema.featurizer is not None
        is_same = describe_data(kept, is_text) == describe_data(job.data, is_text)
    else:
        is_same = np.array_equal(counts, model.label_counts)
    if not (is_same and _names(model.schema) == _names(job.schema)):
        changes.insert(0, "other training data")
    if changes:
        raise ConfigError(
            f"the run in {job.out} has finished, with {'; '.join(changes)}. "
            "To train it further, use --init-from and another --out."
        )
    logger.info(f"The run in {job.out} has finished already.")
    return _score(model, job, exclude, None)


def _names(schema: Schema) -> tuple[list[str], list[str]]:
    return list(schema.label_names or ()), list(schema.featurizer.vocabulary if schema.featurizer else ())


def _score(model: Model, job: Job, exclude: csr_matrix | None, progress: Progress | None) -> dict[str, Any]:
    if job.test:
        return {**evaluate(model, job.test, exclude=exclude), "scored": "test"}
    if job.valid:
        return {**evaluate(model, job.valid), "scored": "validation"}
    if progress and progress.best_epoch:
        line = progress.history[progress.best_epoch - 1]
        scores = {
            key.removeprefix("valid_"): value for key, value in line.items() if key.startswith("valid_")
        }
        return {**scores, "scored": "validation rows held out of the training file"}
    if not model.training_rows:
        return {"scored": "nothing"}
    rows = np.random.default_rng(0).permutation(job.data.labels.shape[0])[:_SCORED_ROWS]
    logger.warning(
        "With no --test, the scores are of training rows. They overstate the accuracy on new ones."
    )
    return {**evaluate(model, take_rows(job.data, rows)), "scored": "training rows"}


def _save(model: Model, out: Path) -> None:
    replaces = has_model(out)
    model.save(out, overwrite=True)
    if replaces and jax.process_index() == 0:
        run_folder.replace_records(out)


def _draw(progress: Progress, model: Model, path: Path, saving: Future[None]) -> None:
    try:
        png = picture.draw(progress.history, model.precision_curve)
        if not saving.exception():
            write_file(path, [png])
    except (OSError, InputError) as error:  # never worth a finished run
        logger.warning(f"Cannot draw {path}: {error}")
