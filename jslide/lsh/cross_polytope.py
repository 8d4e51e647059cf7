"""Cross-polytope hashing: a digit says which of some random directions, or their opposites, is nearest.

For as many buckets, near vectors collide more often than under SimHash, above all with many buckets.
"""

from __future__ import annotations

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jslide.lsh.family import any_shape
from jslide.ops import noise
from jslide.ops.backend import matmul_dtype
from jslide.ops.chunks import in_chunks
from jslide.ops.label_vectors import directions

_DIGITS = 2
_LOW_BITS = 0xFFFF  # of a float32, which bfloat16 leaves empty
_CPU_CELLS, _GPU_CELLS = 1 << 22, 1 << 28  # the most products that are held at once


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

    @any_shape
    def codes(self, functions: jax.Array, vectors: jax.Array, centre: jax.Array | None = None) -> jax.Array:
        return self.probes(functions, vectors, centre, depth=1)[..., 0]

    def probes(
        self, functions: jax.Array, vectors: jax.Array, centre: jax.Array | None, depth: int
    ) -> jax.Array:
        """[n, tables, probes]: the buckets of the i-th and j-th nearest digits, wherever i * j <= `depth`."""
        ranks = [(i, j) for i in range(depth) for j in range(depth // (i + 1))]

        def of_vector(vector: jax.Array) -> jax.Array:
            vector = vector if centre is None else directions(vector[None])[0] - centre
            heights = (vector.astype(functions.dtype) @ functions.T).reshape(self.tables, _DIGITS, self.axes)
            digits = _nearest_digits(heights, depth)
            return jnp.stack([digits[i][:, 0] * 2 * self.axes + digits[j][:, 1] for i, j in ranks], axis=1)

        cells = _CPU_CELLS if jax.default_backend() == "cpu" else _GPU_CELLS
        rows = max(1, cells >> len(functions).bit_length())  # a power of two, which suits a GPU's products
        return in_chunks(jax.vmap(of_vector), vectors, rows)


def _nearest_digits(heights: jax.Array, count: int) -> list[jax.Array]:
    """Positive floats are ordered as their bits are. With a digit in the low bits, a maximum finds it."""
    digits = 2 * jax.lax.broadcasted_iota(jnp.int32, heights.shape, 2) + jnp.int32(heights < 0)
    keys = jax.lax.bitcast_convert_type(jnp.abs(heights).astype(jnp.float32), jnp.int32) & ~_LOW_BITS | digits
    best = [keys.max(axis=2)]
    while len(best) < count:
        best.append(jnp.where(keys < best[-1][..., None], keys, 0).max(axis=2))
    return [key & _LOW_BITS for key in best]
