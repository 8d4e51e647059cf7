"""Runs commands side by side, each on a device of its own. This process never starts JAX."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jslide.errors import ConfigError
from jslide.io.parallel import thread_count

logger = logging.getLogger("jslide")

_POLL_SECONDS = 0.05
_PROBE = "import jax; print(jax.default_backend(), jax.local_device_count())"


class Command(NamedTuple):
    name: str
    arguments: Sequence[str]
    output: Path  # written anew
    log: Path  # appended to


def device_environments(limit: int | None) -> list[dict[str, str]]:
    """For each device, what confines a process to it. The default is every GPU, or one job on a CPU."""
    platform, count = _probe()
    if platform == "cpu":
        most, noun = max(count, thread_count()), "CPU cores"
    else:  # only GPUs can be handed out one by one
        most, noun = count if platform == "gpu" else 1, f"{platform.upper()} devices"
    if limit is not None and limit > most:
        raise ConfigError(f"--devices is {limit}, but the number of usable {noun} is {most}. Lower it.")
    if platform != "gpu":
        return [{}] * (limit or 1)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else list(map(str, range(count)))
    return [{"CUDA_VISIBLE_DEVICES": gpu.strip()} for gpu in gpus[: limit or count]]


def run_all(
    commands: Sequence[Command],
    devices: Sequence[dict[str, str]],
    ended: Callable[[Command, int], None],
) -> int | None:
    """Calls `ended` with each exit status. Gives the number of the signal that stopped the rest, if one did.

    A signal is passed on as SIGTERM, at which a job saves and exits. A second Ctrl-C kills the jobs.
    """
    waiting, told = deque(commands), 0
    running: dict[int, tuple[Command, subprocess.Popen[bytes]]] = {}
    with _caught_signals() as signals:
        try:
            while running or (waiting and not signals):
                for slot, device in enumerate(devices):
                    if slot not in running and waiting and not signals:
                        command = waiting.popleft()
                        running[slot] = command, _start(command, device)
                        logger.info(f"Started {command.name} on device {slot}.")
                time.sleep(_POLL_SECONDS)
                if told < min(len(signals), 2):
                    told += 1
                    logger.info("Killing the jobs." if told == 2 else "Stopping the jobs, which save first.")
                    for _, process in running.values():
                        process.kill() if told == 2 else process.terminate()
                for slot, (command, process) in list(running.items()):
                    if (status := process.poll()) is not None:
                        del running[slot]
                        if status == 0 or not told:
                            ended(command, status)
        finally:
            for _, process in running.values():
                process.terminate()
            for _, process in running.values():
                process.wait()
        return signals[0] if signals else None


def _start(command: Command, device: dict[str, str]) -> subprocess.Popen[bytes]:
    with open(command.output, "wb") as output, open(command.log, "ab") as log:
        return subprocess.Popen(
            command.arguments,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=log,
            env=os.environ | device,
            start_new_session=True,  # so that a terminal's Ctrl-C comes to this process alone
        )


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    signals: list[int] = []

    def catch(number: int, _: object) -> None:
        if number == signal.SIGINT or not signals:
            signals.append(number)

    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    # One that is ignored, as under nohup, stays so.
    before = {n: signal.signal(n, catch) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield signals
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _probe() -> tuple[str, int]:
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    done = subprocess.run([sys.executable, "-c", _PROBE], env=environment, capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise ConfigError(f"JAX does not start ({cause}). Fix its install, or set JAX_PLATFORMS=cpu.")
    platform, count = done.stdout.split()[-2:]
    return platform, int(count)
