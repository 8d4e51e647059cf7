"""The baselines that draw labels by how common they are, whatever the batch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jslide.errors import ConfigError
from jslide.lsh.active import Active, active_set
from jslide.ops import noise
from jslide.ops.sparse import PAD, SparseRows, take


class Lottery(NamedTuple):
    """Labels hold runs of tickets, and one ticket is drawn from each of several equal blocks.

    Tickets are whole numbers, so rounding never makes a label's probability differ from the stated one.
    """

    # int32: labels so common that they are always active, and hold no tickets. Orbax saves no empty array.
    certain: jax.Array | None
    ends: jax.Array  # [labels] uint32: one past each label's last ticket
    log_chance: jax.Array  # [labels] float32, for the sampler that made it


@dataclass(frozen=True, eq=False)
class UnigramSampler:
    """The batch's true labels and a sample of the others, drawn by how common they are.

    Args:
        counts: [labels], how often each occurs.
        negatives: The most that are drawn.
        power: A label is drawn by (count + 1) to this.
    """

    counts: npt.ArrayLike = field(repr=False)
    negatives: int
    power: float = 0.75

    def __post_init__(self) -> None:
        if self.negatives < 1 or not 0 <= self.power <= 2:
            raise ConfigError(f"negatives must be at least 1, and power from 0 to 2; got {self}.")
        object.__setattr__(self, "counts", checked_counts(self.counts))

    @property
    def labels(self) -> int:
        return int(np.size(self.counts))

    def build(self, key: jax.Array, table: jax.Array, queries: jax.Array | None = None) -> Lottery:
        return _lottery((np.asarray(self.counts, np.float64) + 1) ** self.power, self.negatives)

    def sample(
        self, tables: Lottery, key: jax.Array, hidden: jax.Array, positives: SparseRows, row_mask: jax.Array
    ) -> Active:
        return _draw(tables, key, self.negatives, positives)


@dataclass(frozen=True)
class LogUniformSampler:
    """Like `UnigramSampler`, for ids in order from the commonest: i is drawn by log((i + 2) / (i + 1)).

    Args:
        labels: Their number.
        negatives: The most that are drawn.
    """

    labels: int
    negatives: int

    def __post_init__(self) -> None:
        if min(self.labels, self.negatives) < 1:
            raise ConfigError(f"a sampler's sizes must be at least 1; got {self}.")

    def build(self, key: jax.Array, table: jax.Array, queries: jax.Array | None = None) -> Lottery:
        return _lottery(np.log1p(1 / np.arange(1, self.labels + 1)), self.negatives)

    def sample(
        self, tables: Lottery, key: jax.Array, hidden: jax.Array, positives: SparseRows, row_mask: jax.Array
    ) -> Active:
        return _draw(tables, key, self.negatives, positives)


def checked_counts(given: npt.ArrayLike) -> np.ndarray:
    counts = np.array(given, np.float64)
    if counts.ndim != 1 or not counts.size or not np.all(np.isfinite(counts) & (counts >= 0)):
        raise ConfigError("counts must be a vector with a finite number, at least 0, for each label.")
    return counts


def _lottery(weights: np.ndarray, negatives: int) -> Lottery:
    certain = _certain(weights, negatives)
    ends, probabilities = np.zeros(len(weights), np.int64), np.ones(len(weights))
    if not certain.all():
        blocks = negatives - int(certain.sum())
        size = _block_size(blocks)
        # Each label gets one ticket, so that none is out of reach, and its share of the rest.
        sums, least = np.cumsum(np.where(certain, 0, weights)), np.cumsum(~certain)
        ends = least + np.floor(sums / sums[-1] * (blocks * size - least[-1])).astype(np.int64)
        probabilities = np.where(certain, 1, _probabilities(np, np.append(0, ends[:-1]), ends, size))
    ids = jnp.asarray(np.flatnonzero(certain), jnp.int32) if certain.any() else None
    return Lottery(ids, jnp.asarray(ends.astype(np.uint32)), jnp.asarray(np.log(probabilities), jnp.float32))


def _certain(weights: np.ndarray, negatives: int) -> np.ndarray:
    """Marks the labels whose share of the draws that the commoner ones leave is at least one."""
    if negatives >= len(weights):
        return np.ones(len(weights), bool)
    order = np.argsort(-weights, kind="stable")
    rest = np.cumsum(weights[order[::-1]])[::-1][:negatives]
    enough = weights[order[:negatives]] * np.arange(negatives, 0, -1) >= rest
    enough[-1] = False  # a draw is left for the others, however rare
    certain = np.zeros(len(weights), bool)
    certain[order[: np.argmin(enough)]] = True
    return certain


def _block_size(blocks: int) -> int:
    """A power of two, which random bits cover evenly, such that all tickets fit 32 bits."""
    return 1 << (32 - int(blocks).bit_length())


def _probabilities(xp: Any, starts: Any, ends: Any, size: Any) -> Any:
    """Of the runs of tickets from `starts` up to `ends`, in blocks of `size`. `xp` is NumPy, or JAX's."""
    first = xp.minimum(ends - starts, size - starts % size)  # in the block in which a run starts
    second = xp.minimum(ends - starts - first, size)  # in the next
    first, second = xp.divide(first, size), xp.divide(second, size)
    return first + second - first * second


def _draw(lottery: Lottery, key: jax.Array, negatives: int, positives: SparseRows) -> Active:
    """Blocks and probabilities are computed here, so that another sampler's lottery gives no bias."""
    ends, certain = lottery.ends, jnp.zeros(0, jnp.int32) if lottery.certain is None else lottery.certain
    if len(certain) == len(ends):
        return active_set(positives, certain, jnp.zeros_like, len(ends))
    one, blocks, last = np.uint32(1), jnp.arange(negatives - len(certain), dtype=jnp.uint32), ends[-1] - 1
    size = one << jnp.minimum(32 - jax.lax.clz(last // np.uint32(len(blocks))), 31)
    tickets = blocks * size + noise.bits(key, blocks.shape) % size
    winners = jnp.searchsorted(ends, tickets, side="right", method="scan_unrolled").astype(jnp.int32)
    winners = jnp.where((blocks <= last // size) & (tickets <= last), winners, PAD)

    def log_chance(ids: jax.Array) -> jax.Array:
        starts = take(ends, ids - 1)
        return jnp.where(starts == ends[ids], 0, jnp.log(_probabilities(jnp, starts, ends[ids], size)))

    return active_set(positives, jnp.concatenate([certain, winners]), log_chance, len(ends))
