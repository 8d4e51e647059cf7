"""Tiles of a [rows, tables] array of codes, laid out flat.

In a flat tile a warp's threads hold neighbouring tables of the same row, so their scattered reads fall in
the same few cache lines. No thread is wasted on rounding the tables up to a power of two.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jslide.ops.triton.launch import span


class CodeTiles(NamedTuple):
    rows: int
    tables: int
    size: int  # codes a program

    @property
    def shape(self) -> tuple[int, int]:
        pieces = pl.cdiv(self.tables, self.size // 4)  # at least 4 rows a tile leave under a fifth of it idle
        tables = pl.cdiv(self.tables, pieces)
        return self.size // tables, tables

    @property
    def grid(self) -> tuple[int, int]:
        return pl.cdiv(self.rows, self.shape[0]), pl.cdiv(self.tables, self.shape[1])

    def positions(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """This program's rows, tables, and which are real. The others are clamped, so safe to read."""
        height, width = self.shape
        lanes = span(0, self.size)
        down = jax.lax.div(lanes, jnp.int32(width))
        rows = pl.program_id(0) * height + down
        tables = pl.program_id(1) * width + lanes - down * width
        real = (down < height) & (rows < self.rows) & (tables < self.tables)
        return jnp.minimum(rows, self.rows - 1), jnp.minimum(tables, self.tables - 1), real
