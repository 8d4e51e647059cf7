"""The room on a device, for copies that only save time."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import jax

Copy = TypeVar("Copy")


def free_bytes() -> int | None:
    """What JAX may still allocate on a device. None on a CPU."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats["bytes_limit"] - stats["bytes_in_use"] if stats.get("bytes_limit") else None


def if_room(needed: int, make: Callable[[], Copy]) -> Copy | None:
    """None on a CPU, and where memory is short. Also with several processes, which could decide apart."""
    if jax.process_count() > 1 or (free := free_bytes()) is None or needed > free:
        return None
    try:
        return jax.block_until_ready(make())
    except jax.errors.JaxRuntimeError as error:  # on a shared card, `free` counts what others hold
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None
