"""How the processes of one run come to the same decisions. With one process nothing is exchanged."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jslide.errors import ConfigError


def gather(*numbers: int) -> np.ndarray:
    """[processes, numbers] int64. Every process must call this, in step with the others."""
    own = np.array(numbers, np.int64)
    if jax.process_count() == 1:
        return own[None]
    halves = multihost_utils.process_allgather(own.view(np.int32))  # JAX would narrow 64 bits
    return np.ascontiguousarray(halves).view(np.int64)


def check_alike(facts: Mapping[str, Any]) -> None:
    """Processes that differ would wait for each other for ever, or train one model on two numberings."""
    checksums = gather(*(zlib.crc32(json.dumps(value).encode()) for value in facts.values()))
    if names := [name for name, each in zip(facts, checksums.T, strict=True) if len(set(each)) > 1]:
        raise ConfigError(
            f"the processes differ in {', '.join(names)}. Give each the same command and the same files, "
            "with an --out that they all share."
        )
