"""An index of the labels for `search="tables"`: buckets of like vectors, of which a row reads the best."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from jslide.inference.host.labels import LabelTable, best_of, float_rows, slices
from jslide.io.matrices import make_csr, offsets_of, spans, unit
from jslide.saved.parts import Part

KIND = "label_buckets"
# A query costs its buckets plus its reads, so both are set in proportion to the root of the labels.
_BUCKETS_PER_ROOT, _READS_PER_ROOT = 8, 16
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
        ids, logits = zip(
            *(best_of(*self._read(table, queries[some], reads), k) for some in blocks), strict=True
        )
        return np.concatenate(ids), np.concatenate(logits)

    def _read(self, table: LabelTable, queries: np.ndarray, reads: int) -> tuple[np.ndarray, np.ndarray]:
        """Ids and logits [queries, reads], from the most promising bucket on. The last is cut short."""
        ranked = (-(queries @ self.means.T + self.shifts)).argsort(axis=1)
        sizes = np.diff(self.offsets)[ranked]
        sizes = np.minimum(sizes, reads + sizes - sizes.cumsum(axis=1))
        rows, ranks = np.nonzero(sizes > 0)
        buckets, sizes = ranked[rows, ranks], sizes[rows, ranks]
        places, starts = spans(self.offsets[buckets], sizes)
        ids = self.labels[places].reshape(len(queries), reads)
        if len(queries) < _SHARING_ROWS:
            return ids, table.logits_at(queries, ids)
        dots, order = np.empty(ids.size, np.float32), buckets.argsort()
        for visits in np.split(order, np.flatnonzero(np.diff(buckets[order])) + 1):
            depths, first = np.arange(sizes[visits].max()), self.offsets[buckets[visits[0]]]
            products = queries[rows[visits]] @ float_rows(table.table, self.labels[first + depths]).T
            is_read = depths < sizes[visits, None]
            dots[(starts[visits, None] + depths)[is_read]] = products[is_read]
        return ids, table.as_logits(dots.reshape(ids.shape), ids)
