"""Cross-polytope hashing: a digit says which of some random directions, or their opposites, is nearest.

For as many buckets, near vectors collide more often than under SimHash, above all with many buckets.
"""

from __future__ import annotations

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jslide.ops import noise
from jslide.ops.backend import matmul_dtype
from jslide.ops.label_vectors import directions

_DIGITS = 2
_CPU_CELLS, _CARD_CELLS = 1 << 22, 1 << 28  # the most products that are held at once


@dataclass(frozen=True)
class CrossPolytope:
    tables: int
    axes: int  # the directions of each digit

    @property
    def buckets(self) -> int:
        return (2 * self.axes) ** _DIGITS

    def draw(self, key: jax.Array, width: int) -> jax.Array:
        return directions(noise.normal(key, (self.tables * _DIGITS * self.axes, width))).astype(
            matmul_dtype()
        )

    def codes(self, functions: jax.Array, vectors: jax.Array, centre: jax.Array | None = None) -> jax.Array:
        def code(vector: jax.Array) -> jax.Array:
            vector = vector if centre is None else directions(vector[None])[0] - centre
            heights = (functions @ vector.astype(functions.dtype)).reshape(self.tables, _DIGITS, self.axes)
            digits = 2 * jnp.abs(heights).argmax(axis=2) + jnp.int32(
                heights.max(axis=2) < -heights.min(axis=2)
            )
            return (digits[:, 0] * 2 * self.axes + digits[:, 1]).astype(jnp.int32)

        cells = _CPU_CELLS if jax.default_backend() == "cpu" else _CARD_CELLS
        return jax.lax.map(code, vectors, batch_size=max(1, cells // len(functions)))
