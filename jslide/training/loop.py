"""The training loop, for any encoder: epochs, validation, early stopping, checkpoints and the refit."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jslide.config import Config
from jslide.errors import DataError, DivergedError, counted
from jslide.lsh.per_row import PerRowSampler
from jslide.nn.network import Network
from jslide.training import memory, validation
from jslide.training.checkpoints import Checkpoints
from jslide.training.defaults import REFIT_SHARE
from jslide.training.engine import Engine
from jslide.training.feed import Examples
from jslide.training.folds import Fold
from jslide.training.pauses import Pauses
from jslide.training.progress import Progress
from jslide.training.ranker import Study
from jslide.training.report import Report
from jslide.training.validation import Weights

logger = logging.getLogger("jslide")

_WATCHED_ROWS = 1000  # of the training set, scored after each epoch when nothing else is


@dataclass(frozen=True)
class Task:
    """What to train, and what to do along the way."""

    config: Config  # resolved. Its learning rate multiplies those of the optimizers
    new_network: Callable[[np.ndarray], Network]  # for a pass over these rows
    data: Examples
    facts: Callable[[], dict[str, Any]]  # for a checkpoint: its "sources", "unset" and any more
    valid: Examples | None = None
    test: Examples | None = None  # scored after each epoch. It never picks weights
    may_validate: np.ndarray | None = None  # the rows that can be held out; None for any
    out: Path | None = None  # for checkpoints
    resume: bool = False
    # If so, a checkpoint is saved and KeyboardInterrupt raised.
    should_stop: Callable[[], bool] = lambda: False
    folds: Sequence[Fold] = ()  # each gets a pass of its own, and the first validates
    refits: bool = False  # a last pass over all rows follows those
    study: Callable[[Network, Fold], Study] = lambda network, fold: {}
    score: Callable[[Network, Examples], dict[str, Any]] | None = None  # in place of `validation.score`
    before_epoch: Callable[[Network], None] | None = None  # may change the network, as mining does
    groups: Callable[[Network], np.ndarray] | None = None  # the epoch's rows, as `Feeder.shuffle` takes them
    carried: Mapping[str, np.ndarray] | None = None  # an earlier stage's result, for the checkpoints to keep


def epoch_rates(config: Config, progress: Progress) -> tuple[float, float]:
    """The learning rate at the two ends of the current epoch."""
    rate = config.learning_rate
    assert rate
    if config.schedule == "constant":
        return rate, rate
    start, end = (rate * (1 - epoch / progress.epochs) for epoch in (progress.epoch, progress.epoch + 1))
    return start, 0.0 if progress.epoch + 1 == progress.last_epoch else end


class Loop:
    """Making one gets all ready, and counts the time since `began` as compiling."""

    def __init__(self, task: Task, engine: Engine, report: Report, began: float) -> None:
        self.task, self.config, self.engine, self.report = task, task.config, engine, report
        self._clock_started = began
        assert self.config.epochs
        self.progress = Progress(self.config.epochs, self.config.epochs)
        self.best: Weights | None = None
        self._split()
        self.studies: list[Study] = []
        engine.start(task.new_network(self.passes[0]))
        if task.out:
            self.checkpoints = Checkpoints(task.out, engine)
        if task.resume:
            self.progress, self.best, self.studies = self.checkpoints.restore()
            epoch, steps = self.progress.epoch + 1, self.progress.steps
            logger.info(f"Resuming in epoch {epoch}, after {steps:,} of its steps.")
        engine.prepare_epoch(self._epoch_rows(), self.progress.epoch, self.progress.steps)
        # Once, here, so that compiling them is not counted as evaluation.
        self._check_weights()
        self._evaluate(self.watched)
        self.progress.seconds["compile"] += time.perf_counter() - began
        self.pauses = Pauses(self.config.checkpoint_seconds if task.out else 0, task.should_stop)

    def run(self) -> Network:
        """The trained network."""
        progress = self.progress
        with self.report.training(self.config, progress):
            while True:
                self._epochs()
                network = self._finished()
                if not progress.refitting and self.task.folds:
                    with self.clock("ranker"):
                        self.studies.append(self.task.study(network, self.task.folds[progress.fold]))
                if progress.refitting or len(self.passes) == 1:
                    return network
                del network  # before the next is made
                self._next_pass()

    def _finished(self) -> Network:
        network, best, self.best = self.engine.network, self.best, None
        self.engine.release()
        if best is not None:
            logger.info(f"Keeping the weights of epoch {self.progress.best_epoch}, the best in validation.")
            nnx.update(network, best)  # first, which frees the last epoch's
            nnx.update(network, validation.copy_to_devices(best))
        return network

    def _next_pass(self) -> None:
        progress = self.progress
        progress.fold, progress.epoch, progress.rows = progress.fold + 1, 0, 0
        progress.epochs = progress.last_epoch = progress.best_epoch or progress.epochs
        progress.refitting = progress.fold + 1 == len(self.passes)
        rows, epochs = self._epoch_rows(), counted(progress.epochs, "epoch")
        if progress.refitting:
            logger.info(f"Refitting on all {len(rows):,} rows, for {epochs}.")
        else:
            logger.info(f"Cross-fitting for the ranker: fold {progress.fold + 1} of {len(self.task.folds)}.")
        self.engine.start(self.task.new_network(rows))

    @functools.cached_property
    def _copy_best(self) -> Callable[[Weights], Weights]:
        has_room = memory.has_room_for_best(self.engine.network)
        return validation.copy_to_devices if has_room else validation.copy_to_host

    def _split(self) -> None:
        """Sets the rows of each pass, and those that are scored after each epoch."""
        task, config, data = self.task, self.config, self.task.data
        every = np.arange(data.labels.shape[0], dtype=np.int32)
        self.passes, self.valid, refits = (
            [fold.rows for fold in task.folds] or [every],
            task.valid,
            task.refits,
        )
        if self.valid is None and config.valid_rows and task.folds:
            self.valid = data.take(task.folds[0].held[: config.valid_rows])
        elif self.valid is None and config.valid_rows:
            held = validation.hold_out(data.labels, config.valid_rows, config.seed, task.may_validate)
            if 4 * len(held) >= min(config.valid_rows, len(every) // 2) > 0:
                self.valid, self.passes = data.take(held), [np.delete(every, held)]
                refits = len(held) > REFIT_SHARE * len(every)
            else:
                logger.warning("Too few rows can be held out without losing a label, so nothing validates.")
        self.passes += [every] * refits
        some = np.random.default_rng(config.seed).permutation(self.passes[0])[:_WATCHED_ROWS]
        self.watched = self.valid or data.take(some)

    def _epoch_rows(self) -> np.ndarray:
        return self.passes[-1 if self.progress.refitting else self.progress.fold]

    def _epochs(self) -> None:
        progress, is_due, rows = self.progress, self.pauses.is_due, self._epoch_rows()
        while progress.epoch < progress.last_epoch:
            if self.task.before_epoch and not progress.steps:
                with self.clock("train"):
                    self.engine.change(self.task.before_epoch)
            with self.clock("compile"):  # no sooner, so that the first mining fills the wait
                self.engine.launches[1].result()
            with self.clock("train"):
                first_step = self.engine.steps - progress.steps
                rates = epoch_rates(self.config, progress)
                fed = self.task.groups(self.engine.network) if self.task.groups else rows
                for size in self.engine.run_epoch(fed, progress.epoch, rates, progress.steps, progress.rows):
                    progress.rows += size
                    if is_due():
                        progress.steps = self.engine.steps - first_step
                        self._pause(len(rows))
                loss = self._loss() / len(rows)
            self._end_epoch(loss)
            self.report.advance(progress, len(rows))

    def _pause(self, epoch_rows: int) -> None:
        self._loss()
        save, stop = self.pauses.decide()
        self.report.advance(self.progress, epoch_rows)
        if save and self.task.out:
            self._save(stop)
        if stop:
            raise KeyboardInterrupt
        self.pauses.restart(save)

    def _save(self, stopping: bool) -> None:
        self._check_weights()
        self.progress.seconds["train"] += time.perf_counter() - self._clock_started
        facts = {"settings": self.config.settings()} | self.task.facts()
        if stopping:
            logger.info("Saving a checkpoint before stopping. Another Ctrl-C stops at once.")
        try:
            self.checkpoints.save(facts, self.progress, self.best, self.studies, self.task.carried)
        except OSError as error:
            if stopping or jax.process_count() > 1:
                raise OSError(
                    f"{error}. Any earlier checkpoint is kept: make room, and add --resume."
                ) from None
            logger.warning(f"{error}. Training goes on, and any earlier checkpoint is kept.")
        if stopping:
            logger.info(f"To go on, {self.report.how_to_resume}")
        self._clock_started = time.perf_counter()

    def _end_epoch(self, loss: float) -> None:
        progress = self.progress
        validating = self.valid is not None and not (progress.refitting or progress.fold)
        if not (validating or progress.refitting or len(self.passes) == 1):  # it only serves the ranker
            progress.epoch, progress.steps = progress.epoch + 1, 0
            return
        with self.clock("eval"):
            if validating or progress.epoch + 1 == progress.last_epoch:  # these weights may be kept
                self._check_weights()
            metrics = {"valid" if validating else "train": self._evaluate(self.watched)}
            if self.task.test:
                metrics["test"] = self._evaluate(self.task.test)
            progress.epoch, progress.steps = progress.epoch + 1, 0
            if validating:
                self._judge(metrics["valid"][validation.METRIC])
        line = {"epoch": progress.epoch, "refit": progress.refitting and bool(progress.scores), "loss": loss}
        line |= {f"{part}_{key}": value for part, scores in metrics.items() for key, value in scores.items()}
        if isinstance(self.engine.network.head.sampler, PerRowSampler):
            low, high = np.asarray(self.engine.get()[1].trimmed).tolist()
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
            if progress.epoch < progress.last_epoch and (self.task.folds or len(self.passes) == 1):
                self.best = self._copy_best(validation.weights_of(self.engine.network))

    def _evaluate(self, data: Examples) -> dict[str, Any]:
        if scores := (self.task.score or validation.score)(self.engine.network, data):
            return scores
        self._check_weights()
        if data is self.task.valid or data is self.task.test:
            part = "validation" if data is self.task.valid else "test"
            raise DataError(f"the scores of some {part} rows are not finite. Scale their values down.")
        raise self._diverged("the scores are")

    def _loss(self) -> float:
        if not math.isfinite(loss := float(self.engine.get()[1].loss)):
            raise self._diverged("the loss is")
        return loss

    def _check_weights(self) -> None:
        """The last update is in no loss yet."""
        if not _all_finite(jax.tree.leaves(validation.weights_of(self.engine.network))):
            raise self._diverged("some weights are")

    def _diverged(self, what: str) -> DivergedError:
        return DivergedError(
            f"{what} not finite in epoch {self.progress.epoch + 1}, so training has stopped and these "
            "weights are not saved. Lower learning_rate, or scale the features down."
        )

    @contextlib.contextmanager
    def clock(self, part: str) -> Iterator[None]:
        self._clock_started = time.perf_counter()
        yield
        seconds = self.progress.seconds
        seconds[part] = seconds.get(part, 0) + time.perf_counter() - self._clock_started


@jax.jit
def _all_finite(weights: list[jax.Array]) -> jax.Array:
    return jnp.stack([jnp.isfinite(w).all() for w in weights if jnp.issubdtype(w.dtype, jnp.floating)]).all()
