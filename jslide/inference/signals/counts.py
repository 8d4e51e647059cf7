"""How common each label is."""

from __future__ import annotations

from typing import Any

import numpy as np

from jslide.inference.requests import Rows
from jslide.inference.signals.protocol import Evidence
from jslide.saved.parts import Saved


class LabelCounts:
    def __init__(self, saved: Saved) -> None:
        self._counts = saved.label_counts

    def read(self, rows: Rows, backend: Any) -> Evidence:
        def at(some: slice, ids: np.ndarray) -> list[np.ndarray]:
            return [np.log1p(self._counts[ids], dtype=np.float32), self._counts[ids] == 0]

        return Evidence(np.zeros((len(rows.own), 0), np.int32), at)
