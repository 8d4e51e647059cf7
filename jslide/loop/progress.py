"""How far a run has come. With the device's state, this is all that resuming needs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    epochs: int  # that the schedule is laid over
    last_epoch: int  # fewer once validation has stalled
    refitting: bool = False  # this is the last of several passes, over all rows
    fold: int = 0  # the passes that are done
    epoch: int = 0  # finished in this pass
    steps: int = 0  # done in the current epoch
    rows: int = 0  # seen in this pass
    scores: list[float] = field(default_factory=list)  # of validation, after each epoch
    best_epoch: int = 0
    seconds: dict[str, float] = field(default_factory=lambda: {"compile": 0.0, "train": 0.0, "eval": 0.0})
    history: list[dict[str, Any]] = field(default_factory=list)  # the lines of metrics.jsonl
