"""What the train command makes of a run: a filled output folder, and the final metrics."""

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

from jslide.components.neighbours.neighbours import Neighbours
from jslide.config.keys import KEYS
from jslide.data.schema import Schema
from jslide.errors import ConfigError, InputError
from jslide.io.atomic import write_file
from jslide.io.matrices import column_counts
from jslide.loop import picture
from jslide.loop.pauses import stop_requests
from jslide.loop.progress import Progress
from jslide.loop.resuming import describe_data, inherit_settings
from jslide.model.evaluation import evaluate
from jslide.model.model import Model
from jslide.ops import processes
from jslide.storage import run_folder
from jslide.storage.folder import has_model
from jslide.training.run import Run, Trained

logger = logging.getLogger("jslide")

_HELD_OUT = "validation rows held out of the training file"
_SCORED_ROWS = 10_000  # of the training set, when there is nothing else to score


def train_and_save(run: Run, exclude: csr_matrix | None) -> dict[str, Any]:
    """The final metrics, what they were scored on, and the seconds of each stage."""
    assert run.out
    with stop_requests() as should_stop:
        model, progress = trained = dataclasses.replace(run, should_stop=should_stop).train()
        began, leads = time.perf_counter(), jax.process_index() == 0
        with ThreadPoolExecutor(2) as pool:
            saving = pool.submit(_save, model, run.out) if leads else pool.submit(lambda: None)
            if leads and progress.history:
                pool.submit(_draw, progress, model, run.out / run_folder.PICTURE, saving)
            result = _score(trained, run, exclude)
            scored = time.perf_counter()
            if processes.gather(saving.exception() is not None).any():
                raise saving.exception() or InputError("the first process could not save the model.")
    if leads:
        run_folder.remove_checkpoints(run.out)
    logger.info(f"Saved the model in {run.out}.")
    last = progress.history[-1] if progress.history else {"epoch": 0}
    if "trimmed_negatives" in last:
        result["trimmed_negatives"] = last["trimmed_negatives"]
    seconds = {**progress.seconds, "test": scored - began, "save": time.perf_counter() - scored}
    return (
        result | {"epochs": last["epoch"]} | {f"{part}_seconds": round(s, 3) for part, s in seconds.items()}
    )


def rescore(run: Run, model: Model, exclude: csr_matrix | None) -> dict[str, Any]:
    """For resuming a run that had finished."""
    assert run.out
    _, changes = inherit_settings(run.config, model.settings, unset=KEYS)
    counts = column_counts(run.data.labels)
    if model.sources:
        is_same = model.sources == run.sources
    elif run.base:  # replayed rows were counted too
        is_same = counts.shape == model.label_counts.shape and bool((counts <= model.label_counts).all())
    elif isinstance(kept := model.components.get("neighbours"), Neighbours):
        is_text = run.schema.featurizer is not None
        is_same = describe_data(kept.dataset(model.schema), is_text) == describe_data(run.data, is_text)
    else:
        is_same = np.array_equal(counts, model.label_counts)
    if not (is_same and _names(model.schema) == _names(run.schema)):
        changes.insert(0, "other training data")
    if changes:
        raise ConfigError(
            f"the run in {run.out} has finished, with {'; '.join(changes)}. "
            "To train it further, use --init-from and another --out."
        )
    logger.info(f"The run in {run.out} has finished already.")
    return _score(Trained(model, Progress(0, 0)), run, exclude)


def _names(schema: Schema) -> tuple[list[str], list[str]]:
    return list(schema.label_names or ()), list(schema.featurizer.vocabulary if schema.featurizer else ())


def _score(trained: Trained, run: Run, exclude: csr_matrix | None) -> dict[str, Any]:
    (model, progress), held_out = trained, trained.model.held_out_metrics
    if run.test:
        return {**evaluate(model, run.test, exclude=exclude), "scored": "test"}
    if run.valid:
        return {**(held_out or evaluate(model, run.valid)), "scored": "validation"}
    if held_out:
        return {**held_out, "scored": _HELD_OUT}
    if progress.best_epoch:
        line = progress.history[progress.best_epoch - 1]
        scores = {
            key.removeprefix("valid_"): value for key, value in line.items() if key.startswith("valid_")
        }
        return {**scores, "scored": _HELD_OUT}
    if not model.training_rows:
        return {"scored": "nothing"}
    rows = np.random.default_rng(0).permutation(run.data.labels.shape[0])[:_SCORED_ROWS]
    logger.warning(
        "With no --test, the scores are of training rows. They overstate the accuracy on new ones."
    )
    return {**evaluate(model, run.data.take(rows)), "scored": "training rows"}


def _save(model: Model, out: Path) -> None:
    replaces = has_model(out)
    model.save(out, overwrite=True)
    if replaces:
        run_folder.replace_records(out)


def _draw(progress: Progress, model: Model, path: Path, saving: Future[None]) -> None:
    try:
        png = picture.draw(progress.history, model.precision_curve)
        if not saving.exception():
            write_file(path, [png])
    except (OSError, InputError) as error:  # never worth a finished run
        logger.warning(f"Cannot draw {path}: {error}")
