"""The shapes in which a model holds its numbers. An id of -1 marks an empty slot."""

from __future__ import annotations

from dataclasses import dataclass, replace
from types import ModuleType
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.sparse import csr_matrix

from jslide.io.matrices import make_csr, row_sizes
from jslide.storage.trees import Stored

Array: TypeAlias = np.ndarray  # or JAX's, inside the scorer


class Padded(NamedTuple):
    """Sparse rows of one capacity."""

    ids: Array  # [rows, capacity] int32
    values: Array  # [rows, capacity] float32, and 0 in empty slots


@dataclass(frozen=True, eq=False)
class Lists(Stored):
    """A list of ids with values for each key. They lie end to end, and are padded as they are read."""

    offsets: Array  # [keys + 1]
    ids: Array
    values: Array | None
    capacity: int  # no list is longer

    @classmethod
    def of(cls, matrix: csr_matrix) -> Lists:
        """A list for each row. Nothing is copied."""
        return cls(matrix.indptr, matrix.indices, matrix.data, int(row_sizes(matrix).max(initial=1)))

    @classmethod
    def of_ids(cls, matrix: csr_matrix) -> Lists:
        return replace(cls.of(matrix), values=None)

    @classmethod
    def compact(cls, matrix: csr_matrix, capacity: int | None = None) -> Lists:
        """In the narrowest types that will do. The values must be of moderate size."""
        ids = matrix.indices.astype(np.uint16 if matrix.shape[1] < 1 << 16 else np.int32)
        lists = cls.of(matrix)
        return replace(
            lists, ids=ids, values=matrix.data.astype(np.float16), capacity=capacity or lists.capacity
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def check(self) -> None:
        sizes = np.diff(self.offsets)
        fits = self.offsets[0] == 0 and self.offsets[-1] == len(self.ids) and self.ids.min(initial=0) >= 0
        if not (
            fits
            and sizes.min(initial=0) >= 0
            and len(self.ids if self.values is None else self.values) == len(self.ids)
        ):
            raise ValueError("the offsets of some lists do not fit their ids")

    def matrix(self, width: int) -> csr_matrix:
        """SciPy's loops trust their ids, and a checksum shows only that a file is as it was written."""
        if len(self.ids) and self.ids.max() >= width:
            raise ValueError("some lists have ids that the model lacks")
        return make_csr(self.values, self.ids, self.offsets, width)

    def read(
        self, xp: ModuleType, keys: Array | None = None, first: Array | int = 0, count: int = 0
    ) -> Padded:
        """The lists of `keys`, or all, on a new last axis: `count` slots from the `first`, or all of them."""
        starts, stops = self.offsets[:-1], self.offsets[1:]
        if keys is not None:
            starts, stops = starts.take(keys), xp.where(keys < 0, 0, stops.take(keys))
        slots = (starts + first)[..., None] + xp.arange(count or self.capacity, dtype=np.int32)
        if not len(self.ids):
            return Padded(xp.full(slots.shape, -1, np.int32), xp.zeros(slots.shape, np.float32))
        assert self.values is not None
        is_filled = slots < stops[..., None]
        ids, values = (array.take(slots, mode="clip") for array in (self.ids, self.values))
        return Padded(xp.where(is_filled, ids.astype(np.int32), -1), values.astype(np.float32) * is_filled)


@dataclass(frozen=True, eq=False)
class Table(Stored):
    """Vector i is `codes[slot] * scales[slot]`, where `slot` is `slots[i]`, or else i."""

    codes: Array  # [slots, width] int8, or floats if there are no `scales`
    scales: Array | None = None  # [slots] float32
    slots: Array | None = None

    @classmethod
    def of(cls, vectors: Array, in_8_bits: bool, xp: ModuleType = np) -> Table:
        if not in_8_bits:
            return cls(vectors)
        vectors = vectors.astype(np.float32)
        scales = xp.abs(vectors).max(axis=1) / 127
        return cls(xp.rint(vectors / xp.where(scales > 0, scales, 1)[:, None]).astype(np.int8), scales)

    def __len__(self) -> int:
        return len(self.codes if self.slots is None else self.slots)

    def check(self) -> None:
        if self.codes.ndim != 2 or (self.scales is not None and self.scales.shape != self.codes.shape[:1]):
            raise ValueError("a table's scales do not fit it")

    def rows(self, ids: Array | slice = slice(None)) -> Array:
        """In float32, on the host."""
        slots = ids if self.slots is None else self.slots[ids]
        vectors = self.codes[slots].astype(np.float32)
        if self.scales is not None:
            vectors *= self.scales[slots][..., None]
        return vectors

    def take(self, ids: Array) -> Table:
        slots = ids if self.slots is None else self.slots[ids]
        return Table(self.codes[slots], None if self.scales is None else self.scales[slots])

    def with_rows(self, ids: Array, vectors: Array) -> Table:
        """A copy in which these ids, which may be past its end, have these vectors."""
        count = max(len(self), int(ids.max(initial=-1)) + 1)
        table = self.take(np.minimum(np.arange(count), len(self) - 1))
        new = Table.of(vectors, self.scales is not None)
        table.codes[len(self) :], table.codes[ids] = 0, new.codes
        if table.scales is not None:
            table.scales[ids] = new.scales
        return table

    def in_8_bits(self) -> Table:
        if self.scales is not None:
            return self
        blocks = [Table.of(self.codes[at : at + 4096], True) for at in range(0, len(self), 4096)]
        return Table(*(np.concatenate([getattr(b, name) for b in blocks]) for name in ("codes", "scales")))


@dataclass(frozen=True, eq=False)
class LabelTable(Stored):
    """A label's logit is `query . vectors.codes[label] * factors[label] + bias[label]`."""

    vectors: Table
    factors: Array  # [labels] float32
    count: int  # of the labels. A table that is split over devices has more rows
    bias: Array | None = None
    scale: float | None = None  # of the cosine, for which a query has length 1. None for a plain product

    @classmethod
    def of(cls, vectors: Table, bias: Array | None, scale: float | None, xp: ModuleType = np) -> LabelTable:
        factors = xp.ones(len(vectors), np.float32) if vectors.scales is None else vectors.scales
        if scale is not None:
            squares = xp.square(vectors.codes.astype(np.float32)).sum(axis=1)
            factors = factors * scale / xp.sqrt(squares * xp.square(factors) + 1e-12)
        return cls(vectors, factors, len(factors), None if bias is None else bias.astype(np.float32), scale)

    def __len__(self) -> int:
        return self.count

    def check(self) -> None:
        if {len(self.vectors), len(self.factors), len(self if self.bias is None else self.bias)} != {
            len(self)
        }:
            raise ValueError("the labels' vectors, factors and biases differ in number")

    def queries(self, xp: ModuleType, hidden: Array) -> Array:
        """Where a vector is too long for float32, its query is NaN."""
        squares = xp.square(hidden).sum(axis=1, keepdims=True)
        queries = hidden if self.scale is None else hidden / xp.sqrt(squares + 1e-12)
        return xp.where(xp.isfinite(squares), queries, np.nan)

    def scaled(self, ids: Array | slice) -> Array:
        """On the host: the vectors whose products with a query are the logits, but for the bias."""
        return self.vectors.codes[ids].astype(np.float32) * self.factors[ids][:, None]

    def take(self, ids: Array) -> LabelTable:
        bias = None if self.bias is None else self.bias[ids]
        return LabelTable(self.vectors.take(ids), self.factors[ids], len(ids), bias, self.scale)
