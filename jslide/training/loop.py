"""From a data set to a model: epochs, validation, early stopping, checkpoints and the refit."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import math
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jslide.config.keys import Config
from jslide.data.dataset import Dataset, take_rows
from jslide.data.schema import Schema
from jslide.errors import DataError, DivergedError, counted
from jslide.inference.metrics import evaluate
from jslide.inference.model import Model
from jslide.inference.neighbours import Voters
from jslide.ops.backend import runnable, use_backend
from jslide.saved.folder import Saved
from jslide.training import memory, processes, resuming, retraining, validation
from jslide.training.checkpoints import Checkpoints
from jslide.training.defaults import resolve
from jslide.training.engine import Engine
from jslide.training.pauses import Pauses
from jslide.training.progress import Progress
from jslide.training.report import Report
from jslide.training.state import inherit
from jslide.training.validation import Weights
from jslide.training.vote import preparing_vote

logger = logging.getLogger("jslide")

_WATCHED_ROWS = 1000  # of the training set, scored after each epoch when nothing else is
_REFIT_SHARE = 0.02  # holding out more of the rows than this costs accuracy that a second pass wins back
_EPOCH_METRICS = ("p@1", "p@3", "p@5", validation.METRIC)


@dataclass(frozen=True)
class Job:
    """What to train on, and what to do along the way."""

    config: Config
    data: Dataset
    schema: Schema
    valid: Dataset | None = None
    test: Dataset | None = None  # scored after each epoch if the config asks. It never picks weights
    scored_next: Dataset | None = None  # by the finished model, whose vote on it can be counted meanwhile
    row_weights: np.ndarray | None = None
    earlier: Saved | None = None  # its features and labels are the first of this job's
    out: Path | None = None  # for checkpoints
    resume: bool = False
    # If so, a checkpoint is saved and KeyboardInterrupt raised.
    should_stop: Callable[[], bool] = lambda: False


def train(job: Job, report: Report | None = None) -> tuple[Model, Progress]:
    backend = runnable(job.config.backend)
    with use_backend(backend) if backend != "auto" else contextlib.nullcontext():
        return _Run(job, report or Report()).finish()


def epoch_rates(config: Config, progress: Progress) -> tuple[float, float]:
    """The learning rate at the two ends of the current epoch."""
    rate = config.learning_rate
    assert rate
    if config.schedule == "constant":
        return rate, rate
    start, end = (rate * (1 - epoch / progress.epochs) for epoch in (progress.epoch, progress.epoch + 1))
    return start, 0.0 if progress.epoch + 1 == progress.last_epoch else end


class _Run:
    def __init__(self, job: Job, report: Report) -> None:
        began = time.perf_counter()
        self.job, self.report, self._clock_started = job, report, began
        if jax.process_count() > 1:
            settings = {k: v for k, v in job.config.settings().items() if k not in resuming.FREE_KEYS}
            settings |= {key: getattr(job.config, key) for key in ("devices", "data_on_device")}
            processes.check_alike(settings | self._sources | {"having a checkpoint": job.resume})
        config = job.config
        if job.resume and job.out:
            config = resuming.resumed_config(config, job.out)
            resuming.check_sources(job.out, self._sources)
        self.lessons = retraining.lessons(config, job.data, job.row_weights, job.earlier)
        self.config = resolve(self.lessons.config, self.lessons.data)
        assert self.config.epochs
        self.engine = Engine(self.config, self.lessons.data, self.lessons.row_weights)
        self.label_counts = self.lessons.label_counts()
        self.progress = Progress(self.config.epochs, self.config.epochs)
        self.best: Weights | None = None
        self._split()
        self._start()
        if job.out:
            memory.check_disk(self.engine.plan, self.lessons.data, self.config, job.out)
            self.checkpoints = Checkpoints(job.out, self.engine)
        if job.resume:
            self.progress, self.best = self.checkpoints.restore()
            epoch, steps = self.progress.epoch + 1, self.progress.steps
            logger.info(f"Resuming in epoch {epoch}, after {steps:,} of its steps.")
        self.engine.prepare_epoch(self._epoch_rows(), self.progress.epoch, self.progress.steps)
        # Once, here, so that compiling them is not counted as evaluation.
        self._check_weights()
        self._evaluate(self.watched)
        self.progress.seconds["compile"] += time.perf_counter() - began
        self.pauses = Pauses(self.config.checkpoint_seconds if job.out else 0, job.should_stop)

    def finish(self) -> tuple[Model, Progress]:
        progress, job, plan = self.progress, self.job, self.engine.plan
        with (
            self.report.training(self.config, plan, progress),
            preparing_vote(self.lessons, self.config.neighbours, job.schema, plan, job.scored_next) as vote,
        ):
            self._epochs()
            if self.refits and not progress.refitting:
                epochs = progress.best_epoch
                logger.info(f"Refitting on all {len(self.all_rows):,} rows, for {counted(epochs, 'epoch')}.")
                progress.epochs, progress.last_epoch, progress.refitting = epochs, epochs, True
                progress.epoch = progress.rows = 0
                self.best = None
                self._start()
                self._epochs()
        final = self.engine.state.weights if self.best is None else None
        self.engine.release()
        if self.best is not None:
            logger.info(f"Keeping the weights of epoch {progress.best_epoch}, the best in validation.")
            final = validation.copy_to_devices(self.best)
        assert final is not None
        if job.earlier and self.lessons.earlier_share:
            counts = self.label_counts - self.lessons.absent_counts
            final = retraining.averaged(final, job.earlier, self.lessons.earlier_share, counts)
        return self._model(final, *vote.result()), progress

    @functools.cached_property
    def _sources(self) -> dict[str, str]:
        """What tells this run's inputs from any others. It is part of the checkpoints' format."""
        job, start = self.job, "absent"
        if job.earlier:
            first = np.ascontiguousarray(job.earlier.weights["bias_0"], "<f4")
            start = f"a model of {job.earlier.training_rows} rows (checksum {zlib.crc32(first.data):08x})"
        is_text = job.schema.featurizer is not None
        return {
            "training data": resuming.describe_data(job.data, is_text),
            "validation data": resuming.describe_data(job.valid, is_text),
            "init_from": start,
        }

    @functools.cached_property
    def _copy_best(self) -> Callable[[Weights], Weights]:
        has_room = memory.has_room_for_best(self.engine.plan)
        return validation.copy_to_devices if has_room else validation.copy_to_host

    def _split(self) -> None:
        config, data = self.config, self.lessons.data
        self.rows = self.all_rows = np.arange(data.labels.shape[0], dtype=np.int32)
        self.valid = self.job.valid
        if self.valid is None and config.valid_rows:
            held = validation.hold_out(data.labels, config.valid_rows, config.seed, self.lessons.fresh_rows)
            if 4 * len(held) >= min(config.valid_rows, len(self.rows) // 2) > 0:
                self.valid, self.rows = take_rows(data, held), np.delete(self.all_rows, held)
            else:
                logger.warning("Too few rows can be held out without losing a label, so nothing validates.")
        self.refits = len(self.all_rows) - len(self.rows) > _REFIT_SHARE * len(self.all_rows)
        some = np.random.default_rng(config.seed).permutation(self.rows)[:_WATCHED_ROWS]
        self.watched = self.valid or take_rows(data, some)

    def _start(self) -> None:
        self.engine.start()
        if self.job.earlier:
            self.engine.state = inherit(self.engine.state, self.job.earlier.weights)
        self.engine.build_tables()

    def _epoch_rows(self) -> np.ndarray:
        return self.all_rows if self.progress.refitting else self.rows

    def _epochs(self) -> None:
        progress, is_due, rows = self.progress, self.pauses.is_due, self._epoch_rows()
        while progress.epoch < progress.last_epoch:
            with self._clock("train"):
                first_step = int(self.engine.state.step) - progress.steps
                rates = epoch_rates(self.config, progress)
                for size in self.engine.run_epoch(rows, progress.epoch, rates, progress.steps, progress.rows):
                    progress.rows += size
                    if is_due():
                        progress.steps = int(self.engine.state.step) - first_step
                        self._pause(len(rows))
                loss = self._loss() / len(rows)
            self._end_epoch(loss)
            self.report.advance(progress, len(rows))

    def _pause(self, epoch_rows: int) -> None:
        self._loss()
        save, stop = self.pauses.decide()
        self.report.advance(self.progress, epoch_rows)
        if save and self.job.out:
            self._save(stop)
        if stop:
            raise KeyboardInterrupt
        self.pauses.restart(save)

    def _save(self, stopping: bool) -> None:
        self._check_weights()
        self.progress.seconds["train"] += time.perf_counter() - self._clock_started
        unset = resuming.unset_keys(self.job.config)
        if self.job.resume and self.job.out:  # this command may have spelt out what the first left unset
            unset = resuming.read_facts(self.job.out)["unset"]
        facts = {"settings": self.config.settings(), "unset": unset, "sources": self._sources}
        if stopping:
            logger.info("Saving a checkpoint before stopping. Another Ctrl-C stops at once.")
        try:
            self.checkpoints.save(facts, self.progress, self.best)
        except OSError as error:
            if stopping or jax.process_count() > 1:
                raise OSError(
                    f"{error}. Any earlier checkpoint is kept: make room, and add --resume."
                ) from None
            logger.warning(f"{error}. Training goes on, and any earlier checkpoint is kept.")
        if stopping:
            logger.info(f"To go on, run the same command with --resume --out {self.job.out}")
        self._clock_started = time.perf_counter()

    def _end_epoch(self, loss: float) -> None:
        progress, validating = self.progress, self.valid is not None and not self.progress.refitting
        with self._clock("eval"):
            if validating or progress.epoch + 1 == progress.last_epoch:  # these weights may be kept
                self._check_weights()
            metrics = {"valid" if validating else "train": self._evaluate(self.watched)}
            if self.config.test_each_epoch and self.job.test:
                metrics["test"] = self._evaluate(self.job.test)
            progress.epoch, progress.steps = progress.epoch + 1, 0
            if validating:
                self._judge(metrics["valid"][validation.METRIC])
        line = {"epoch": progress.epoch, "refit": progress.refitting, "loss": loss}
        line |= {f"{part}_{key}": scores[key] for part, scores in metrics.items() for key in _EPOCH_METRICS}
        if self.engine.plan.dense_updates:
            low, high = np.asarray(self.engine.state.trimmed).tolist()
            line["trimmed_negatives"] = low + (high << 32)
        line |= {f"{part}_seconds": round(seconds, 3) for part, seconds in progress.seconds.items()}
        progress.history.append(line)
        self.report.epoch(progress)

    def _judge(self, score: float) -> None:
        progress = self.progress
        progress.scores.append(score)
        stalled = validation.has_stalled(progress.scores, self.config.patience or 0)
        if stalled and progress.epoch < progress.last_epoch:
            # A falling learning rate gets one more epoch in which to reach zero.
            progress.last_epoch = progress.epoch + (self.config.schedule == "linear")
            logger.info(f"Validation has stopped improving, so epoch {progress.last_epoch} is the last.")
        if validation.is_best(progress.scores, self.watched.labels.shape[0]):
            progress.best_epoch, self.best = progress.epoch, None
            if progress.epoch < progress.last_epoch and not self.refits:
                self.best = self._copy_best(self.engine.state.weights)

    def _evaluate(self, data: Dataset) -> dict[str, Any]:
        """Of the network alone: a kept row would vote for itself."""
        try:
            return evaluate(self._model(self.engine.state.weights), data)
        except DataError:
            self._check_weights()
            if data is self.job.valid or data is self.job.test:
                raise
            raise self._diverged("the scores are") from None

    def _loss(self) -> float:
        if not math.isfinite(loss := float(self.engine.state.loss)):
            raise self._diverged("the loss is")
        return loss

    def _check_weights(self) -> None:
        """The last update is in no loss yet."""
        if not _all_finite(self.engine.state.weights):
            raise self._diverged("some weights are")

    def _diverged(self, what: str) -> DivergedError:
        return DivergedError(
            f"{what} not finite in epoch {self.progress.epoch + 1}, so training has stopped and these "
            "weights are not saved. Lower learning_rate, or scale the features down."
        )

    def _model(
        self, weights: Weights, extras: dict[str, Any] | None = None, voters: Voters | None = None
    ) -> Model:
        settings = dataclasses.replace(self.config, devices=None).settings()
        architecture, schema = self.engine.plan.architecture, self.job.schema
        return Model(
            architecture,
            weights,
            schema,
            self.label_counts,
            self.lessons.rows,
            settings,
            extras,
            _voters=voters,
        )

    @contextlib.contextmanager
    def _clock(self, part: str) -> Iterator[None]:
        self._clock_started = time.perf_counter()
        yield
        self.progress.seconds[part] += time.perf_counter() - self._clock_started


@jax.jit
def _all_finite(weights: Weights) -> jax.Array:
    return jnp.stack([jnp.isfinite(weight).all() for weight in weights.values()]).all()
