"""What the tables need from a hash family."""

from __future__ import annotations

from typing import Any, Protocol

import jax


class HashFamily(Protocol):
    """A frozen dataclass that gives each vector one bucket in each of several tables."""

    @property
    def tables(self) -> int: ...

    @property
    def buckets(self) -> int:
        """A table's number of buckets. Every code is below it, whatever the input."""

    def draw(self, key: jax.Array, width: int) -> Any:
        """Random hash functions for vectors of this width, as a pytree of arrays."""

    def codes(self, functions: Any, vectors: jax.Array, centre: jax.Array | None = None) -> jax.Array:
        """[n, tables] int32 for [n, width] vectors. With a `centre`, what is hashed is v / |v| - centre."""
