"""Runs steps and rebuilds on the devices, without ever waiting for them."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx

from jslide.loop.feed import BatchLayout, Epoch, Examples, Feed, Feeder
from jslide.loop.step import Totals, Trainer, TrainState
from jslide.nn.network import Network
from jslide.nn.variables import SamplerState, partition_specs
from jslide.ops.backend import GPU_KERNELS, NO_TUNING, current_backend, use_backend

LAUNCH_STEPS = 8  # that a GPU is given at once in a long run, if no rebuild falls among them
_FEEDS_AHEAD = 4  # of data that is not resident. One thread gathers rows more slowly than a GPU uses them
_LONG_RUN_STEPS = 5000  # a shorter run does not repay tracing a second program


class Schedule(NamedTuple):
    epochs: int
    batch_size: int
    learning_rate: float  # multiplies those of the optimizers
    decay: str  # "linear" or "constant"
    seed: int
    patience: int = 0
    rebuild_rows: int = 0
    reshuffle_rows: int = 0


class _Prepared(NamedTuple):
    epoch: Epoch
    segments: list[range]  # of the steps that are left
    first: Feed | None  # of the first segment, not yet timed


class Engine:
    """The constructor starts to compile the step and to send the data. `network` gives only the shapes.

    It holds the state, with its totals, and the sampler's as flat lists of arrays, which are quick to pass.
    """

    def __init__(
        self,
        network: Network,
        optimizer: optax.GradientTransformation,
        data: Examples,
        schedule: Schedule,
        resident: bool,
    ) -> None:
        self.data, self.schedule = data, schedule
        self.shards, self.backend = network.head.shards, current_backend()
        self._pool = ThreadPoolExecutor(_FEEDS_AHEAD, thread_name_prefix="jslide-feed")
        self.trainer = Trainer(nnx.graphdef(network), optimizer, BatchLayout.of(data, schedule.batch_size))
        feeder = self._pool.submit(Feeder, self.trainer.layout, data, self.shards, schedule.seed, resident)
        self.release()

        def placed(shape: Any, spec: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=self.shards.sharding(spec))

        blank = jax.eval_shape(
            lambda state: self.trainer.start(nnx.merge(self.trainer.graph, state)), nnx.state(network)
        )
        state, totals, sampler = jax.tree.map(placed, blank, partition_specs(blank))
        (shapes, tree), (tables, sampler_tree) = jax.tree.flatten((state, totals)), jax.tree.flatten(sampler)
        self._trees, self._shardings = (tree, sampler_tree), tuple(shape.sharding for shape in shapes)
        # They compile side by side. None is traced again: another shape raises.
        step, rebuild = jitted(self.trainer, self._trees, self._shardings, self.backend)
        kinds = {False, schedule.reshuffle_rows != schedule.rebuild_rows} if tables else ()
        self.rebuilds = {
            same: self._pool.submit(rebuild.lower(shapes, tables * same).compile) for same in kinds
        }
        self._feeder = feeder.result()
        epoch = self._feeder.shuffle(np.arange(1), 0)
        example = self._feeder.timed(self._feeder.feed(epoch, range(1)), epoch, 0, (0, 0))
        many = launch_steps(schedule, len(data.labels.indptr) // self.trainer.layout.size)
        self.launches = {
            n: self._pool.submit(step.lower(shapes, tables, example, n).compile) for n in sorted({1, many})
        }

    def start(self, network: Network) -> None:
        """Takes over the network's arrays, and starts their optimizer afresh, and its sampler."""
        self.set(*self.trainer.start(network))
        self.rebuild()

    def set(self, state: TrainState, totals: Totals, sampler: Any) -> None:
        self.leaves = jax.device_put(jax.tree.leaves((state, totals)), list(self._shardings))
        self.tables = jax.tree.leaves(sampler)
        # From here on they are counted on the host, since asking the devices would wait for them.
        self.steps = int(self.trainer.network(state, sampler).head.steps)

    def get(self) -> tuple[TrainState, Totals, Any]:
        """The next step takes these arrays away."""
        return *jax.tree.unflatten(self._trees[0], self.leaves), jax.tree.unflatten(
            self._trees[1], self.tables
        )

    def change(self, function: Callable[[Network], None]) -> None:
        """Keeps what `function` does to the network."""
        (state, totals, sampler), network = self.get(), self.network
        function(network)
        self.set(state._replace(network=nnx.state(network, nnx.Not(SamplerState))), totals, sampler)

    def release(self) -> None:
        self.leaves, self.tables = [], []
        self._upcoming: tuple[np.ndarray, tuple[int, int], Future[_Prepared]] | None = None

    @property
    def network(self) -> Network:
        return self.trainer.network(*self.get()[::2])

    def rebuild(self, same_hashes: bool = False) -> None:
        if self.rebuilds:
            self.tables = self.tables * same_hashes  # frees them first, if they are not needed
            self.tables = self.rebuilds[same_hashes].result()(self.leaves, self.tables)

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
        """Epoch `number` over `rows`, after its first `steps_done` steps. Gives each launch's rows.

        The learning rates' factor goes in a line between `rates`. `rows_seen` so far times the rebuilds.
        """
        epoch, segments, first = self.prepare_epoch(rows, number, steps_done).result()
        self._upcoming, waits = None, not self.shards.can_queue
        if not steps_done:
            state, totals, _ = self.get()
            self.leaves = jax.tree.leaves((state, totals._replace(loss=self.shards.put(np.float32(0)))))
        first_step, bounds = self.steps - steps_done, epoch.bounds.tolist()
        later: deque[Future[Feed]] = deque()

        def timed(steps: range, feed: Feed | None = None) -> Feed:
            feed = feed or self._feeder.feed(epoch, steps)
            return self._feeder.timed(feed, epoch, first_step + steps.start, rates)

        for index, steps in enumerate(segments):
            feed = later.popleft().result() if index else timed(steps, first)
            for ahead in segments[index + 1 + len(later) : index + _FEEDS_AHEAD]:
                later.append(self._pool.submit(timed, ahead))
            # Not sooner: its thread competes with this one, so the devices should have work queued.
            prepare_at, step = None if later else steps[len(steps) // 2], steps.start
            while step < steps.stop:
                count = self._launch_size()
                if step + count > steps.stop or self._due(rows_seen, bounds[step + count - 1] - bounds[step]):
                    count = 1
                self.leaves = self.launches[count].result()(self.leaves, self.tables, feed)
                size = bounds[step + count] - bounds[step]
                if due := self._due(rows_seen, size):
                    self.rebuild(same_hashes=due == "rebuild")
                if prepare_at in range(step, step + count):
                    self.prepare_epoch(rows, number + 1)
                if waits:
                    jax.block_until_ready((self.leaves, self.tables))
                step, rows_seen, self.steps = step + count, rows_seen + size, self.steps + count
                yield size

    def _launch_size(self) -> int:
        """Single steps run while the longer program compiles, unless other processes must keep in step."""
        most = max(self.launches)
        return most if self.launches[most].done() or jax.process_count() > 1 else 1

    def _due(self, rows_seen: int, more: int) -> str | None:
        """What falls due for the hash tables within the next `more` rows."""
        for name, period in (
            ("reshuffle", self.schedule.reshuffle_rows),
            ("rebuild", self.schedule.rebuild_rows),
        ):
            if self.rebuilds and period and rows_seen // period != (rows_seen + more) // period:
                return name
        return None


def launch_steps(schedule: Schedule, epoch_steps: int) -> int:
    """A GPU does a small step sooner than a host can launch one, so a long run launches several at once."""
    is_long = epoch_steps * schedule.epochs >= _LONG_RUN_STEPS
    return LAUNCH_STEPS if is_long and jax.default_backend() != "cpu" else 1


@functools.lru_cache(maxsize=16)
def jitted(
    trainer: Trainer, trees: tuple[Any, Any], shardings: tuple[Any, ...], backend: str
) -> tuple[Any, Any]:
    """A launch of the trainer's steps, and its rebuild, on flat lists of arrays."""

    @jax.jit
    def step(leaves: list[jax.Array], tables: list[jax.Array], feed: Feed) -> list[jax.Array]:
        (state, totals), sampler = map(jax.tree.unflatten, trees, (leaves, tables))
        with use_backend(backend):
            return jax.tree.leaves(trainer.step(state, totals, sampler, feed))

    def launch(leaves: list[jax.Array], tables: list[jax.Array], feed: Feed, count: int) -> list[jax.Array]:
        for _ in range(count):  # not a loop on the device, so that a step can start before the last has ended
            leaves = step(leaves, tables, feed)
        return leaves

    def rebuild(leaves: list[Any], tables: list[Any]) -> list[jax.Array]:
        """With no `tables`, under new hash functions."""
        (state, _), sampler = map(jax.tree.unflatten, trees, (leaves, tables or [None] * trees[1].num_leaves))
        with use_backend(backend):
            return jax.tree.leaves(trainer.rebuild(state, sampler, same_hashes=bool(tables)))

    compiler: dict[str, Any] = dict(NO_TUNING) if backend in GPU_KERNELS else {}
    if backend in GPU_KERNELS and not any(shardings):
        # A step is some fifty kernels, most of them tiny, which a CUDA graph can then run side by side.
        compiler["xla_gpu_command_buffer_scheduling_mode"] = "CONCURRENT"
    options: dict[str, Any] = {"donate_argnums": 0, "keep_unused": True, "compiler_options": compiler}
    return jax.jit(launch, static_argnums=3, out_shardings=list(shardings), **options), jax.jit(rebuild)
