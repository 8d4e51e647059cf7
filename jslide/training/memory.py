"""Refuses a run that cannot fit, before anything large is allocated."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import math
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jslide.config.keys import Config
from jslide.data.dataset import Dataset
from jslide.errors import ConfigError
from jslide.inference.device_index import SCRATCH_BYTES
from jslide.lsh.per_row import PerRowSampler
from jslide.lsh.shared import SharedSampler
from jslide.ops.embedding import is_nearly_dense
from jslide.training import processes
from jslide.training.plan import Plan, make_plan

logger = logging.getLogger("jslide")

_SMALL_SHARE = 0.1  # of a card: below it, asking the driver what others use is not worth the wait
_FEW_IDS = 100_000  # so many cost little, even if unused
_CONTAINER_FILES = (  # the limit, and where the use stands, in each version of cgroups
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat", "total_rss"),
)


def check(plan: Plan, data: Dataset, config: Config) -> bool:
    """Whether the data should live on the device. Raises if the run would not fit."""
    needed, data_bytes = _run_bytes(plan, config), 8 * (data.features.nnz + data.labels.nnz)
    free = int(processes.gather(free_bytes(plan, needed + data_bytes)).min())
    resident = 2 * data_bytes < free - needed if config.data_on_device is None else config.data_on_device
    if needed + resident * data_bytes > free:
        shape = plan.architecture
        raise ConfigError(
            f"training {shape.labels:,} labels and {shape.features:,} features at width {shape.hidden[-1]} "
            f"needs about {_size(needed + resident * data_bytes)} a device, and {_size(free)} is free. "
            f"{''.join(hint + ' ' for hint in _stray_ids(data))}{_remedy(plan, data, config, free)}"
        )
    if _validates(config) and not _shares_host_memory() and not _is_ample(plan, free - needed):
        best = weight_bytes(plan) * plan.shards // jax.process_count()
        if best > (free := int(processes.gather(host_free_bytes()).min())):
            raise ConfigError(
                f"validation keeps the best weights on the host, which takes {_size(best)}, and "
                f"{_size(free)} is free there. Train without it: --set valid_rows=0, and no --valid."
            )
    if not data.declared:
        for hint in _stray_ids(data):
            logger.warning(hint)
    return resident


def has_room_for_best(plan: Plan) -> bool:
    """Whether devices that hold the state can spare a copy of the weights, which is faster than the host."""
    if _shares_host_memory():
        return False
    return _is_ample(plan, int(processes.gather(free_bytes(plan, weight_bytes(plan))).min()))


def is_roomy(plan: Plan) -> bool:
    """Whether the run would go on unharmed if the vote took half of what its one device has left."""
    wanted = 4 * needed_bytes(plan) + 2 * SCRATCH_BYTES
    return plan.mesh is None and free_bytes(plan, wanted) > wanted


def check_disk(plan: Plan, data: Dataset, config: Config, out: Path) -> None:
    """Before training, since a model that cannot be saved is all lost."""
    needed = weight_bytes(dataclasses.replace(plan, mesh=None))
    needed += bool(config.neighbours) * 8 * data.features.nnz  # the kept rows, without their index
    usage = shutil.disk_usage(next(path for path in (out, *out.absolute().parents) if path.exists()))
    # A mounted object store may report no size at all.
    if needed > (free := int(processes.gather(usage.free if usage.total else 1 << 62).min())):
        raise ConfigError(
            f"the model will take at least {_size(needed)}, and the disk of {out} has {_size(free)} free. "
            "Make room, or choose another --out."
        )


def weight_bytes(plan: Plan) -> int:
    """On one device."""
    shapes = plan.shard_shapes().items()
    return sum(math.prod(shape) * jnp.dtype(plan.dtype_of(name)).itemsize for name, shape in shapes)


def needed_bytes(plan: Plan) -> int:
    """An estimate for one device: weights, moments, hash tables and a step's temporary arrays."""
    adam, sampler, hidden = plan.optimizer, plan.sampler, plan.architecture.hidden
    cells = sum(math.prod(shape) for shape in plan.shard_shapes().values())
    rows = sum(shape[0] for shape in plan.shard_shapes().values())
    words = cells * (bool(adam.b1) + plan.dense_updates) + (
        cells if adam.second_moment == "element" else rows
    )
    copies = 2 if plan.backend == "pallas" else 6  # XLA gathers and rewrites each moment's rows
    features = plan.shard_shapes()["input_table"][0]
    if is_nearly_dense(plan.batch_size, plan.feature_capacity, features):
        words += features * (copies * hidden[0] + plan.batch_size)
    else:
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
    for limit, usage, field in _CONTAINER_FILES:
        with contextlib.suppress(OSError, ValueError):
            used = re.search(rf"(?m)^{field} (\d+)", Path(usage).read_text())  # not files, which give way
            free = min(free, int(Path(limit).read_text()) - (int(used[1]) if used else 0))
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


def _shares_host_memory() -> bool:
    return jax.default_backend() == "cpu"


def _is_ample(plan: Plan, spare: int) -> bool:
    """The margin is for the temporary arrays of steps and of scoring."""
    return spare > weight_bytes(plan) + needed_bytes(plan)


def _validates(config: Config) -> bool:
    return bool(config.valid or config.valid_rows)


def _run_bytes(plan: Plan, config: Config) -> int:
    """On a CPU, the best weights and the label counts take the same memory as the rest."""
    if not _shares_host_memory():
        return needed_bytes(plan)
    counts = 8 * plan.architecture.labels // plan.shards
    return needed_bytes(plan) + _validates(config) * weight_bytes(plan) + counts


def _stray_ids(data: Dataset) -> Iterator[str]:
    for noun, matrix, line in (
        ("label", data.labels, data.largest_label_line),
        ("feature", data.features, data.largest_feature_line),
    ):
        if matrix.shape[1] > max(100 * matrix.nnz, _FEW_IDS):
            largest = int(matrix.indices.max(initial=0))
            place = f"line {line}" if line else "the data"
            cause = "the header" if largest + 1 < matrix.shape[1] else f"the {noun} id {largest} in {place}"
            yield f"Nearly all of the {noun}s never occur: check {cause}, or number them from 0."


def _remedy(plan: Plan, data: Dataset, config: Config, free: int) -> str:
    savings: dict[str, Any] = {}
    for saving in _savings(plan, config):
        savings |= {key: value for key, value in saving.items() if value != getattr(config, key)}
        smaller = dataclasses.replace(config, **savings)
        if savings and _run_bytes(make_plan(smaller, data), smaller) <= free:
            words = (key + "=" + re.sub('[ "]', "", json.dumps(value)) for key, value in savings.items())
            return f"It would fit with --set {' '.join(words)}"
    devices = max(plan.shards + 1, math.ceil(plan.shards * _run_bytes(plan, config) / max(free, 1)))
    return f"It would take about {devices:,} such devices (--set devices=N)."


def _savings(plan: Plan, config: Config) -> Iterator[dict[str, Any]]:
    """Each adds to those before it, the least harmful first."""
    if config.data_on_device:
        yield {"data_on_device": False}
    batch_size = plan.batch_size
    # Where the scores of a batch, not the weights, take most of the room.
    while batch_size > 32 and needed_bytes(dataclasses.replace(plan, batch_size=batch_size)) > 1.5 * (
        needed_bytes(dataclasses.replace(plan, batch_size=0))
    ):
        yield {"batch_size": (batch_size := batch_size // 2)}
    yield {"second_moment": "row"}
    yield {"b1": 0}
    yield {"weights_dtype": "bfloat16"}
    hidden = plan.architecture.hidden
    while max(hidden) > 32 and not config.init_from:
        yield {"hidden": (hidden := tuple(min(width, max(hidden) // 2) for width in hidden))}


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"
