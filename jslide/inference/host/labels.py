"""A head's label vectors in NumPy: their logits, and the best of them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from jslide.inference.logs import logsumexp
from jslide.io.matrices import unit

_CACHED_VALUES = 1 << 17  # a copy of this many is still in the processor's cache when it is used
_CHUNK_LOGITS = 1 << 22
_GROUP = 16


def is_plain(table: Any) -> bool:
    """Whether products can read it where it lies."""
    return isinstance(table, np.ndarray) and table.dtype == np.float32


def float_rows(table: Any, rows: slice | np.ndarray) -> np.ndarray:
    return table[rows].astype(np.float32, copy=False)


class LabelTable:
    """A logit is `query . table[label] * factors[label] + bias[label]`. The table is never copied whole.

    `scale` is that of cosines, or None for dot products.
    """

    def __init__(self, table: Any, bias: np.ndarray | None, scale: float | None) -> None:
        self.table, self.bias, self.scale = table, bias if bias is None else bias.astype(np.float32), scale
        self._piece = max(_CACHED_VALUES // table.shape[1], 1)
        self.factors = np.ones(len(table), np.float32)
        for some in slices(len(table), self._piece) if scale is not None else ():
            part = float_rows(table, some)
            self.factors[some] = scale / np.sqrt(np.einsum("nd,nd->n", part, part) + 1e-12)

    def __len__(self) -> int:
        return len(self.factors)

    def queries(self, hidden: np.ndarray) -> np.ndarray:
        return hidden if self.scale is None else unit(hidden)

    def vectors(self, ids: slice | np.ndarray) -> np.ndarray:
        """Those whose products with a query are the logits, but for the bias."""
        return float_rows(self.table, ids) * self.factors[ids, None]

    def logits(self, queries: np.ndarray, labels: slice = slice(None)) -> np.ndarray:
        if is_plain(self.table):
            return self.as_logits(queries @ self.table[labels].T, labels)
        start, stop, _ = labels.indices(len(self))
        pieces = slices(stop, self._piece, start)
        return self.as_logits(np.hstack([queries @ float_rows(self.table, p).T for p in pieces]), labels)

    def logits_at(self, queries: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Of `ids` [rows, n], with -inf for -1."""
        dots = np.empty(ids.shape, np.float32)
        for columns in slices(ids.shape[1], self._piece):
            for rows in slices(len(ids), max(self._piece // ids.shape[1], 1)):
                vectors = float_rows(self.table, ids[rows, columns])
                dots[rows, columns] = (vectors @ queries[rows, :, None])[..., 0]
        return np.where(ids < 0, -np.inf, self.as_logits(dots, ids)) if ids.size else dots

    def as_logits(self, dots: np.ndarray, ids: slice | np.ndarray) -> np.ndarray:
        """In place."""
        dots *= self.factors[ids]
        if self.bias is not None:
            dots += self.bias[ids]
        return dots

    def scan(self, queries: np.ndarray, k: int, total: bool) -> tuple[Any, Any, Any]:
        """The ids and logits of each query's best `k`, and if `total` the logsumexp of all; or None."""
        found: Any = None  # the best so far
        totals = None
        for chunk in slices(len(self), max(_CHUNK_LOGITS // len(queries), 4 * k)):
            logits = self.logits(queries, chunk)
            if found:  # few labels beat those, and a comparison costs far less than a selection
                (ids, best), (places, more) = found, _above(logits, found[1][:, -1:])
                found = best_of(np.hstack([ids, places + chunk.start]), np.hstack([best, more]), k)
            elif k:
                found = top_k(logits, k)
            if total:
                own = logsumexp(logits)[:, 0]
                totals = own if totals is None else np.logaddexp(totals, own)
        return (found[0].astype(np.int32), found[1], totals) if k else (None, None, totals)


def _above(values: np.ndarray, floors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places and values in each row that are NaN or above its floor, padded with -inf."""
    rows, columns = np.divmod(np.flatnonzero(~(values <= floors)), values.shape[1])
    counts = np.bincount(rows, minlength=len(values))
    filled = np.arange(counts.max()) < counts[:, None]
    places, found = np.zeros(filled.shape, np.int64), np.full(filled.shape, -np.inf, values.dtype)
    places[filled], found[filled] = columns, values[rows, columns]
    return places, found


def slices(stop: int, step: int, start: int = 0) -> Iterator[slice]:
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def top_k(values: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The places and values of each row's largest `k`, largest first."""
    (count, width), rows = values.shape, np.arange(len(values))[:, None]
    if width > 4 * _GROUP * k and values.size > _CACHED_VALUES // 8:
        # A maximum costs far less than a selection, and the largest k lie in the k groups with the largest.
        groups = width // _GROUP
        leading, _ = top_k(values[:, : groups * _GROUP].reshape(count, _GROUP, groups).max(axis=1), k)
        members = (leading[:, :, None] + groups * np.arange(_GROUP)).reshape(count, -1)
        places = np.hstack([members, np.tile(np.arange(groups * _GROUP, width), (count, 1))])
        return best_of(places, values[rows, places], k)
    if width > k:
        places = values.argpartition(width - k, axis=1)[:, -k:]
        return best_of(places, values[rows, places], k)
    places = (-values).argsort(axis=1, kind="stable")
    return places, values[rows, places]


def best_of(ids: np.ndarray, values: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """`top_k`, with the `ids` at those places."""
    places, best = top_k(values, k)
    return ids[np.arange(len(ids))[:, None], places], best
