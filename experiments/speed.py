"""Milliseconds a training step, feeding and rebuilds included, beside the full-softmax baseline.

    python experiments/speed.py                  # the two headline settings
    python experiments/speed.py --all            # every case
    python experiments/speed.py small --profile  # one case, with the time of each kernel
    python experiments/speed.py --baselines jax torch full  # also beside what a user might run instead

All data is synthetic, with the shape of a public benchmark. Each case prints one JSON line.
"""

from __future__ import annotations

import argparse
import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import dense_baseline
import jax
import jax.numpy as jnp
import numpy as np
import sampled_baselines
from scipy import sparse
from shaped import SHAPES, make_shaped
from top_k import milliseconds

import jslide
from jslide.cli.jax_setup import prepare_jax
from jslide.components.network.architecture import Architecture
from jslide.config.files import parse_assignments, read_settings_file
from jslide.config.keys import Config
from jslide.data.dataset import Dataset
from jslide.loop.engine import Engine
from jslide.loop.feed import BatchLayout, Examples, Feeder
from jslide.ops.backend import use_backend
from jslide.ops.shards import ONE_SHARD
from jslide.training.defaults import resolve
from jslide.training.run import start_engine

CONFIGS = Path(__file__).parent.parent / "configs"
WINDOWS = 4  # timed apart, so that a stall of the host can be told from a slow step
SMALL = {"batch_size": 256, "hidden": [128], "active_labels": 16_384}
LARGE = {"batch_size": 1024, "hidden": [512], "active_labels": 32_768}
LONG_RUN = {"defaults_for": "gpu", "epochs": 100}  # the steps never end, so the engine is not to expect few
DRAWN = {"hard_negatives": 0}  # they are mined between epochs, which the timed steps know nothing of
COMPACT = {"weights_dtype": "bfloat16", "second_moment": "row", "b1": 0}


class Case(NamedTuple):
    shape: str
    settings: dict[str, Any]
    heavy_tails: bool = False
    labels: int | None = None  # spread the shape's labels over this many; no baseline fits then


CASES = {
    "small": Case("amazon-670k", SMALL),
    "large": Case("amazon-670k", LARGE),
    "small-xla": Case("amazon-670k", {**SMALL, "backend": "xla"}),
    "large-xla": Case("amazon-670k", {**LARGE, "backend": "xla"}),
    "small-streamed": Case("amazon-670k", {**SMALL, "data_on_device": False}),
    "small-heavy-tails": Case("amazon-670k", SMALL, heavy_tails=True),
    "large-heavy-tails": Case("amazon-670k", LARGE, heavy_tails=True),
    "gslide-amazon": Case("amazon-670k", read_settings_file(CONFIGS / "gslide-amazon-670k.json")),
    "wiki-small": Case("wikilshtc-325k", SMALL),
    "wiki-large": Case("wikilshtc-325k", LARGE),
    "gslide-wiki": Case("wikilshtc-325k", read_settings_file(CONFIGS / "gslide-wikilshtc-325k.json")),
    "6.7m-labels": Case("amazon-670k", SMALL, labels=6_700_910),
    "30m-labels": Case("amazon-670k", SMALL, labels=30_000_000),
    "200m-labels": Case("amazon-670k", SMALL | COMPACT, labels=200_000_000),
}


def case_data(case: Case, data: Dataset) -> Dataset:
    features, labels = data.features, data.labels
    if case.heavy_tails:  # join runs of rows, of Pareto length, and cut the rest short, keeping the mean
        wanted = np.minimum(np.random.default_rng(0).pareto(1.5, features.shape[0]) + 1, 200)
        offsets = np.round(np.append(0, wanted.cumsum()) * features.nnz / wanted.sum()).astype(np.int32)
        features = sparse.csr_matrix((features.data, features.indices, offsets), features.shape, copy=True)
        features.sum_duplicates()
    if case.labels:
        spread = (labels.indices * np.int64(case.labels) // labels.shape[1]).astype(np.int32)
        labels = sparse.csr_matrix((labels.data, spread, labels.indptr), (labels.shape[0], case.labels))
    return Dataset(features, labels)


@functools.cache
def baseline_ms(shape: str, batch: int, width: int) -> float:
    """The faster of its float32 and bfloat16 versions."""
    size = SHAPES[shape]
    arguments = argparse.Namespace(
        features=size.features,
        labels=size.labels,
        hidden=width,
        batch=batch,
        features_per_row=round(size.features_per_row),
        labels_per_row=round(size.labels_per_row),
        steps=20,
    )
    return min(
        dense_baseline.milliseconds_per_step(arguments, dtype) for dtype in (jnp.float32, jnp.bfloat16)
    )


@functools.cache
def ceilings() -> tuple[float, float]:
    """The bytes a millisecond that a large copy moves, and the operations that a bfloat16 product does."""
    size = 8192 if jax.default_backend() == "gpu" else 512
    square = jax.random.normal(jax.random.key(0), (size, size), jnp.bfloat16)
    long = jnp.ones((4 * size, size), jnp.float32)
    copy_ms = milliseconds(jnp.negative, long, calls=5)
    product_ms = milliseconds(jnp.dot, square, square, calls=5)
    return 2 * long.nbytes / copy_ms, 2 * size**3 / product_ms


def roofline_ms(config: Config, data: Dataset) -> float:
    """Three products, and the touched rows: read once to score, then read and written with their moments."""
    batch = data.features[np.random.default_rng(0).permutation(data.features.shape[0])[: config.batch_size]]
    rows, width = len(np.unique(batch.indices)) + config.active_labels, config.hidden[-1]
    weight = 2 if config.mixed_precision or config.weights_dtype == "bfloat16" else 4
    moments = 4 * (bool(config.b1) + (config.second_moment == "element"))
    moved = rows * width * (3 * weight + 2 * moments)
    bandwidth, rate = ceilings()
    return moved / bandwidth + 6 * config.batch_size * config.active_labels * width / rate


def endless_steps(engine: Engine, rows: int, rate: float) -> Iterator[int]:
    order, seen = np.arange(rows, dtype=np.int32), 0
    for epoch in itertools.count():
        yield from engine.run_epoch(order, epoch, (rate, rate), rows_seen=seen)
        seen += rows


@contextlib.contextmanager
def on_a_busy_core() -> Iterator[None]:
    """This thread shares one core with a process that never sleeps. Linux only."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as loop:
        try:
            yield
        finally:
            loop.kill()
            os.sched_setaffinity(0, cores)


def other_ms(name: str, case: Case, data: Dataset, seconds: float) -> float:
    if name == "full":
        return measure(case._replace(settings=case.settings | {"sampler": "full"}), data, seconds)["step_ms"]
    batch, (width,), active = (case.settings[key] for key in ("batch_size", "hidden", "active_labels"))
    return sampled_baselines.milliseconds_per_step(name, batch, width, active)


def measure(
    case: Case, data: Dataset, seconds: float, profile: bool = False, busy: bool = False
) -> dict[str, Any]:
    """A window is about `seconds` of whole rebuild periods. A batch that closes early counts by its rows."""
    config = resolve(Config.from_settings(case.settings), data)
    with use_backend(config.backend):
        began = time.perf_counter()
        architecture, engine = start_engine(config, data)
        engine.start(architecture.build(config.seed))
    steps = endless_steps(engine, data.features.shape[0], config.learning_rate)

    def run(count: int) -> int:
        rows = next(total for total in itertools.accumulate(steps) if total >= count * config.batch_size)
        jax.block_until_ready((engine.leaves, engine.tables))
        return rows

    period = -(-config.rebuild_rows // config.batch_size)
    concurrent.futures.wait(engine.launches.values())
    run(period + 1)
    compiled = time.perf_counter()
    run(period)
    count = period * max(1, round(seconds / (time.perf_counter() - compiled)))

    def timed_windows() -> Iterator[float]:
        for _ in range(WINDOWS):
            start = time.perf_counter()
            rows = run(count)
            yield round((time.perf_counter() - start) / rows * config.batch_size * 1e3, 4)

    windows, more = list(timed_windows()), {}
    if busy:
        with on_a_busy_core():
            more["busy_step_ms"] = round(sum(timed_windows()) / WINDOWS, 4)
    step_ms = sum(windows) / WINDOWS
    start = time.perf_counter()
    for _ in range(5):
        engine.rebuild()
        jax.block_until_ready(engine.tables)
    rebuild_ms = (time.perf_counter() - start) / 5 * 1e3
    if profile:
        print_kernels(run, 20)
    is_finite, memory = bool(np.isfinite(engine.get()[1].loss)), jax.devices()[0].memory_stats() or {}
    engine.release()  # measuring the roofline bound needs room
    return {
        "step_ms": round(step_ms, 4),
        "windows_ms": windows,
        **more,
        "roofline_ms": round(roofline_ms(config, data), 4) if config.sampler == "shared" else None,
        "rebuild_ms": round(rebuild_ms, 2),
        "rebuild_share": round(rebuild_ms / period / step_ms, 3),
        "epoch_seconds": round(step_ms * data.features.shape[0] / config.batch_size / 1e3, 2),
        "compile_seconds": round(compiled - began, 1),
        "finite": is_finite,
        "process_peak_gb": round(memory.get("peak_bytes_in_use", 0) / 1e9, 1),
    }


def own_loop(case: Case, data: Dataset, seconds: float) -> float:
    """Milliseconds a step of the loop in docs/library.md, on the command's modules and batches."""
    config = resolve(Config.from_settings(case.settings), data)
    architecture, examples = Architecture.of(config, data), Examples(data.features, data.labels)
    adam = dataclasses.replace(architecture.head["optimizer"], learning_rate=config.learning_rate)
    words = jslide.RowTable(data.features.shape[1], config.hidden[-1], adam, rngs=jax.random.key(0))
    head = jslide.SampledHead(**architecture.head.copy({"optimizer": adam}), rngs=jax.random.key(1))
    layout, period = BatchLayout.of(examples, config.batch_size), -(-config.rebuild_rows // config.batch_size)
    feeder = Feeder(layout, examples, ONE_SHARD, 0, resident=True)
    epoch = feeder.shuffle(np.arange(data.labels.shape[0]), 0)
    feed = feeder.timed(feeder.feed(epoch, range(epoch.steps)), epoch, 0, (1, 1))
    batch = jax.jit(layout.batch)
    batches = [batch(feed, step % epoch.steps)[0][:2] for step in range(period)]

    @jax.jit(donate_argnames=("words", "head"))
    def step(words: Any, head: Any, x: Any, y: Any) -> Any:
        sums_grad, update = jax.grad(head.loss, has_aux=True)(words(x), y)
        words.update(words.gradient(x, sums_grad))
        head.update(update)
        return words, head

    times = []
    while sum(times[1:]) < WINDOWS * seconds:
        start = time.perf_counter()
        for _ in range(5):
            for x, y in batches:
                words, head = step(words, head, x, y)
            head.rebuild()
        jax.block_until_ready(head)
        times.append(time.perf_counter() - start)
    return float(np.mean(times[1:])) / (5 * period) * 1e3


def print_kernels(run: Callable[[int], Any], steps: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            run(steps)
        planes = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb")))).planes
        lines = [
            line for plane in planes if "GPU" in plane.name for line in plane.lines if "Stream" in line.name
        ]
        events = sorted((e.start_ns, e.duration_ns, e.name) for line in lines for e in line.events)
    times: dict[str, float] = collections.defaultdict(float)
    for _, duration, name in events:
        times[re.sub(r"loop_|input_|_fusion", "", name)[:36]] += duration / steps / 1e3
    print(f"{len(events) / steps:.0f} kernels a step, {sum(times.values()):.0f} us; in order, in us:")
    print(", ".join(f"{name} {us:.1f}" for name, us in times.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--own-loop", action="store_true", help="also time a loop over the public modules")
    parser.add_argument("--busy", action="store_true", help="also time it on a core that a busy loop shares")
    parser.add_argument("--baselines", nargs="+", default=[], choices=["jax", "torch", "full"])
    parser.add_argument("--seconds", type=float, default=0.6, help="of each timed window")
    parser.add_argument("--fraction", type=float, default=1.0, help="share of the rows to make")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    names = list(CASES) if arguments.all else arguments.cases or ["small", "large"]
    made = {
        shape: make_shaped(SHAPES[shape], arguments.fraction) for shape in {CASES[n].shape for n in names}
    }
    if "torch" in arguments.baselines:  # leaves it room on the GPU
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    prepare_jax()
    for name in names:
        settings = LONG_RUN | DRAWN | CASES[name].settings | parse_assignments(arguments.set)
        case = CASES[name]._replace(settings=settings)
        data = case_data(case, made[case.shape])
        result = measure(case, data, arguments.seconds, arguments.profile, arguments.busy)
        if arguments.own_loop:
            result["own_loop_ms"] = round(own_loop(case, data, arguments.seconds), 4)
        for other in arguments.baselines if name in ("small", "large") else ():
            ms = other_ms(other, case, data, arguments.seconds)
            result |= {f"{other}_ms": round(ms, 3), f"{other}_speed_up": round(ms / result["step_ms"], 2)}
        if not case.labels:
            baseline = baseline_ms(case.shape, case.settings["batch_size"], case.settings["hidden"][0])
            result |= {"baseline_ms": round(baseline, 3), "speed_up": round(baseline / result["step_ms"], 2)}
        print(json.dumps({"case": name, "device": jax.devices()[0].device_kind, **result}), flush=True)


if __name__ == "__main__":
    main()
