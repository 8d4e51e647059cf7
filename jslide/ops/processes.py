"""What the processes of one run exchange. All of them must call each of these, in the same order."""

from __future__ import annotations

import json
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def gather(*numbers: int) -> np.ndarray:
    """[processes, numbers] int64."""
    own = np.array(numbers, np.int64)
    if jax.process_count() == 1:
        return own[None]
    halves = multihost_utils.process_allgather(own.view(np.int32))  # JAX would narrow 64 bits
    return np.ascontiguousarray(halves).view(np.int64)


def exchange(value: Any) -> list[Any]:
    """Each process's `value`, which JSON must hold."""
    text = json.dumps(value).encode()
    padded = np.frombuffer(text.ljust(int(gather(len(text)).max())), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def to_host(array: Any) -> np.ndarray:
    if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)
