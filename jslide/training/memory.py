"""Refuses a run that cannot fit, before anything large is allocated."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

import jax

from jslide.config import Config
from jslide.data.dataset import Dataset
from jslide.errors import ConfigError
from jslide.lsh.per_row import PerRowSampler
from jslide.lsh.shared import SharedSampler
from jslide.training.plan import Plan

_SMALL_SHARE = 0.1  # of a card: below it, asking the driver what others use is not worth the wait


def check(plan: Plan, data: Dataset, config: Config) -> bool:
    """Whether the data should live on the device. Raises if the run would not fit."""
    needed, data_bytes = needed_bytes(plan), 8 * (data.features.nnz + data.labels.nnz)
    free = free_bytes(plan, needed + data_bytes)
    resident = config.data_on_device
    if resident is None:  # processes must agree, and their free memory may differ
        resident = jax.process_count() == 1 and 2 * data_bytes < free - needed
    if needed + resident * data_bytes > free:
        raise ConfigError(_message(plan, data, needed + resident * data_bytes, free))
    return resident


def weight_bytes(plan: Plan) -> int:
    """On one device."""
    shapes = plan.shard_shapes().items()
    return sum(math.prod(shape) * (2 if plan.dtype_of(name) == "bfloat16" else 4) for name, shape in shapes)


def needed_bytes(plan: Plan) -> int:
    """An estimate for one device: weights, moments, hash tables and a step's temporary arrays."""
    adam, sampler, hidden = plan.optimizer, plan.sampler, plan.architecture.hidden
    cells = sum(math.prod(shape) for shape in plan.shard_shapes().values())
    rows = sum(shape[0] for shape in plan.shard_shapes().values())
    words = cells * (bool(adam.b1) + plan.dense_updates) + (cells if adam.second_moment == "element" else rows)
    copies = 2 if plan.backend == "pallas" else 6  # XLA gathers and rewrites each moment's rows
    words += copies * plan.feature_capacity * hidden[0]
    slots = sampler.labels
    if isinstance(sampler, SharedSampler | PerRowSampler) and (family := sampler.family):
        words += 2 * family.tables * (family.buckets * sampler.bucket_capacity + sampler.labels)
    if isinstance(sampler, PerRowSampler):
        words += 8 * plan.batch_size * (sampler.capacity + sampler.family.tables * sampler.bucket_capacity)
    else:
        if isinstance(sampler, SharedSampler):
            slots = min(slots, sampler.negatives + plan.label_capacity)
        words += slots * (copies * hidden[-1] + copies // 2 * plan.batch_size)
    return weight_bytes(plan) + 4 * words


def free_bytes(plan: Plan, wanted: int) -> int:
    """What each of this process's devices can still take."""
    devices = jax.local_devices()[:1] if plan.mesh is None else plan.mesh.local_devices
    if not (stats := devices[0].memory_stats()):
        return host_free_bytes() // len(devices)
    free = stats["bytes_limit"] - stats["bytes_in_use"]
    if devices[0].platform == "gpu" and wanted > _SMALL_SHARE * free:
        free = min(free, _card_free_bytes() + stats.get("pool_bytes", 0) - stats["bytes_in_use"])
    return free


def host_free_bytes() -> int:
    free = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 1 << 62
    with contextlib.suppress(OSError):
        if found := re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text()):
            free = int(found[1]) * 1024
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):  # a container's
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path(limit).read_text()))
    return free


def _card_free_bytes() -> int:
    """JAX does not know what other programs hold. Of several visible cards, this takes the emptiest."""
    command = ["nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        command.append(f"--id={visible}")
    try:
        report = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
        return max(map(int, report.stdout.split())) << 20
    except (OSError, ValueError, subprocess.SubprocessError):
        return 1 << 62


def _message(plan: Plan, data: Dataset, needed: int, free: int) -> str:
    shape = plan.architecture
    message = (
        f"training {shape.labels:,} labels and {shape.features:,} features at width {shape.hidden[-1]} needs about "
        f"{needed / 1e9:,.1f} GB a device, and {free / 1e9:,.1f} GB is free."
    )
    sides = (("label", data.labels, data.largest_label_line), ("feature", data.features, data.largest_feature_line))
    for noun, matrix, line in sides:
        if matrix.shape[1] > 100 * matrix.nnz:
            largest = int(matrix.indices.max(initial=0))
            place = f"line {line}" if line else "the data"
            cause = "the header" if largest + 1 < matrix.shape[1] else f"the {noun} id {largest} in {place}"
            message += f" Nearly all of the {noun}s never occur: check {cause}, or number them from 0."
    for settings, smaller in _smaller_plans(plan):
        if needed_bytes(smaller) <= free:
            return f"{message} It would fit with {' '.join('--set ' + setting for setting in settings)}."
    return f"{message} It would take about {math.ceil(plan.shards * needed / max(free, 1))} devices (--set devices=N)."


def _smaller_plans(plan: Plan) -> Iterator[tuple[list[str], Plan]]:
    """Each adds a saving to those before it, the least harmful first."""
    settings = ["data_on_device=false"]
    yield settings, plan
    plan = dataclasses.replace(plan, optimizer=dataclasses.replace(plan.optimizer, b1=0.0, second_moment="row"))
    yield (settings := ["b1=0", "second_moment=row"]), plan
    plan = dataclasses.replace(plan, weights_dtype="bfloat16")
    yield (settings := [*settings, "weights_dtype=bfloat16"]), plan
    while max(hidden := plan.architecture.hidden) > 32:
        hidden = tuple(min(width, max(hidden) // 2) for width in hidden)
        plan = dataclasses.replace(plan, architecture=dataclasses.replace(plan.architecture, hidden=hidden))
        yield [*settings, f"hidden={list(hidden)}".replace(" ", "")], plan
