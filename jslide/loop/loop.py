"""The training loop, for any encoder: epochs, validation, early stopping, checkpoints and the refit."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jslide.errors import DataError, DivergedError, counted
from jslide.loop import memory, validation
from jslide.loop.checkpoints import Arrays, Checkpoints
from jslide.loop.engine import Engine, Schedule
from jslide.loop.feed import Examples
from jslide.loop.pauses import Pauses
from jslide.loop.progress import Progress
from jslide.loop.report import Report
from jslide.loop.validation import Weights
from jslide.lsh.per_row import PerRowSampler
from jslide.nn.network import Network

logger = logging.getLogger("jslide")

_WATCHED_ROWS = 1000  # of the training set, scored after each epoch when nothing else is


class Resumable(NamedTuple):
    """How a loop stops, and goes on later."""

    out: Path | None = None  # for checkpoints
    resume: bool = False
    seconds: float = 0  # between checkpoints
    should_stop: Callable[[], bool] = lambda: False  # if so, it saves one and raises KeyboardInterrupt
    facts: Callable[[], dict[str, Any]] = dict  # for a checkpoint: its "settings", "sources" and "unset"
    carried: Mapping[str, np.ndarray] | None = None  # an earlier stage's result, for a checkpoint to keep


def epoch_rates(schedule: Schedule, progress: Progress) -> tuple[float, float]:
    """The learning rate at the two ends of the current epoch."""
    rate = schedule.learning_rate
    if schedule.decay == "constant":
        return rate, rate
    start, end = (rate * (1 - epoch / progress.epochs) for epoch in (progress.epoch, progress.epoch + 1))
    return start, 0.0 if progress.epoch + 1 == progress.last_epoch else end


@dataclass
class Loop:
    """Trains a new network on each pass's rows. The first pass validates, and the last gives the result."""

    engine: Engine
    new_network: Callable[[np.ndarray], Network]  # for a pass over these rows
    report: Report
    resumable: Resumable
    began: float  # the time since then counts as compiling
    _: KW_ONLY
    passes: Sequence[np.ndarray] = ()  # by default one, over all rows
    valid: Examples | None = None
    test: Examples | None = None  # scored after each epoch. It never picks weights
    score: Callable[[Network, Examples], dict[str, Any]] = validation.score
    before_epoch: Callable[[Network], None] | None = None  # may change the network, as mining does
    groups: Callable[[Network], np.ndarray] | None = None  # the epoch's rows, as `Feeder.shuffle` takes them
    # Gets the network and the number of each pass but the last. Checkpoints keep what it gives.
    after_pass: Callable[[Network, int], Arrays] | None = None
    results: list[Arrays] = field(default_factory=list)

    def __post_init__(self) -> None:
        engine, (out, resume, seconds, should_stop, *_) = self.engine, self.resumable
        self.schedule, self._clock_started = engine.schedule, self.began
        self.progress = Progress(self.schedule.epochs, self.schedule.epochs)
        self.best: Weights | None = None
        self.passes = self.passes or [np.arange(engine.data.labels.shape[0], dtype=np.int32)]
        some = np.random.default_rng(self.schedule.seed).permutation(self.passes[0])[:_WATCHED_ROWS]
        self.watched = self.valid or engine.data.take(some)
        engine.start(self.new_network(self.passes[0]))
        if engine.network.near_labels:
            self.before_epoch = Network.mine_near_labels
        if out:
            self.checkpoints = Checkpoints(out, engine)
        if resume:
            self.progress, self.best, self.results = self.checkpoints.restore()
            epoch, steps = self.progress.epoch + 1, self.progress.steps
            logger.info(f"Resuming in epoch {epoch}, after {steps:,} of its steps.")
        engine.prepare_epoch(self._epoch_rows(), self.progress.epoch, self.progress.steps)
        # Once, here, so that compiling them is not counted as evaluation.
        self._check_weights()
        self._evaluate(self.watched)
        self.progress.seconds["compile"] += time.perf_counter() - self.began
        self.pauses = Pauses(seconds if out else 0, should_stop)

    def run(self) -> Network:
        progress = self.progress
        with self.report.training(progress):
            while True:
                self._epochs()
                network = self._finished()
                if progress.refitting or len(self.passes) == 1:
                    return network
                if self.after_pass:
                    with self.clock("ranker"):
                        self.results.append(self.after_pass(network, progress.fold))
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
            logger.info(
                f"Cross-fitting for the reranker: fold {progress.fold + 1} of {len(self.passes) - 1}."
            )
        self.engine.start(self.new_network(rows))

    @functools.cached_property
    def _copy_best(self) -> Callable[[Weights], Weights]:
        has_room = memory.has_room_for_best(self.engine.network)
        return validation.copy_to_devices if has_room else validation.copy_to_host

    def _epoch_rows(self) -> np.ndarray:
        return self.passes[-1 if self.progress.refitting else self.progress.fold]

    def _epochs(self) -> None:
        progress, is_due, rows = self.progress, self.pauses.is_due, self._epoch_rows()
        while progress.epoch < progress.last_epoch:
            if self.before_epoch and not progress.steps:
                with self.clock("train"):
                    self.engine.change(self.before_epoch)
            with self.clock("compile"):  # no sooner, so that the first mining fills the wait
                self.engine.launches[1].result()
            with self.clock("train"):
                first_step = self.engine.steps - progress.steps
                rates = epoch_rates(self.schedule, progress)
                fed = self.groups(self.engine.network) if self.groups else rows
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
        if save and self.resumable.out:
            self._save(stop)
        if stop:
            raise KeyboardInterrupt
        self.pauses.restart(save)

    def _save(self, stopping: bool) -> None:
        self._check_weights()
        self.progress.seconds["train"] += time.perf_counter() - self._clock_started
        if stopping:
            logger.info("Saving a checkpoint before stopping. Another Ctrl-C stops at once.")
        try:
            self.checkpoints.save(
                self.resumable.facts(), self.progress, self.best, self.results, self.resumable.carried
            )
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
        if not (validating or progress.refitting or len(self.passes) == 1):  # it only serves the reranker
            progress.epoch, progress.steps = progress.epoch + 1, 0
            return
        with self.clock("eval"):
            if validating or progress.epoch + 1 == progress.last_epoch:  # these weights may be kept
                self._check_weights()
            metrics = {"valid" if validating else "train": self._evaluate(self.watched)}
            if self.test:
                metrics["test"] = self._evaluate(self.test)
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
        stalled = validation.has_stalled(progress.scores, self.schedule.patience)
        if stalled and progress.epoch < progress.last_epoch:
            # A falling learning rate gets one more epoch in which to reach zero.
            progress.last_epoch = progress.epoch + (self.schedule.decay == "linear")
            logger.info(f"Validation has stopped improving, so epoch {progress.last_epoch} is the last.")
        if validation.is_best(progress.scores, self.watched.labels.shape[0]):
            progress.best_epoch, self.best = progress.epoch, None
            if progress.epoch < progress.last_epoch and (self.after_pass or len(self.passes) == 1):
                self.best = self._copy_best(validation.weights_of(self.engine.network))

    def _evaluate(self, data: Examples) -> dict[str, Any]:
        if scores := self.score(self.engine.network, data):
            return scores
        self._check_weights()
        if self.score(self.engine.network, self.engine.data.take(self.passes[0][:_WATCHED_ROWS])):
            part = "validation" if data is self.valid else "test"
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
