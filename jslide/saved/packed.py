"""Arrays in less room. Each reads as the array that it stands for, so that code need not know of them.

A part stores such an array NAME as the arrays NAME_FIELD, and describes it in its config, under "packed".
"""

from __future__ import annotations

import dataclasses
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jslide.saved.parts import Part

_BLOCK_VALUES = 1 << 20


@dataclass(eq=False)
class ByteTable:
    """A float32 table at a byte a value, with a scale for each row. Rows of zeros take no room."""

    codes: np.ndarray  # [1 + stored rows, width] int8. The first is zeros
    scales: np.ndarray  # [1 + stored rows] float32
    places: np.ndarray  # [rows] int32: where each row is stored

    dtype = np.dtype(np.float32)

    @classmethod
    def of(cls, table: Any, is_kept: np.ndarray | None = None) -> ByteTable:
        """Rows that `is_kept` does not mark become zeros."""
        wanted = np.arange(len(table)) if is_kept is None else np.flatnonzero(is_kept)
        codes = np.zeros((1 + len(wanted), table.shape[1]), np.int8)
        scales = np.zeros(len(codes), np.float32)
        places, stored = np.zeros(len(table), np.int32), 1
        for start in range(0, len(wanted), step := max(_BLOCK_VALUES // table.shape[1], 1)):
            rows = table[ids := wanted[start : start + step]].astype(np.float32)
            is_filled = (steps := np.abs(rows).max(axis=1) / 127) != 0
            own = slice(stored, stored := stored + int(is_filled.sum()))
            codes[own], scales[own] = np.rint(rows[is_filled] / steps[is_filled, None]), steps[is_filled]
            places[ids[is_filled]] = np.arange(own.start, own.stop)
        return cls(codes[:stored], scales[:stored], places)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.codes.shape[1]

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes + self.places.nbytes

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, rows: Any) -> np.ndarray:
        values = self.codes.take(places := self.places[rows], axis=0).astype(np.float32)
        values *= self.scales[places, None]
        return values

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


@dataclass(eq=False)
class Deflated:
    """A vector, compressed without loss, and expanded at first use.

    The first bytes of all values come first, then the second, and so on: high bytes are much alike.
    """

    data: np.ndarray  # uint8
    type: str
    size: int
    is_steps: bool  # it holds each integer less the one before, which is small if they mostly rise
    _expanded: np.ndarray | None = field(default=None, init=False, repr=False)

    @classmethod
    def of(cls, vector: np.ndarray) -> Deflated:
        is_steps = vector.dtype.kind == "i" and 5 * np.count_nonzero(vector[1:] < vector[:-1]) < len(vector)
        values = np.diff(vector, prepend=vector.dtype.type(0)) if is_steps else vector
        planes = (
            np.ascontiguousarray(values, vector.dtype.newbyteorder("<"))
            .view(np.uint8)
            .reshape(-1, vector.itemsize)
        )
        stream = zlib.compressobj(strategy=zlib.Z_RLE)
        data = stream.compress(planes.T.tobytes()) + stream.flush()
        return cls(np.frombuffer(data, np.uint8), vector.dtype.name, len(vector), bool(is_steps))

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.type)

    @property
    def shape(self) -> tuple[int]:
        return (self.size,)

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, places: Any) -> Any:
        return np.asarray(self)[places]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        if self._expanded is None:
            planes = np.frombuffer(zlib.decompress(self.data.data), np.uint8).reshape(
                self.dtype.itemsize, self.size
            )
            values = np.stack(list(planes), axis=1).view(self.dtype.newbyteorder("<"))[:, 0]
            self._expanded = values.cumsum(dtype=self.dtype) if self.is_steps else values
        return np.array(self._expanded, dtype, copy=copy)


_KINDS: dict[str, Any] = {"byte_table": ByteTable, "deflated": Deflated}


def is_packed(array: Any) -> bool:
    return isinstance(array, ByteTable | Deflated)


def expanded(part: Part) -> Part:
    """With ordinary arrays."""
    arrays = {name: np.asarray(array) if is_packed(array) else array for name, array in part.arrays.items()}
    return dataclasses.replace(part, arrays=arrays)


def packed_like(part: Part, like: Part) -> Part:
    """With those arrays packed that are so in `like`."""
    arrays = {
        name: type(old).of(array) if is_packed(old := like.arrays[name]) and array is not old else array
        for name, array in part.arrays.items()
    }
    return dataclasses.replace(part, arrays=arrays)


def to_stored(part: Part) -> Part:
    arrays, packed = dict(part.arrays), dict[str, Any]()
    for name, array in part.arrays.items():
        for kind in (kind for kind, type_ in _KINDS.items() if isinstance(array, type_)):
            packed[name] = {"kind": kind}
            for key in (each.name for each in dataclasses.fields(arrays.pop(name)) if each.init):
                if isinstance(value := getattr(array, key), np.ndarray):
                    arrays[f"{name}_{key}"] = value
                else:
                    packed[name][key] = value
    return (
        dataclasses.replace(part, config=part.config | {"packed": packed}, arrays=arrays) if packed else part
    )


def from_stored(part: Part) -> Part:
    arrays, config = dict(part.arrays), dict(part.config)
    for name, facts in config.pop("packed", {}).items():
        type_ = _KINDS[facts["kind"]]
        keys = (each.name for each in dataclasses.fields(type_) if each.init)
        arrays[name] = type_(*(facts[key] if key in facts else arrays.pop(f"{name}_{key}") for key in keys))
    return dataclasses.replace(part, config=config, arrays=arrays)
