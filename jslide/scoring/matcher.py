"""Components that find labels in a row's text, on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from jslide.scoring.arrays import Array
from jslide.scoring.component import Batch, Evidence, HostComponent, Rows
from jslide.scoring.ops import HostInputs, Ops


class Matcher(HostComponent):
    """Its first signal is "bonus", which a model with no reranker adds to the logit.

    `read` gives each row's "labels" [rows, n], by falling bonus, and their "values" [rows, n, signals]. The
    signals of any other label are 0.
    """

    names: ClassVar[tuple[str, ...]]  # of the signals
    capacity: ClassVar[int]  # the most labels of a row that have signals
    proposals: ClassVar[int]

    def padded(
        self, rows: Rows, labels: Sequence[Sequence[int] | Array], values: Sequence[Array]
    ) -> HostInputs:
        """From each row's labels, best first. JAX needs one shape, but NumPy is spared the empty slots."""
        width = min(max(map(len, labels)) + 1, self.capacity) if rows.ops.xp is np else self.capacity
        ids = np.full((len(labels), width), -1, np.int32)
        signals = np.zeros((len(labels), width, len(self.names)), np.float32)
        for row, own in enumerate(labels):
            if count := min(len(own), width):
                ids[row, :count], signals[row, :count] = own[:count], values[row][:count]
        return {"labels": ids, "values": signals}

    def evidence(self, ops: Ops, batch: Batch) -> Evidence:
        return self.looked_up(ops, batch.inputs["labels"], batch.inputs["values"])

    def looked_up(self, ops: Ops, known: Array, values: Array) -> Evidence:
        def signals(labels: Array) -> dict[str, Array]:
            is_match = (labels[:, :, None] == known[:, None]).astype(np.float32)
            found = is_match @ values
            return {name: found[:, :, at] for at, name in enumerate(self.names)}

        return Evidence((known[:, : self.proposals],), signals)
