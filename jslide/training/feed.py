"""Gets an epoch's rows to the device, where each step assembles its own batch from them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from jslide.data.batches import cut_batches
from jslide.io.matrices import offsets_of
from jslide.ops.assemble import RowQueue
from jslide.training.plan import Plan
from jslide.training.state import replicate

_SEGMENT_ENTRIES = 1 << 22  # of data that is not resident: large enough to hide each transfer's overhead


class Feed(NamedTuple):
    """What a run of consecutive steps reads. The values of `labels` are their weights in the loss."""

    features: RowQueue
    labels: RowQueue
    bounds: Any  # int32: step `first_step + i` takes the queued rows from bounds[i] up to bounds[i + 1]
    first_row: Any  # of the epoch
    seed: Any  # uint32
    first_step: Any = None
    rate: Any = None  # [2] float32: the learning rate as the epoch starts, and its change a row


class Epoch(NamedTuple):
    order: np.ndarray
    totals: list[np.ndarray]  # of the features and of the labels, along `order`
    bounds: np.ndarray

    @property
    def steps(self) -> int:
        return len(self.bounds) - 1


class Feeder:
    """If `resident`, the matrices go to the device once; otherwise a few batches at a time."""

    def __init__(
        self, plan: Plan, features: csr_matrix, labels: csr_matrix, seed: int, resident: bool
    ) -> None:
        self._plan, self._seed, self._matrices = plan, seed, (features, labels)
        self._capacities = plan.feature_capacity, plan.label_capacity
        self._lengths = [np.diff(matrix.indptr) for matrix in self._matrices]
        self._entries = None
        rows = features.shape[0]
        # No epoch has more steps than rows, so this is room for any of them.
        self._steps = rows if resident else min(rows, max(1, _SEGMENT_ENTRIES // sum(self._capacities)))
        self._queued = min(rows, self._steps * plan.batch_size)
        if resident:
            self._entries = replicate(
                plan, [_entries(matrix, max(matrix.nnz, 1)) for matrix in self._matrices]
            )

    def shuffle(self, rows: np.ndarray, number: int) -> Epoch:
        """The same for the same seed and epoch `number`."""
        order = np.random.default_rng([self._seed, number]).permutation(rows)
        totals = [offsets_of(lengths[order]) for lengths in self._lengths]
        return Epoch(order, totals, cut_batches(totals, self._capacities, self._plan.batch_size))

    def segments(self, epoch: Epoch, done: int = 0) -> Iterator[range]:
        """The epoch's steps after the first `done`, as runs that fit one feed each."""
        return (range(s, min(s + self._steps, epoch.steps)) for s in range(done, epoch.steps, self._steps))

    def feed(self, epoch: Epoch, steps: range) -> Feed:
        """All but the step count and the rates, which may not be known yet: `timed` adds them."""
        bounds = epoch.bounds[steps.start : steps.stop + 1]
        start, stop = int(bounds[0]), int(bounds[-1])
        rows, queues = epoch.order[start:stop], []
        for side, matrix in enumerate(self._matrices):
            totals = epoch.totals[side][start : stop + 1] - epoch.totals[side][start]
            if self._entries is None:
                entries = replicate(self._plan, _entries(matrix[rows], self._steps * self._capacities[side]))
                starts = totals[:-1]
            else:
                entries, starts = self._entries[side], matrix.indptr[rows]
            places = _padded(starts, self._queued), _padded(totals, self._queued + 1)
            queues.append(RowQueue(*entries, *replicate(self._plan, places)))
        rest = _padded(bounds - start, self._steps + 1), np.int32(start), np.uint32(self._seed)
        return Feed(*queues, *replicate(self._plan, rest))

    def timed(self, feed: Feed, epoch: Epoch, first_step: int, rates: tuple[float, float]) -> Feed:
        """`first_step` is the count of steps before `feed`, and `rates` are those at the epoch's two ends."""
        rate = np.array([rates[0], (rates[1] - rates[0]) / len(epoch.order)], np.float32)
        step, rate = replicate(self._plan, (np.int32(first_step), rate))
        return feed._replace(first_step=step, rate=rate)


def _entries(matrix: csr_matrix, size: int) -> tuple[np.ndarray, np.ndarray]:
    return _padded(matrix.indices[: matrix.nnz], size), _padded(matrix.data[: matrix.nnz], size, np.float32)


def _padded(array: np.ndarray, size: int, dtype: type = np.int32) -> np.ndarray:
    array = np.asarray(array, dtype)
    return array if len(array) == size else np.pad(array, (0, size - len(array)))
