"""One array as a .npy file, written and checked in pieces by several threads."""

from __future__ import annotations

import functools
import io
import math
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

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


def write_piece(path: Path, start: int, data: bytes | memoryview) -> Piece:
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(data)
    return Piece(start, len(data), zlib.crc32(data))


def write_jobs(path: Path, array: Any, shape: tuple[int, ...]) -> Iterator[Callable[[], Piece]]:
    """Jobs that write this process's part of `array`, cut to `shape`, after the header that `path` has."""
    offset = len(header(array.dtype.name, shape))
    row_bytes = array.dtype.itemsize * math.prod(shape[1:])
    step = max(PIECE_BYTES // max(row_bytes, 1), 1)

    def write(block: Any, first: int, start: int, stop: int) -> Piece:
        rows = np.ascontiguousarray(_fetch(block, start, step)[: stop - start])
        if not _is_finite(rows):
            raise ModelError(
                f"{path.stem} holds numbers that are not finite, so the model was not saved. "
                "Train again with a lower learning_rate."
            )
        stored = rows.view(np.uint16) if rows.dtype.name == "bfloat16" else rows
        data = stored.astype(_stored(rows.dtype.name), copy=False).reshape(-1).view(np.uint8).data
        return write_piece(path, offset + (first + start) * row_bytes, data)

    for first, block in _own_blocks(array):
        real = min(len(block), shape[0] - first) if row_bytes else 0
        for start in range(0, real, step):
            yield functools.partial(write, block, first, start, min(start + step, real))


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


def _is_finite(rows: np.ndarray) -> bool:
    if rows.dtype.name == "bfloat16":  # far faster by its bits
        return bool((rows.view(np.uint16) & 0x7FFF).max() < 0x7F80)
    return rows.dtype.kind != "f" or bool(np.isfinite(rows).all())


def _own_blocks(array: Any) -> list[tuple[int, Any]]:
    """The first row of each block that this process must write, and the block."""
    if isinstance(array, np.ndarray):
        return [(0, array)]
    return [(s.index[0].start or 0, s.data) for s in array.addressable_shards if s.replica_id == 0]


def _fetch(block: Any, start: int, size: int) -> np.ndarray:
    """Rows from `start` on, on the host: `size` of them, or all that are left."""
    if isinstance(block, np.ndarray) or len(block) <= size or block.device.platform == "cpu":
        return np.asarray(block)[start : start + size]
    # Every piece has the same shape, so that a device compiles this once.
    return np.asarray(block.take(np.arange(start, start + size), axis=0, mode="clip"))
