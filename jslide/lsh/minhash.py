"""MinHash: vectors collide when their largest values are in the same units."""

from __future__ import annotations

from dataclasses import dataclass

import jax

from jslide.config.digits import check_digits
from jslide.lsh.family import any_shape
from jslide.ops import noise
from jslide.ops.minhash import minhash_codes

_UNITS_PER_TOP = 8  # unrelated sets then have a Jaccard similarity of only 1/15
_MOST_TOP = 32  # hashing takes time in proportion


@dataclass(frozen=True)
class MinHash:
    """Hashes the set of a vector's top units: an eighth of them, from 1 to 32.

    Sets of Jaccard similarity J agree on a digit with probability J + (1 - J) / bin_size.

    Args:
        tables: Each has hash functions of its own.
        digits: In a bucket id.
        bin_size: The values of a digit.
    """

    tables: int
    digits: int
    bin_size: int = 8

    def __post_init__(self) -> None:
        check_digits(self.digits, self.bin_size, self.bin_size)

    @property
    def buckets(self) -> int:
        return int(self.bin_size**self.digits)

    def draw(self, key: jax.Array, width: int) -> jax.Array:
        """[digits, tables] uint32: each seed stands for a random order of the units."""
        return noise.bits(key, (self.digits, self.tables))

    @any_shape
    def codes(self, functions: jax.Array, vectors: jax.Array, centre: jax.Array | None = None) -> jax.Array:
        top = min(max(vectors.shape[1] // _UNITS_PER_TOP, 1), _MOST_TOP)
        return minhash_codes(vectors, functions, top=top, base=self.bin_size, centre=centre)
