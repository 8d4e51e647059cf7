"""Tiles of logits, which stay in registers."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jslide.ops.triton.launch import dot, load, power_of_two, span
from jslide.ops.triton.product import DEPTH, TILE


class Tiling(NamedTuple):
    """A program for each tile of `hidden @ labels.T`."""

    shape: tuple[int, int]  # of a tile
    counts: tuple[int, int]  # of the tiles, along each axis

    @classmethod
    def of(cls, hidden: jax.Array, labels: jax.Array) -> Tiling:
        rows, slots = power_of_two(len(hidden), 16, TILE), power_of_two(len(labels), 16, TILE)
        return cls((rows, slots), (pl.cdiv(len(hidden), rows), pl.cdiv(len(labels), slots)))

    @property
    def grid(self) -> tuple[int]:
        return (self.counts[0] * self.counts[1],)

    def place(self) -> tuple[jax.Array, jax.Array]:
        """This program's tile. Its neighbours go along the shorter side, which then stays in the cache."""
        short = min(self.counts)
        fast, slow = jax.lax.rem(pl.program_id(0), short), jax.lax.div(pl.program_id(0), short)
        return (fast, slow) if self.counts[0] == short else (slow, fast)

    def products(self, hidden: Any, labels: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        """This program's rows and columns, and their products in float32."""
        rows, columns = (span(at * size, size) for at, size in zip(self.place(), self.shape, strict=True))
        width = hidden.shape[1]
        depth = power_of_two(width, 16, DEPTH * 2 // labels.dtype.itemsize)

        def add(step: jax.Array, total: jax.Array) -> jax.Array:
            units = span(step * depth, depth)[None, :]
            pair = load(hidden, rows[:, None], units), load(labels, columns[:, None], units)
            return total + dot(*pair, transpose_b=True)

        zeros = jnp.zeros(self.shape, jnp.float32)
        return rows, columns, jax.lax.fori_loop(0, pl.cdiv(width, depth), add, zeros)
