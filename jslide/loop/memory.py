"""How much memory a network takes, and how much is free."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from jslide.nn.network import Network
from jslide.nn.variables import TrainingState, partition_specs
from jslide.ops import processes
from jslide.ops.shards import WHOLE, Shards

_SMALL_SHARE = 0.1  # of a GPU: below it, asking the driver what others use is not worth the wait
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_CGROUP_VERSIONS = (  # the controller, its folder, the limit's file, and the field that has the use
    ("", "", "memory.max", "anon"),
    (r"[^:]*\bmemory\b[^:]*", "memory", "memory.limit_in_bytes", "total_rss"),
)


def has_room_for_best(network: Network) -> bool:
    """Whether devices that hold the state can spare a copy of the weights, which is faster than the host."""
    wanted = weight_bytes(network) + state_bytes(network)  # with a margin, for steps and scoring
    return not shares_host_memory() and free_bytes(network.head.shards, weight_bytes(network)) > wanted


def state_bytes(network: Network, kinds: Any = ...) -> int:
    """On one device, of the variables that the Flax filter `kinds` picks."""
    state, count = nnx.state(network, kinds), network.head.shards.count
    arrays = zip(jax.tree.leaves(state), jax.tree.leaves(partition_specs(state)), strict=True)
    return sum(x.size * x.dtype.itemsize // (1 if spec == WHOLE else count) for x, spec in arrays)


def weight_bytes(network: Network) -> int:
    return state_bytes(network, nnx.Not(TrainingState))


def free_bytes(shards: Shards, wanted: int) -> int:
    """What every device can still take."""
    devices = jax.local_devices()[:1] if shards.mesh is None else shards.mesh.local_devices
    stats = devices[0].memory_stats()
    free = stats["bytes_limit"] - stats["bytes_in_use"] if stats else host_free_bytes() // len(devices)
    if stats and devices[0].platform == "gpu" and wanted > _SMALL_SHARE * free:
        free = min(free, _gpu_free_bytes() + stats.get("pool_bytes", 0) - stats["bytes_in_use"])
    return int(processes.gather(free).min())


def host_free_bytes() -> int:
    free = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 1 << 62
    with contextlib.suppress(OSError):
        if found := re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text()):
            free = int(found[1]) * 1024
    for limit, usage, field in _cgroup_files():
        with contextlib.suppress(OSError, ValueError):
            used = re.search(rf"(?m)^{field} (\d+)", Path(usage).read_text())  # not files, which give way
            free = min(free, int(Path(limit).read_text()) - (int(used[1]) if used else 0))
    return free


def _cgroup_files() -> Iterator[tuple[Path, Path, str]]:
    """The limit and the use of this process's cgroup and of each above it, as Slurm and systemd nest them."""
    own = ""
    with contextlib.suppress(OSError):
        own = _OWN_CGROUPS.read_text()
    for controller, root, limit, field in _CGROUP_VERSIONS:
        found = re.search(rf"(?m)^\d+:{controller}:/(.*)$", own)
        group = Path(found[1] if found else "")
        for folder in (_CGROUPS / root / each for each in (group, *group.parents)):
            yield folder / limit, folder / "memory.stat", field


def _gpu_free_bytes() -> int:
    """JAX does not know what other programs hold. Of several visible GPUs, this takes the emptiest."""
    command = ["nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        command.append(f"--id={visible}")
    try:
        report = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
        return max(map(int, report.stdout.split())) << 20
    except (OSError, ValueError, subprocess.SubprocessError):
        return 1 << 62


def shares_host_memory() -> bool:
    return jax.default_backend() == "cpu"
