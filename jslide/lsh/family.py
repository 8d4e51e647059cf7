"""What the tables need from a hash family."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp


class HashFamily(Protocol):
    """A frozen dataclass that gives each vector one bucket in each of several tables.

    `SharedSampler` and `PerRowSampler` take any. Its methods must be pure, and work under `jax.jit`.
    """

    @property
    def tables(self) -> int:
        """Their number."""

    @property
    def buckets(self) -> int:
        """A table's number of buckets. Every code is below it, whatever the input."""

    def draw(self, key: jax.Array, width: int) -> Any:
        """Makes random hash functions, as a pytree of arrays.

        Args:
            key: A random key.
            width: Of the vectors.
        """

    def codes(self, functions: Any, vectors: jax.Array, centre: jax.Array | None = None) -> jax.Array:
        """Each vector's bucket in each table: [n, tables] int32.

        Args:
            functions: What `draw` made.
            vectors: [n, width].
            centre: [width]. If it is given, hash v / |v| - centre, which fills the buckets more evenly.
        """


def any_shape(codes: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Lets a family's `codes` take [..., width] vectors, for [..., tables] buckets."""

    @functools.wraps(codes)
    def of_any(
        self: HashFamily, functions: Any, vectors: jax.Array, centre: jax.Array | None = None
    ) -> jax.Array:
        *shape, width = (vectors := jnp.asarray(vectors)).shape
        return codes(self, functions, vectors.reshape(-1, width), centre).reshape(*shape, self.tables)

    return of_any
