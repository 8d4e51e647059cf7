"""Runs steps and rebuilds on the devices, without ever waiting for them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.sparse import csr_matrix

from jslide.config.keys import Config
from jslide.data.batches import network_inputs
from jslide.data.dataset import Dataset
from jslide.ops.shards import can_queue
from jslide.training import memory
from jslide.training.feed import Epoch, Feed, Feeder
from jslide.training.plan import make_plan
from jslide.training.programs import compile_programs
from jslide.training.state import TrainState, replicate

_FEEDS_AHEAD = 4  # of data that is not resident. One thread gathers rows more slowly than a card uses them


class _Prepared(NamedTuple):
    epoch: Epoch
    segments: list[range]  # of the steps that are left
    first: Feed | None  # of the first segment, not yet timed


class Engine:
    """Making one checks the memory and compiles. `config` must be resolved."""

    state: TrainState
    tables: Any

    def __init__(self, config: Config, data: Dataset, row_weights: np.ndarray | None = None) -> None:
        self._config, self.plan = config, make_plan(config, data)
        resident = memory.check(self.plan, data, config)
        self._seed = replicate(self.plan, np.uint32(config.seed))
        self._pool = ThreadPoolExecutor(_FEEDS_AHEAD, thread_name_prefix="jslide-feed")

        def send() -> Feed:
            features = network_inputs(data.features, self.plan.architecture.value_power, config.normalize)
            labels = _weighted(data.labels, config.label_weight_power, row_weights)
            self._feeder = Feeder(self.plan, features, labels, config.seed, resident)
            epoch = self._feeder.shuffle(np.arange(1), 0)
            return self._feeder.timed(self._feeder.feed(epoch, range(1)), epoch, 0, (0, 0))

        example = self._pool.submit(send)
        self.programs = compile_programs(self.plan, example, config.reshuffle_rows != config.rebuild_rows)
        self._upcoming: tuple[np.ndarray, tuple[int, int], Future[_Prepared]] | None = None
        self._waits = not can_queue(self.plan.mesh)

    def start(self) -> None:
        """New weights. Call `build_tables` once they are as wanted."""
        self.release()
        scales = np.array([self._config.init_scale, self._config.bias_init_scale], np.float32)
        self.state = self.programs.start(self._seed, replicate(self.plan, scales))

    def release(self) -> None:
        self.state = self.tables = None  # type: ignore[assignment]
        self._upcoming = None

    def build_tables(self) -> None:
        self.tables = None  # so that two sets are never held at once
        self.tables = self.programs.build(self.state, self._seed)

    def prepare_epoch(self, rows: np.ndarray, number: int, steps_done: int = 0) -> Future[_Prepared]:
        """Shuffles and sends its first rows in the background, so that the devices need not wait for that."""

        def prepare() -> _Prepared:
            epoch = self._feeder.shuffle(rows, number)
            segments = list(self._feeder.segments(epoch, steps_done))
            return _Prepared(epoch, segments, self._feeder.feed(epoch, segments[0]) if segments else None)

        if not (self._upcoming and self._upcoming[0] is rows and self._upcoming[1] == (number, steps_done)):
            self._upcoming = rows, (number, steps_done), self._pool.submit(prepare)
        return self._upcoming[2]

    def run_epoch(
        self,
        rows: np.ndarray,
        number: int,
        rates: tuple[float, float],
        steps_done: int = 0,
        rows_seen: int = 0,
    ) -> Iterator[int]:
        """Epoch `number` over `rows`, after its first `steps_done` steps. Gives each step's rows once queued.

        The learning rate goes in a line between `rates`. `rows_seen` in all epochs times the rebuilds.
        """
        epoch, segments, first = self.prepare_epoch(rows, number, steps_done).result()
        self._upcoming = None
        first_step, sizes = int(self.state.step) - steps_done, np.diff(epoch.bounds).tolist()
        later: deque[Future[Feed]] = deque()

        def timed(steps: range, feed: Feed | None = None) -> Feed:
            feed = feed or self._feeder.feed(epoch, steps)
            return self._feeder.timed(feed, epoch, first_step + steps.start, rates)

        for index, steps in enumerate(segments):
            feed = later.popleft().result() if index else timed(steps, first)
            for ahead in segments[index + 1 + len(later) : index + _FEEDS_AHEAD]:
                later.append(self._pool.submit(timed, ahead))
            # Not sooner: its thread competes with this one, so the devices should have work queued.
            prepare_at = None if later else steps[len(steps) // 2]
            for step in steps:
                self.state = self.programs.step(self.state, self.tables, feed)
                self._rebuild_if_due(rows_seen, rows_seen := rows_seen + sizes[step])
                if step == prepare_at:
                    self.prepare_epoch(rows, number + 1)
                if self._waits:
                    jax.block_until_ready((self.state, self.tables))
                yield sizes[step]

    def _rebuild_if_due(self, before: int, after: int) -> None:
        rebuild, reshuffle = self._config.rebuild_rows, self._config.reshuffle_rows
        assert rebuild and reshuffle
        if self.tables is None:
            return
        if before // reshuffle != after // reshuffle:
            self.build_tables()
        elif before // rebuild != after // rebuild:
            self.tables = self.programs.rebuild(self.state, self._seed, self.tables)


def _weighted(labels: csr_matrix, power: float, row_weights: np.ndarray | None) -> csr_matrix:
    """`labels` with each one's weight in the loss as its value."""
    counts = np.diff(labels.indptr)
    weights = np.maximum(counts, 1) ** -float(power)
    if row_weights is not None:
        weights *= row_weights / row_weights.mean()
    return csr_matrix(
        (np.repeat(weights.astype(np.float32), counts), labels.indices, labels.indptr), labels.shape
    )
