"""The scorer's ops in NumPy. They hold no lock and start no thread, so a process that uses them may fork."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.sparse import issparse

from jslide.scoring.arrays import Array, LabelTable, Lists, Padded, Table
from jslide.scoring.ops import SUM_UNIT, HostInputs, Inputs, Outputs, Value

_BATCH_ROWS = 4096  # so many read the same lists of an index often enough to share their products
_PIECE_ROWS, _PIECE_SLOTS = 128, 1 << 15
_CACHED_VALUES = 1 << 16  # a copy of this many is still in the processor's cache when it is used
_MOST_LOGITS = 1 << 22
_CACHED_COLUMNS = 1024
_GROUP = 16
_CELLS_AN_ID = 1024  # a table with more costs more to clear than a search does


class NumpyOps:
    xp = np

    def place(self, stored: Value) -> Value:
        return stored

    def map_batches(
        self, function: Callable[[Inputs], Outputs], inputs: HostInputs, columns: int = 0
    ) -> Outputs:
        """Rows go in the order of their lengths, which keeps the padding small."""
        first = next(iter(inputs.values()))
        count, order = first.shape[0], None
        if count > _PIECE_ROWS and issparse(first):
            order = np.diff(first.indptr).argsort(kind="stable")  # type: ignore[union-attr]
            inputs = {name: each[order] for name, each in inputs.items()}
        lists = {name: Lists.of(each) if issparse(each) else each for name, each in inputs.items()}
        step = max(min(_BATCH_ROWS, _MOST_LOGITS // max(columns, 1)), 1)
        with np.errstate(all="ignore"):  # the caller refuses a row that overflows, by its number
            results = _mapped(function, lists, _slices(count, step))
        return results if order is None else {name: each[order.argsort()] for name, each in results.items()}

    def call(self, function: Callable[..., Outputs], *arguments: Any, **static: Any) -> Outputs:
        return function(self, *arguments, **static)

    def by_pieces(self, function: Callable[[Inputs], Outputs], inputs: Inputs) -> Outputs:
        first = next(iter(inputs.values()))
        if len(first) == 1:
            return function(inputs)
        sizes = np.diff(first.offsets) if isinstance(first, Lists) else np.ones(len(first), int)
        pieces: list[slice] = []
        for piece in _slices(len(first), _PIECE_ROWS):
            step = max(_PIECE_SLOTS // int(sizes[piece].max(initial=1)), 1)
            pieces += _slices(piece.stop, step, piece.start)
        return _mapped(function, inputs, pieces)

    def where_listed(self, function: Callable[[Array], Array], columns: Array, is_listed: Array) -> Array:
        (listed,), result = is_listed.nonzero(), np.zeros(len(is_listed), np.float32)
        for some in _slices(len(listed), _CACHED_COLUMNS):
            result[listed[some]] = function(columns.take(listed[some], 1))
        return result

    def top_k(self, values: Array, k: int) -> tuple[Array, Array]:
        (count, width), rows = values.shape, np.arange(len(values))[:, None]
        if width > 2 * _GROUP * k and count > 1:
            # A maximum costs less than a selection, and the top k lie in the k groups with the top maxima.
            groups = width // _GROUP
            leading, _ = self.top_k(
                values[:, : groups * _GROUP].reshape(count, _GROUP, groups).max(axis=1), k
            )
            members = (leading[:, :, None] + groups * np.arange(_GROUP)).reshape(count, -1)
            indices = np.hstack([members, np.tile(np.arange(groups * _GROUP, width), (count, 1))])
            chosen, best = self.top_k(values[rows, indices], k)
            return indices[rows, chosen], best
        # One integer holds a value and its index, so that a tie goes to the first, as it does in JAX.
        bits = values.view(np.int32)
        keys = (np.where(bits < 0, bits & 0x7FFFFFFF, ~bits).astype(np.int64) << 32) | np.arange(width)
        if width > 4 * k:
            keys.partition(k - 1, axis=1)
            keys = keys[:, :k]
        indices = np.sort(keys, axis=1)[:, :k] & 0xFFFFFFFF
        return indices, values[rows, indices]

    def embed(self, table: Table, rows: Padded) -> Array:
        slots = rows.ids if table.slots is None else table.slots.take(rows.ids)
        weights = rows.values if table.scales is None else rows.values * table.scales.take(slots)
        sums = np.zeros((len(slots), 1, table.codes.shape[1]), np.float32)
        at_once = max(_CACHED_VALUES // sums.shape[2], 1)
        for columns in _slices(slots.shape[1], at_once):
            for some in _slices(len(slots), max(at_once // slots.shape[1], 1)):
                sums[some] += weights[some, None, columns] @ _floats(
                    table.codes.take(slots[some, columns], 0)
                )
        return sums[:, 0]

    def vectors(self, table: Table, ids: Array) -> Array:
        return table.rows(ids)

    def best_labels(self, queries: Array, labels: LabelTable, k: int) -> tuple[Array, Array]:
        rows, ids, best = np.arange(len(queries))[:, None], None, None
        for chunk in _slices(len(labels), max(_MOST_LOGITS // len(queries), 4 * k)):
            logits = _chunk_logits(queries, labels, chunk)
            if best is None:
                ids, best = self.top_k(logits, k)
                continue
            more, logits = _above(logits, best[:, -1:])  # a comparison costs far less than a selection
            chosen, best = self.top_k(np.hstack([best, logits]), k)
            ids = np.hstack([ids, more + chunk.start])[rows, chosen]  # type: ignore[list-item]
        assert ids is not None and best is not None
        return ids.astype(np.int32), best

    def logits(self, queries: Array, labels: LabelTable, ids: Array | None = None) -> Array:
        if ids is None:
            return _chunk_logits(queries, labels, slice(0, len(labels)))
        (filled,), logits = (ids.ravel() >= 0).nonzero(), np.full(ids.size, -np.inf, np.float32)
        wanted, dots = ids.take(filled), np.empty(len(filled), np.float32)
        for some in _slices(len(filled), max(_CACHED_VALUES // queries.shape[1], 1)):
            own = queries if len(queries) == 1 else queries.take(filled[some] // ids.shape[1], 0)
            dots[some] = np.vecdot(_floats(labels.vectors.codes.take(wanted[some], 0)), own)
        logits[filled] = _as_logits(dots, labels, wanted)
        return logits.reshape(ids.shape)

    def products(self, vectors: Array, labels: LabelTable, ids: Array) -> Array:
        dots = np.empty((*ids.shape, vectors.shape[1]), np.float32)
        for some in _slices(len(ids), max(_CACHED_VALUES // (ids.shape[1] * vectors.shape[2]), 1)):
            np.matmul(_floats(labels.vectors.codes.take(ids[some], 0)), vectors[some].mT, out=dots[some])
        return dots.mT * labels.factors.take(ids)[:, None]

    def list_logits(self, queries: Array, labels: LabelTable, members: Array, lists: Array) -> Array:
        if lists.size < 2 * len(members):  # few queries share a list
            return self.logits(queries, labels, members[lists].reshape(len(lists), -1))
        order = lists.ravel().argsort()
        bounds = lists.ravel()[order].searchsorted(np.arange(len(members) + 1)).tolist()
        logits, rows = np.full((lists.size, members.shape[1]), -np.inf, np.float32), order // lists.shape[1]
        for ids, size, start, stop in zip(
            members, (members >= 0).sum(axis=1), bounds, bounds[1:], strict=False
        ):
            if stop > start:
                dots = queries.take(rows[start:stop], 0) @ _floats(labels.vectors.codes.take(ids[:size], 0)).T
                logits[order[start:stop], :size] = _as_logits(dots, labels, ids[:size])
        return logits.reshape(len(lists), -1)

    def log_partition(self, queries: Array, labels: LabelTable) -> Array:
        totals = np.full(len(queries), -np.inf, np.float32)
        for chunk in _slices(len(labels), max(_MOST_LOGITS // len(queries), 1)):
            top = (logits := _chunk_logits(queries, labels, chunk)).max(axis=1)
            totals = np.logaddexp(totals, top + np.log(np.exp(logits - top[:, None]).sum(axis=1)))
        return totals

    def find(self, known: Array, ids: Array) -> Array:
        found = np.full(ids.shape, -1, np.int32)
        for rows in _slices(len(ids), _PIECE_ROWS):
            hits, slots = _matches(known[rows], ids[rows].ravel(), ids.shape[1])
            found[rows].flat[hits] = slots % known.shape[1]
        return np.where(ids < 0, -1, found)

    def list_sums(self, rows: Padded, groups: Array | None, count: int, lists: Lists, labels: Array) -> Array:
        assert lists.values is not None
        entries, owners, sizes = _entries(lists, rows.ids)
        hits, cells = _matches(labels, lists.ids.take(entries), sizes)
        owners = owners.take(hits)
        values = _floats(lists.values.take(entries.take(hits)))
        if groups is not None:
            cells += labels.size * groups.take(owners).astype(np.int64)
        terms = np.square(np.square(np.square(values))), values * rows.values.take(owners)
        sums = [np.bincount(cells, each, count * labels.size) for each in terms]
        return np.array(sums, np.float32).reshape(2, count, *labels.shape)

    def overlaps(
        self, ids: Array, weights: Sequence[Array], powers: Sequence[int], lists: Lists, labels: Array
    ) -> Array:
        assert lists.values is not None
        entries, cells, sizes = _entries(lists, labels)
        hits, slots = _matches(ids, lists.ids.take(entries), sizes)
        cells, values = cells.take(hits), _floats(lists.values.take(entries.take(hits)))
        terms = (
            weight.take(slots) * (values if power == 1 else values**power)
            for weight, power in zip(weights, powers, strict=True)
        )
        sums = [np.bincount(cells, each, labels.size) for each in terms]
        return np.array(sums, np.float32).reshape(len(weights), *labels.shape)

    def best_sums(self, rows: Padded, lists: Lists, k: int) -> Array:
        assert lists.values is not None
        (entries, owners, sizes), count = _entries(lists, rows.ids), len(rows.ids)
        best = np.full((count, k), -1, np.int32)
        if not len(entries):
            return best
        products = _floats(lists.values.take(entries)) * (rows.values.ravel() * SUM_UNIT).take(owners)
        # Each sort is of one integer for each entry: [row | id | product], then [row | -sum | id].
        keys = (np.arange(count) << 52).repeat(sizes)
        keys |= lists.ids.take(entries).astype(np.int64) << 20
        keys |= np.minimum(np.maximum(products, 0), SUM_UNIT).astype(np.int64)
        keys.sort()
        pairs = keys >> 20
        starts = np.concat(([True], pairs[1:] != pairs[:-1])).nonzero()[0]
        sums, pairs = np.minimum(np.add.reduceat(keys & 0xFFFFF, starts), 0xFFFFF), pairs.take(starts)
        keys = ((pairs >> 32 << 52) | ((0xFFFFF - sums) << 32) | (pairs & 0xFFFFFFFF))[sums > 0]
        keys.sort()
        bounds = keys.searchsorted(np.arange(count + 1) << 52)
        slots = bounds[:-1, None] + np.arange(k)
        is_filled = slots < bounds[1:, None]
        best[is_filled] = keys[slots[is_filled]] & 0xFFFFFFFF
        return best


def _slices(stop: int, step: int, start: int = 0) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def _floats(array: Array) -> Array:
    return array.astype(np.float32, copy=False)


def _mapped(function: Callable[[Inputs], Outputs], inputs: Inputs, pieces: list[slice]) -> Outputs:
    if len(pieces) == 1:
        return function(inputs)

    def cut(each: Array | Lists, rows: slice) -> Array | Lists:
        if not isinstance(each, Lists):
            return each[rows]
        offsets = each.offsets[rows.start : rows.stop + 1]
        return Lists(offsets, each.ids, each.values, int((offsets[1:] - offsets[:-1]).max(initial=1)))

    results = [function({name: cut(each, rows) for name, each in inputs.items()}) for rows in pieces]
    return {name: np.concatenate([result[name] for result in results]) for name in results[0]}


def _entries(lists: Lists, keys: Array) -> tuple[Array, Array, Array]:
    """For the lists of `keys` [rows, n]: the entries' indices, their flat keys, and each row's count."""
    starts = lists.offsets.take(keys)
    sizes = (lists.offsets[1:].take(keys) - starts) * (keys >= 0)
    owners = np.arange(keys.size).repeat(flat := sizes.ravel())
    entries = (starts.ravel() - flat.cumsum() + flat).take(owners)
    entries += np.arange(len(entries))
    return entries, owners, sizes.sum(axis=1)


def _matches(known: Array, ids: Array, sizes: Array | int) -> tuple[Array, Array]:
    """The indices of the flat `ids` that their rows of `known` have, and their flat indices in `known`.

    Each row has `sizes` of the `ids`. The known ids are numbered, so that a small table has a cell for each.
    """
    if known.max(initial=0) > _CELLS_AN_ID * (known.size + len(ids)):
        known, ids = _ranks(known, ids)
    flat, slots = known.ravel(), np.arange(1, known.size + 1, dtype=np.int32)
    columns = np.zeros(int(flat.max(initial=0)) + 2, np.int32)  # the last is for -1, and for all larger ids
    columns[flat] = slots
    distinct = flat[columns.take(flat) == slots]
    columns[distinct], columns[-1] = slots[: len(distinct)], 0
    firsts = np.arange(len(known), dtype=np.int32) * (len(distinct) + 1)
    table = np.zeros(len(known) * (len(distinct) + 1), np.min_scalar_type(known.size))
    table[(columns.take(known) + firsts[:, None]).ravel()] = slots
    table[firsts] = 0
    cells = columns.take(ids, mode="clip")
    cells += firsts.repeat(sizes)
    (hits,) = ((found := table.take(cells)) != 0).nonzero()
    return hits, found.take(hits).astype(np.intp) - 1


def _ranks(known: Array, ids: Array) -> tuple[Array, Array]:
    """Both with each id's rank among the known ones. An unknown id gets a rank past theirs."""
    distinct = np.unique(known)
    ranks = distinct.searchsorted(ids)
    is_known = distinct.take(ranks, mode="clip") == ids
    return np.where(known < 0, -1, distinct.searchsorted(known)), np.where(is_known, ranks, len(distinct))


def _as_logits(dots: Array, labels: LabelTable, ids: Array | slice) -> Array:
    dots *= labels.factors[ids]
    if labels.bias is not None:
        dots += labels.bias[ids]
    return dots


def _chunk_logits(queries: Array, labels: LabelTable, chunk: slice) -> Array:
    codes = labels.vectors.codes[chunk]
    step = max(_CACHED_VALUES // codes.shape[1], len(queries))
    products = [queries @ _floats(codes[some]).T for some in _slices(len(codes), step)]
    return _as_logits(products[0] if len(products) == 1 else np.hstack(products), labels, chunk)


def _above(values: Array, floors: Array) -> tuple[Array, Array]:
    """The indices and values in each row that are above its floor, padded with -inf."""
    rows, columns = np.divmod(np.flatnonzero(values > floors), values.shape[1])
    counts = np.diff(rows.searchsorted(np.arange(len(values) + 1)))
    is_filled = np.arange(counts.max()) < counts[:, None]
    indices, found = np.zeros(is_filled.shape, np.int64), np.full(is_filled.shape, -np.inf, np.float32)
    indices[is_filled], found[is_filled] = columns, values[rows, columns]
    return indices, found
