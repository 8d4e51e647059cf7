"""Winner-take-all hashing: vectors collide when they order their units alike."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jslide.config.digits import bucket_count, check_digits, wta_base
from jslide.lsh.family import any_shape
from jslide.ops import noise
from jslide.ops.wta import wta_codes

_DONORS = 64  # with one unit in 128 set and bins of 8, a digit stays empty 2% of the time


class Bins(NamedTuple):
    units: jax.Array  # [bin_size, digits * tables] int32: bin d * tables + t gives table t its digit d
    donors: jax.Array | None  # [tries, digits * tables] int32: the bins that an empty one tries, in order


@dataclass(frozen=True)
class WTA:
    """Hashes a vector by the position of the largest value in each of some random bins of its units.

    The first position wins a tie, and NaN counts as -inf.

    Args:
        tables: Each has bins of its own.
        digits: The bins that make a bucket id.
        bin_size: Units a bin.
        overlapping_digits: Add digits at G-SLIDE's shifts, which gives far fewer buckets.
    """

    tables: int
    digits: int
    bin_size: int = 8
    overlapping_digits: bool = False

    def __post_init__(self) -> None:
        check_digits(self.digits, self.bin_size, self._base)

    @property
    def buckets(self) -> int:
        return bucket_count(self.digits, self.bin_size, self._base)

    @property
    def _base(self) -> int:
        return wta_base(self.bin_size, self.overlapping_digits)

    def draw(self, key: jax.Array, width: int) -> Bins:
        count = self.tables * self.digits * self.bin_size
        permutations = jnp.argsort(noise.bits(key, (-(-count // width), width)), axis=1).astype(jnp.int32)
        # A table's bins are consecutive in the permutations, so that they seldom share a unit.
        units = permutations.ravel()[:count].reshape(self.tables, self.digits, self.bin_size)
        return Bins(units.T.reshape(self.bin_size, self.digits * self.tables), None)

    @any_shape
    def codes(self, functions: Bins, vectors: jax.Array, centre: jax.Array | None = None) -> jax.Array:
        return wta_codes(vectors, *functions, digits=self.digits, base=self._base, centre=centre)


@dataclass(frozen=True)
class DensifiedWTA(WTA):
    """`WTA` in which a bin of zeros borrows the digit of another, random bin that has a value.

    After a ReLU many bins are all zero, and plain WTA makes unrelated vectors agree on them.

    Args:
        tables: Each has bins of its own.
        digits: The bins that make a bucket id.
        bin_size: Units a bin.
        overlapping_digits: Add digits at G-SLIDE's shifts, which gives far fewer buckets.
    """

    def draw(self, key: jax.Array, width: int) -> Bins:
        bins = self.digits * self.tables
        donors = noise.below(noise.fold_in(key, 0), (_DONORS, bins), max(bins, 1))
        return super().draw(key, width)._replace(donors=donors)
