"""When the loop looks up from its steps: to read the loss, to save a checkpoint, or to stop."""

from __future__ import annotations

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jslide.ops import processes

_LOOK_SECONDS = 0.5  # between pauses, each of which waits for the device
_ECHO_SECONDS = 0.5  # a wrapper such as `timeout` passes on a signal that the process has had already


class Pauses:
    """Processes have their own clocks and signals, so at each pause they agree on the steps to the next."""

    def __init__(self, checkpoint_seconds: float, should_stop: Callable[[], bool]) -> None:
        self._period, self._should_stop = checkpoint_seconds or math.inf, should_stop
        self._alone = jax.process_count() == 1
        self._steps = self._steps_left = 1
        self.restart(saved=True)

    def is_due(self) -> bool:
        """Called after every step, so it must stay cheap."""
        if self._alone:
            return time.monotonic() >= self._due or self._should_stop()
        self._steps_left -= 1
        return not self._steps_left

    def decide(self) -> tuple[bool, bool]:
        """Whether to save, and whether to stop. Call it once the device has caught up."""
        now = time.monotonic()
        fitting = self._steps * min(_LOOK_SECONDS, self._period) / max(now - self._since, 1e-9)
        steps = max(1, int(min(fitting, 2 * self._steps)))
        saves, stops, proposals = processes.gather(now >= self._save_at, self._should_stop(), steps).T
        self._steps = self._steps_left = int(proposals.min())
        return bool(saves.any() or stops.any()), bool(stops.any())

    def restart(self, saved: bool) -> None:
        """Periods count from the end of a save, so that a slow disk still leaves time to train."""
        self._since = time.monotonic()
        if saved:
            self._save_at = self._since + self._period
        self._due = min(self._since + _LOOK_SECONDS, self._save_at)


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """The first Ctrl-C or SIGTERM asks for a checkpoint and a stop. A second Ctrl-C stops at once."""
    asked: dict[int, float] = {}  # when each signal first came

    def ask(number: int, _: Any) -> None:
        now = time.monotonic()
        if now - asked.setdefault(number, now) > _ECHO_SECONDS and number == signal.SIGINT:
            raise KeyboardInterrupt

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = [signal.signal(number, ask) for number in numbers]
    try:
        yield lambda: bool(asked)
    except KeyboardInterrupt:
        if signal.SIGTERM in asked:
            raise SystemExit(128 + signal.SIGTERM) from None
        raise
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
