"""Category, numeric and vector columns as named features, about 1 long a row. A missing value has none."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jslide.data.words import Named
from jslide.errors import DataError
from jslide.io.matrices import make_csr, offsets_of

KNOTS = 9
_MOST_DEVIATIONS = 5  # so that one wild number cannot drown the rest of its row


@dataclass(frozen=True)
class Categories:
    """A feature for each value, such as "section=games"."""

    kind: ClassVar[str] = "category"
    column: str

    @classmethod
    def fit(cls, column: str, values: pa.Array) -> Categories:
        return cls(column)

    def encode(self, values: pa.Array) -> Named:
        encoded, sizes = values.flatten().dictionary_encode(), _sizes(values)
        weights = np.repeat(np.maximum(sizes, 1) ** -0.5, sizes)
        matrix = make_csr(
            weights, encoded.indices.to_numpy().copy(), offsets_of(sizes), len(encoded.dictionary)
        )
        matrix.sum_duplicates()
        names = [f"{self.column}={value}" for value in encoded.dictionary.to_pylist()]
        return Named(matrix, pa.array(names, pa.large_string()))


@dataclass(frozen=True)
class Bins:
    """A feature for each of a few quantiles. A number is shared between the two that it lies between."""

    kind: ClassVar[str] = "numeric"
    column: str
    knots: list[float]

    @classmethod
    def fit(cls, column: str, values: pa.Array) -> Bins:
        """A knot is the mean of two adjacent values, so that none gives one row's value away."""
        numbers, knots = np.sort(values.drop_null().to_numpy()), []
        # Where most values are alike, as zeros often are, the distinct ones still get knots among them.
        for each in (numbers, np.unique(numbers)):
            means = each[:-1] / 2 + each[1:] / 2 if len(each) > 1 else each
            knots.append(np.quantile(means, np.linspace(0, 1, KNOTS), method="nearest"))
        return cls(column, np.unique(knots).tolist())

    def encode(self, values: pa.Array) -> Named:
        positions = np.interp(values.drop_null().to_numpy(), self.knots, np.arange(len(self.knots)))
        ids = np.stack([np.floor(positions), np.ceil(positions)], axis=1).astype(np.int32)
        weights = np.stack([1 - positions % 1, positions % 1], axis=1)
        sizes = 2 * values.is_valid().to_numpy(zero_copy_only=False)
        matrix = make_csr(weights.ravel(), ids.ravel(), offsets_of(sizes), len(self.knots))
        matrix.sum_duplicates()
        return Named(matrix, _numbered(self.column, len(self.knots)))


@dataclass(frozen=True)
class Scaled:
    """A feature for each position of a vector, in standard deviations from the mean."""

    kind: ClassVar[str] = "vector"
    column: str
    means: list[float]
    deviations: list[float]

    @classmethod
    def fit(cls, column: str, values: pa.Array) -> Scaled:
        known = values.drop_null()
        vectors = np.ma.masked_invalid(known.flatten().to_numpy().reshape(len(known), -1), copy=False)
        means, deviations = (each(0, np.float64).filled(0) for each in (vectors.mean, vectors.std))
        return cls(column, means.tolist(), np.where(deviations > 0, deviations, 1).tolist())

    def encode(self, values: pa.Array) -> Named:
        sizes, width = _sizes(values), len(self.means)
        if len(other := sizes[(sizes > 0) & (sizes != width)]):
            raise DataError(
                f"the vectors in {self.column!r} have {other[0]} numbers, but those of training had {width}. "
                "Make them in the same way."
            )
        scores = (values.flatten().to_numpy().reshape(-1, width) - self.means) / self.deviations
        scores = np.nan_to_num(scores).clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        # Rows are scaled to length 1, which keeps a vector's size only beside a constant.
        weights = np.pad(scores.astype(np.float32), ((0, 0), (0, 1)), constant_values=1) / (width + 1) ** 0.5
        ids = np.tile(np.arange(width + 1, dtype=np.int32), len(weights))
        matrix = make_csr(weights.ravel(), ids, offsets_of((sizes > 0) * (width + 1)), width + 1)
        return Named(matrix, _numbered(self.column, width + 1))


FieldEncoder = Categories | Bins | Scaled
ENCODERS: dict[str, type[FieldEncoder]] = {"category": Categories, "numeric": Bins, "vector": Scaled}


def _sizes(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def _numbered(column: str, count: int) -> pa.Array:
    return pa.array([f"{column}[{i}]" for i in range(count)], pa.large_string())
