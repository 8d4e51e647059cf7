"""The padded gather-dot, over rows of packed bytes."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jslide.ops.byte_dots import BYTES, byte_of
from jslide.ops.sparse import PAD
from jslide.ops.triton.launch import launch, load, power_of_two, span, store

_SLOTS, _WARPS = 32, 1  # of a program
_STEP_SLOTS, _STEP_WORDS = 8, 128  # few slots, so that the empty end of a bucket can be skipped


def dots(queries: jax.Array, words: jax.Array, ids: jax.Array) -> jax.Array:
    size, tiles = power_of_two(words.shape[1], 16, _STEP_WORDS), pl.cdiv(ids.shape[1], _SLOTS)

    def kernel(queries: Any, words: Any, ids: Any, out: Any) -> None:
        row, tile = jax.lax.div(pl.program_id(0), tiles), jax.lax.rem(pl.program_id(0), tiles)
        parts = [span(start, size)[None, :] for start in range(0, words.shape[1], size)]
        query = [[load(queries, row, jnp.int32(n), columns) for n in range(BYTES)] for columns in parts]

        def score(labels: jax.Array) -> jax.Array:
            total = jnp.zeros((_STEP_SLOTS, size), jnp.int32)
            for columns, quarters in zip(parts, query, strict=True):
                found = load(words, labels[:, None], columns)
                for number, quarter in enumerate(quarters):
                    total += byte_of(found, number) * quarter
            return total.sum(axis=1)

        for first in range(0, _SLOTS, _STEP_SLOTS):
            slots = span(tile * _SLOTS + first, _STEP_SLOTS)
            labels = load(ids, row, slots, other=PAD)
            store(out, row, slots, value=jax.lax.cond(labels.min() == PAD, jnp.zeros_like, score, labels))

    out = jax.ShapeDtypeStruct(ids.shape, jnp.int32)
    return launch(kernel, "byte_dots", (len(ids) * tiles,), out, warps=_WARPS)(queries, words, ids)
