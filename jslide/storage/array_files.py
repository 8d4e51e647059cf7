"""One array as a .npy file, which is written and checked in pieces so that threads can share the work."""

from __future__ import annotations

import io
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jslide.errors import ModelError

PIECE_BYTES = 16 << 20


class Piece(NamedTuple):
    """A range of a file's bytes."""

    start: int
    size: int
    crc32: int


def header(dtype: str, shape: tuple[int, ...]) -> bytes:
    """Its length is a multiple of 64, so that JAX can use the mapped numbers where they lie."""
    stream = io.BytesIO()
    facts = {"descr": _stored(dtype).str, "fortran_order": False, "shape": tuple(map(int, shape))}
    np.lib.format.write_array_header_1_0(stream, facts)
    return stream.getvalue()


def slices_of(array: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """The contents of its file, as flat arrays, each with its first byte's place."""
    start, flat = header(array.dtype.name, array.shape), array.reshape(-1)
    step = max(PIECE_BYTES // array.itemsize, 1)
    rest = [(len(start) + at * array.itemsize, flat[at : at + step]) for at in range(0, len(flat), step)]
    return [(0, np.frombuffer(start, np.uint8)), *rest]


def write_piece(path: Path, start: int, values: np.ndarray) -> Piece:
    if not np.isfinite(values).all():
        raise ModelError(
            f"{path.stem} holds numbers that are not finite, so the model was not saved. "
            "Train again with a lower learning_rate."
        )
    stored = values.view(np.uint16) if values.dtype.name == "bfloat16" else values
    data = np.ascontiguousarray(stored, _stored(values.dtype.name)).view(np.uint8).data
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(data)
    return Piece(start, len(data), zlib.crc32(data))


def is_intact(path: Path, piece: Piece) -> bool:
    with open(path, "rb") as file:  # not through the mapping, which would keep every page resident
        file.seek(piece.start)
        checksum, end = 0, piece.start + piece.size
        for start in range(piece.start, end, 1 << 20):
            checksum = zlib.crc32(file.read(min(end - start, 1 << 20)), checksum)
    return checksum == piece.crc32


def map_array(path: Path, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    if array.dtype != _stored(dtype) or array.shape != shape:
        raise ValueError(f"it holds {array.dtype} {array.shape}, not {dtype} {shape}")
    if dtype != "bfloat16":
        return array
    import ml_dtypes

    return array.view(ml_dtypes.bfloat16)


def _stored(dtype: str) -> np.dtype:
    """The .npy format has no bfloat16, so its bits are stored as integers."""
    stored = np.dtype("uint16" if dtype == "bfloat16" else dtype).newbyteorder("<")
    if stored.kind not in "biuf":
        raise ValueError(f"a model holds only numbers, not {dtype}")
    return stored
