"""A whole run on files that have been read: train, score, and fill the output folder."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy.sparse import csr_matrix

from jslide.config.keys import KEYS
from jslide.data.dataset import take_rows
from jslide.errors import ConfigError
from jslide.inference.metrics import evaluate
from jslide.inference.model import Model, load
from jslide.inference.neighbours import kept_rows
from jslide.training import folder, picture
from jslide.training.loop import Job, train
from jslide.training.progress import Progress
from jslide.training.report import Report
from jslide.training.resuming import describe_data, inherit_settings

logger = logging.getLogger("jslide")

_SCORED_ROWS = 10_000  # of the training set, when there is nothing else to score
_ECHO_SECONDS = 0.5  # a wrapper such as `timeout` passes on a signal that the process has had already


def run(job: Job, exclude: csr_matrix | None) -> dict[str, Any]:
    """The final metrics, what they were scored on, and the seconds of each stage."""
    assert job.out
    with _stop_requests() as should_stop:
        work = dataclasses.replace(job, should_stop=should_stop, scored_next=job.test or job.valid)
        model, progress = train(work, Report(job.out))
        began = time.perf_counter()
        with ThreadPoolExecutor(2) as pool:
            saving = pool.submit(model.save, job.out, overwrite=True)
            if jax.process_index() == 0:
                pool.submit(_draw, progress, job.out / folder.PICTURE)
            if jax.process_count() > 1:  # every process must start its programs in the same order
                saving.result()
            result = _score(model, job, exclude, progress)
            scored = time.perf_counter()
            saving.result()
    if jax.process_index() == 0:
        folder.remove_checkpoints(job.out)
    logger.info(f"Saved the model in {job.out}.")
    last = progress.history[-1]
    if "trimmed_negatives" in last:
        result["trimmed_negatives"] = last["trimmed_negatives"]
    seconds = {**progress.seconds, "test": scored - began, "save": time.perf_counter() - scored}
    return (
        result | {"epochs": last["epoch"]} | {f"{part}_seconds": round(s, 3) for part, s in seconds.items()}
    )


def rescore(job: Job, exclude: csr_matrix | None) -> dict[str, Any]:
    """For resuming a run that had finished."""
    assert job.out
    model = load(job.out)
    _, changes = inherit_settings(job.config, model.settings, unset=KEYS)
    counts = np.bincount(job.data.labels.indices, minlength=job.data.labels.shape[1])
    if job.earlier:  # rehearsed rows were counted too
        is_same = counts.shape == model.label_counts.shape and bool((counts <= model.label_counts).all())
    elif kept := kept_rows(model.extras, model.schema):
        is_text = job.schema.featurizer is not None
        is_same = describe_data(kept, is_text) == describe_data(job.data, is_text)
    else:
        is_same = np.array_equal(counts, model.label_counts)
    if not is_same:
        changes.insert(0, "other training data")
    if changes:
        raise ConfigError(
            f"the run in {job.out} has finished, with {'; '.join(changes)}. "
            "To train it further, use --init-from and another --out."
        )
    logger.info(f"The run in {job.out} has finished already.")
    return _score(model, job, exclude, None)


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
    rows = np.random.default_rng(0).permutation(job.data.labels.shape[0])[:_SCORED_ROWS]
    logger.warning(
        "With no --test, the scores are of training rows. They overstate the accuracy on new ones."
    )
    return {**evaluate(model, take_rows(job.data, rows)), "scored": "training rows"}


def _draw(progress: Progress, path: Path) -> None:
    try:
        picture.draw(progress.history, path)
    except OSError as error:  # never worth a finished run
        logger.warning(f"Cannot draw {path}: {error}")


@contextlib.contextmanager
def _stop_requests() -> Iterator[Callable[[], bool]]:
    """The first Ctrl-C or SIGTERM asks for a checkpoint and a stop. A second Ctrl-C stops at once."""
    asked: dict[int, float] = {}  # when each signal first came

    def ask(number: int, _: Any) -> None:
        now = time.monotonic()
        if now - asked.setdefault(number, now) > _ECHO_SECONDS and number == signal.SIGINT:
            raise KeyboardInterrupt

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = [signal.signal(number, ask) for number in numbers]
    try:
        yield lambda: bool(asked)
    except KeyboardInterrupt:
        if signal.SIGTERM in asked:
            raise SystemExit(128 + signal.SIGTERM) from None
        raise
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
