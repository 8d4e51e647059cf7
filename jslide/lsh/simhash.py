"""SimHash: a bit for the side of each random plane. Vectors at a smaller angle share more bits."""

from __future__ import annotations

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jslide.errors import ConfigError
from jslide.lsh.family import any_shape
from jslide.ops import noise
from jslide.ops.signs import MAX_DIGITS, sign_codes


@dataclass(frozen=True)
class SimHash:
    """Hashes a vector by the sides of random planes that it lies on, so those at a small angle collide.

    Args:
        tables: Each has planes of its own.
        digits: The planes, and so the bits, of a bucket id.

    Example:
        >>> family = jslide.SimHash(tables=4, digits=10)
        >>> planes = family.draw(jax.random.key(0), width=64)
        >>> family.codes(planes, jnp.ones((2, 3, 64))).shape
        (2, 3, 4)
    """

    tables: int
    digits: int

    def __post_init__(self) -> None:
        if self.tables < 1 or not 1 <= self.digits <= MAX_DIGITS:
            raise ConfigError(
                f"simhash needs a table or more, and 1 to {MAX_DIGITS} digits; "
                f"got {self.tables} and {self.digits}."
            )

    @property
    def buckets(self) -> int:
        return 1 << self.digits

    def draw(self, key: jax.Array, width: int) -> jax.Array:
        return noise.normal(key, (width, self.tables * self.digits)).astype(jnp.bfloat16)

    @any_shape
    def codes(self, functions: jax.Array, vectors: jax.Array, centre: jax.Array | None = None) -> jax.Array:
        return sign_codes(vectors, functions, self.digits, centre)
