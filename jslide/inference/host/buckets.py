"""An index of the labels for `search="tables"`: buckets of like vectors, of which a row reads the best."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from jslide.inference.host.labels import LabelTable, best_of, float_rows, slices, top_k
from jslide.io.matrices import make_csr, offsets_of, spans, unit
from jslide.saved.parts import Part

KIND = "label_buckets"
# A query costs its buckets plus its reads, so both are set in proportion to the root of the labels.
_BUCKETS_PER_ROOT, _READS_PER_ROOT = 8, 8
_LEAST_BUCKET, _LEAST_READS, _READS_EACH = 40, 1024, 32
_ROUNDS, _SAMPLES_PER_BUCKET = 2, 16
_BLOCK_VALUES = 1 << 22
_SHARING_ROWS = 64  # this many rows read the same buckets often enough to repay a product for each


class LabelBuckets(NamedTuple):
    means: np.ndarray  # [buckets, width]: a query's product with one, plus its shift, ranks that bucket
    shifts: np.ndarray  # [buckets]
    offsets: np.ndarray  # [buckets + 1]: where each starts in `labels`. None is empty
    labels: np.ndarray  # every id, once

    @classmethod
    def build(cls, table: LabelTable) -> LabelBuckets:
        """By spherical k-means on a sample."""
        count = min(math.ceil(_BUCKETS_PER_ROOT * math.sqrt(len(table))), -(-len(table) // _LEAST_BUCKET))
        spread = np.linspace(0, len(table) - 1, min(count * _SAMPLES_PER_BUCKET, len(table))).astype(int)
        sample = unit(table.vectors(spread))
        sample = unit(sample - (centre := sample.mean(axis=0)))
        centroids, step = sample[:: len(sample) // count][:count], max(_BLOCK_VALUES // count, 1)
        for _ in range(_ROUNDS):
            codes = np.concatenate([(sample[s] @ centroids.T).argmax(1) for s in slices(len(sample), step)])
            members = make_csr(None, codes, np.arange(len(codes) + 1), count).T
            centroids = unit(members @ sample + 1e-3 * centroids)  # an empty bucket stays put
        parts = (unit(table.vectors(some)) - centre for some in slices(len(table), step))
        return cls.of_codes(table, np.concatenate([(part @ centroids.T).argmax(1) for part in parts]))

    @classmethod
    def of_codes(cls, table: LabelTable, codes: np.ndarray) -> LabelBuckets:
        """`codes` has each label's bucket."""
        labels = codes.argsort(kind="stable").astype(np.int32)
        offsets = offsets_of(np.unique(codes, return_counts=True)[1])
        buckets = np.split(labels, offsets[1:-1])
        shifts = [0 if table.bias is None else table.bias[ids].mean() for ids in buckets]
        means = np.array([table.vectors(ids).mean(axis=0) for ids in buckets])
        return cls(means, np.array(shifts, np.float32), offsets, labels)

    @classmethod
    def from_part(cls, part: Part, labels: int) -> LabelBuckets:
        buckets = cls(*(np.asarray(part.arrays[name]) for name in cls._fields))
        if not len(buckets.labels) == buckets.offsets[-1] == labels:
            raise ValueError("its index is of other labels")
        return buckets

    def to_part(self) -> Part:
        return Part(KIND, {}, self._asdict())

    def moved(self, table: LabelTable, origins: np.ndarray) -> LabelBuckets:
        """For a table whose first labels were the ids `origins`. The rest join their nearest buckets."""
        codes = np.arange(len(self.means)).repeat(np.diff(self.offsets))[self.labels.argsort()][origins]
        directions, step = unit(self.means).T, max(_BLOCK_VALUES // len(self.means), 1)
        added = ((table.vectors(s) @ directions).argmax(1) for s in slices(len(table), step, len(origins)))
        return self.of_codes(table, np.concatenate([codes, *added]))

    def search(self, table: LabelTable, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids and logits of the best `k` that each query reads."""
        reads = max(int(_READS_PER_ROOT * math.sqrt(len(table))), _READS_EACH * k, _LEAST_READS)
        if reads >= len(table):
            return table.scan(queries, k, total=False)[:2]
        blocks = slices(len(queries), max(2 * _BLOCK_VALUES // reads, 1))
        ids, logits = zip(*(self._best(table, queries[some], k, reads) for some in blocks), strict=True)
        return np.concatenate(ids), np.concatenate(logits)

    def _best(
        self, table: LabelTable, queries: np.ndarray, k: int, reads: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """A query reads whole buckets, the most promising first, until it has its share."""
        # Enough to fill the share even from buckets of a quarter of the mean size.
        buckets, _ = top_k(
            queries @ self.means.T + self.shifts, max(4 * reads * len(self.means) // len(table), k)
        )
        sizes = self.offsets[buckets + 1] - self.offsets[buckets]
        sizes[sizes.cumsum(axis=1) - sizes >= reads] = 0
        if len(queries) < _SHARING_ROWS:
            ids = _gathered(self.labels, self.offsets[buckets], sizes, -1, k)
            return best_of(ids, table.logits_at(queries, ids), k)
        logits, starts, peaks = self._shared_logits(table, queries, buckets, sizes)
        # The best k labels lie in the k buckets with the highest peaks.
        leading = np.arange(len(queries))[:, None], top_k(peaks, k)[0]
        ids = _gathered(self.labels, self.offsets[buckets[leading]], sizes[leading], -1, k)
        return best_of(ids, _gathered(logits, starts[leading], sizes[leading], -np.inf, k), k)

    def _shared_logits(
        self, table: LabelTable, queries: np.ndarray, buckets: np.ndarray, sizes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """All that are read, by one product a bucket; and where each bucket's start, and their largest."""
        rows, ranks = sizes.nonzero()
        order = buckets[rows, ranks].argsort()
        visits = rows[order], ranks[order]
        read, firsts = np.unique(buckets[visits], return_index=True)
        members = (self.labels[self.offsets[bucket] : self.offsets[bucket + 1]] for bucket in read)
        pairs = zip(members, np.split(visits[0], firsts[1:]), strict=True)
        logits = np.concatenate(
            [
                table.as_logits(queries[own] @ float_rows(table.table, ids).T, ids).ravel()
                for ids, own in pairs
            ]
        )
        starts, peaks = np.zeros_like(sizes), np.full(sizes.shape, -np.inf, np.float32)
        starts[visits] = offsets_of(sizes[visits])[:-1]
        peaks[visits] = np.maximum.reduceat(logits, starts[visits])
        return logits, starts, peaks


def _gathered(
    values: np.ndarray, starts: np.ndarray, sizes: np.ndarray, padding: float, least: int
) -> np.ndarray:
    """Each row's spans [rows, n] of `values`, end to end, in at least `least` columns."""
    totals = sizes.sum(axis=1, keepdims=True)
    found = np.full((len(sizes), max(totals.max(), least)), padding, values.dtype)
    found[np.arange(found.shape[1]) < totals] = values[spans(starts.ravel(), sizes.ravel())[0]]
    return found
