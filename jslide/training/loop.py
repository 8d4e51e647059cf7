"""From a data set to a model: epochs, validation, early stopping, checkpoints and the refit."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jslide.config import Config
from jslide.data.dataset import Dataset
from jslide.data.schema import Schema
from jslide.errors import DivergedError
from jslide.inference.metrics import evaluate
from jslide.inference.model import Model
from jslide.inference.storage import Saved
from jslide.ops.backend import use_backend
from jslide.training import validation
from jslide.training.checkpoints import Checkpoints
from jslide.training.defaults import resolve
from jslide.training.engine import Engine
from jslide.training.progress import Progress
from jslide.training.report import Report
from jslide.training.state import inherit

logger = logging.getLogger("jslide")

_WATCHED_ROWS = 1000  # of the training set, scored after each epoch when nothing else is
_REFIT_SHARE = 0.02  # holding out more of the rows than this costs accuracy that a second pass wins back
_LOOK_SECONDS = 0.5  # between looks at the loss, each of which waits for the device
_AGREE_STEPS = 16  # between the times at which several processes agree whether to pause


@dataclass(frozen=True)
class Job:
    """What to train on, and what to do along the way."""

    config: Config
    data: Dataset
    schema: Schema
    valid: Dataset | None = None
    test: Dataset | None = None  # scored after each epoch if the config asks. It never picks weights
    row_weights: np.ndarray | None = None
    earlier: Saved | None = None  # its features and labels are the first of this job's
    out: Path | None = None  # for checkpoints
    resume: bool = False
    should_stop: Callable[[], bool] = lambda: False  # if so, a checkpoint is saved and KeyboardInterrupt raised


def train(job: Job, report: Report | None = None) -> tuple[Model, Progress]:
    with use_backend(job.config.backend) if job.config.backend != "auto" else contextlib.nullcontext():
        return _Run(job, report or Report()).finish()


class _Run:
    def __init__(self, job: Job, report: Report) -> None:
        self.job, self.report, self.config = job, report, resolve(job.config, job.data)
        assert self.config.epochs
        began = time.perf_counter()
        self.engine = Engine(self.config, job.data, job.row_weights)
        self.progress = Progress(self.config.epochs, self.config.epochs)
        self.best: dict[str, jax.Array] | None = None
        self.label_counts = np.bincount(job.data.labels.indices, minlength=job.data.labels.shape[1])
        self._split()
        self.checkpoints = job.out and Checkpoints(
            job.out, self.config, {"training": job.data, "validation": job.valid}, self.engine.plan.shards
        )
        self._start()
        if job.resume:
            self._resume()
        # Once, here, so that compiling the scoring is not counted as evaluation.
        evaluate(self._model(self.engine.state.weights), self.watched)
        self.progress.seconds["compile"] += time.perf_counter() - began
        self._saved_at = self._looked_at = time.monotonic()

    def finish(self) -> tuple[Model, Progress]:
        progress = self.progress
        with self.report.training(self.config, self.engine.plan, progress):
            self._epochs()
            if not progress.refitting and len(self.all_rows) - len(self.rows) > _REFIT_SHARE * len(self.all_rows):
                epochs = progress.best_epoch
                logger.info(f"Refitting on all {len(self.all_rows):,} rows, for {epochs} epochs.")
                progress.epochs, progress.last_epoch, progress.refitting = epochs, epochs, True
                progress.epoch = progress.rows = 0
                self.best = None
                self._start()
                self._epochs()
        weights = self.engine.state.weights
        self.engine.release()
        if self.best is not None and progress.best_epoch < progress.epoch:
            logger.info(f"Keeping the weights of epoch {progress.best_epoch}, the best in validation.")
            del weights
            weights = _moved(self.best, "device")
        return self._model(weights), progress

    def _split(self) -> None:
        job, config = self.job, self.config
        self.rows = self.all_rows = np.arange(job.data.labels.shape[0], dtype=np.int32)
        self.valid = job.valid
        if job.valid is None and config.valid_rows:
            held = validation.hold_out(job.data.labels, config.valid_rows, config.seed)
            if 4 * len(held) >= min(config.valid_rows, len(self.rows) // 2) > 0:
                self.valid, self.rows = _subset(job.data, held), np.delete(self.all_rows, held)
            else:
                logger.warning("Too few rows can be held out without losing a label, so there is no validation.")
        some = np.random.default_rng(config.seed).permutation(self.rows)[:_WATCHED_ROWS]
        self.watched = self.valid or _subset(job.data, some)

    def _start(self) -> None:
        self.engine.start()
        if self.job.earlier:
            self.engine.state = inherit(self.engine.state, self.job.earlier.weights)
        self.engine.build_tables()

    def _resume(self) -> None:
        assert self.checkpoints
        self.progress, has_best = self.checkpoints.read_progress()
        trees = {**self._trees(), "best": self.engine.state.weights if has_best else None}
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), trees)
        del trees
        self.engine.release()
        trees = self.checkpoints.read_arrays(shapes)
        self.engine.state, self.engine.tables = trees["state"], trees["tables"]
        self.best = _moved(trees["best"], "pinned_host")
        logger.info(f"Resuming in epoch {self.progress.epoch + 1}, after {self.progress.steps} of its steps.")

    def _epochs(self) -> None:
        progress = self.progress
        rows = self.all_rows if progress.refitting else self.rows
        while progress.epoch < progress.last_epoch:
            steps = self.engine.run_epoch(rows, progress.epoch, self._rates(), progress.steps, progress.rows)
            with self._clock("train"):
                for size in steps:
                    progress.steps, progress.rows = progress.steps + 1, progress.rows + size
                    self._between_steps(len(rows))
                loss = self._loss() / len(rows)
            self._end_epoch(loss)
            self.report.advance(progress, len(rows))

    def _rates(self) -> tuple[float, float]:
        rate, progress = self.config.learning_rate, self.progress
        assert rate
        if self.config.schedule == "constant":
            return rate, rate
        start, end = (rate * (1 - epoch / progress.epochs) for epoch in (progress.epoch, progress.epoch + 1))
        return start, 0.0 if progress.epoch + 1 == progress.last_epoch else end

    def _between_steps(self, epoch_rows: int) -> None:
        now, period = time.monotonic(), self.config.checkpoint_seconds
        wishes = [self.job.should_stop(), 0 < period <= now - self._saved_at, now - self._looked_at > _LOOK_SECONDS]
        if jax.process_count() > 1:
            if self.progress.steps % _AGREE_STEPS != 1:
                return
            wishes = multihost_utils.process_allgather(np.array(wishes)).any(axis=0).tolist()
        if not any(wishes):
            return
        stop, save, _ = wishes
        self._loss()
        self.report.advance(self.progress, epoch_rows)
        if self.checkpoints and (stop or save):
            self._save(must=stop)
        if stop:
            raise KeyboardInterrupt
        self._looked_at = time.monotonic()

    def _save(self, must: bool) -> None:
        assert self.checkpoints
        self._check_weights()
        now = time.perf_counter()
        self.progress.seconds["train"] += now - self._clock_started
        try:
            self.checkpoints.save(self.progress, self._trees())
            if must:
                logger.info("Saved a checkpoint. Run the same command with --resume to go on.")
        except OSError as error:
            if must or jax.process_count() > 1:
                raise
            logger.warning(f"{error}. Training goes on, and any earlier checkpoint is kept.")
        self._saved_at, self._clock_started = time.monotonic(), time.perf_counter()

    def _end_epoch(self, loss: float) -> None:
        progress, config, state = self.progress, self.config, self.engine.state
        progress.epoch, progress.steps = progress.epoch + 1, 0
        validating = self.valid is not None and not progress.refitting
        if progress.epoch == progress.last_epoch:
            self._check_weights()
        with self._clock("eval"):
            model = self._model(state.weights)
            metrics = {"valid" if validating else "train": evaluate(model, self.watched)}
            if config.test_each_epoch and self.job.test:
                metrics["test"] = evaluate(model, self.job.test)
            if validating:
                self._judge(metrics["valid"][validation.METRIC])
        line = {"epoch": progress.epoch, "refit": progress.refitting, "loss": loss}
        line |= {f"{part}_{key}": scores[key] for part, scores in metrics.items() for key in ("p@1", "p@3", "p@5", "ndcg@5")}
        if self.engine.plan.dense_updates:
            low, high = np.asarray(state.trimmed).tolist()
            line["trimmed_negatives"] = low + (high << 32)
        progress.history.append(line | {f"{part}_seconds": round(s, 3) for part, s in progress.seconds.items()})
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
            if progress.epoch < progress.last_epoch:
                self.best = _moved(self.engine.state.weights, "pinned_host")

    def _loss(self) -> float:
        if not math.isfinite(loss := float(self.engine.state.loss)):
            raise self._diverged("the loss is")
        return loss

    def _check_weights(self) -> None:
        """The last update before a save is in no loss yet."""
        if not _all_finite(self.engine.state.weights):
            raise self._diverged("some weights are")

    def _diverged(self, what: str) -> DivergedError:
        return DivergedError(
            f"{what} not finite in epoch {self.progress.epoch + 1}, so training has stopped and these weights are "
            "not saved. Lower learning_rate, or scale the features down."
        )

    def _model(self, weights: dict[str, jax.Array]) -> Model:
        settings = dataclasses.replace(self.config, devices=None).settings()
        architecture = self.engine.plan.architecture
        return Model(architecture, weights, self.job.schema, self.label_counts, len(self.all_rows), settings)

    def _trees(self) -> dict[str, Any]:
        return {"state": self.engine.state, "tables": self.engine.tables, "best": self.best}

    @contextlib.contextmanager
    def _clock(self, part: str) -> Iterator[None]:
        self._clock_started = time.perf_counter()
        yield
        self.progress.seconds[part] += time.perf_counter() - self._clock_started


@jax.jit
def _all_finite(weights: dict[str, jax.Array]) -> jax.Array:
    return jnp.stack([jnp.isfinite(weight).all() for weight in weights.values()]).all()


def _moved(weights: Any, memory_kind: str) -> Any:
    """A copy, which outlives the donation of `weights`."""
    copy = lambda x: jax.device_put(x, x.sharding.with_memory_kind(memory_kind), may_alias=False)  # noqa: E731
    return jax.block_until_ready(jax.tree.map(copy, weights))


def _subset(data: Dataset, rows: np.ndarray) -> Dataset:
    return Dataset(data.features[rows], data.labels[rows])
