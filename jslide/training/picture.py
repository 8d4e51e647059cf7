"""Draws a run's loss and P@1 against time.

A process of its own does it: importing Matplotlib would stall the threads that score the model.
"""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_PARTS = {"train": "training rows", "valid": "validation", "test": "test"}


def draw(history: Sequence[Mapping[str, Any]], path: Path) -> None:
    command = [sys.executable, "-P", __file__, str(path)]
    done = subprocess.run(command, input=json.dumps(history), capture_output=True, text=True)
    if done.returncode:
        raise OSError(done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}")


def _plot(history: Sequence[Mapping[str, Any]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4))
    left, right = figure.subplots(
        1, 2, gridspec_kw={"left": 0.08, "right": 0.98, "bottom": 0.15, "top": 0.95}
    )
    series = [
        (left, "loss", "training rows"),
        *((right, f"{part}_p@1", name) for part, name in _PARTS.items()),
    ]
    for refit in (False, True):
        for axes, key, name in series:
            lines = [line for line in history if line["refit"] == refit and key in line]
            if lines:
                seconds, values = [line["train_seconds"] for line in lines], [line[key] for line in lines]
                axes.plot(seconds, values, marker=".", label=name + ", refit" * refit)
    for axes, name in ((left, "loss"), (right, "P@1, %")):
        axes.set(xlabel="seconds of training", ylabel=name)
        axes.legend()
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    _plot(json.load(sys.stdin), sys.argv[1])
