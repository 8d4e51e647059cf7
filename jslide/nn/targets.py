"""Ids and true labels as a caller has them, in the form that tables, samplers and losses take."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jslide.errors import ConfigError, DataError
from jslide.ops.meshes import reshard
from jslide.ops.shards import WHOLE
from jslide.ops.sparse import PAD, SparseRows, take

Reduction = Literal["mean", "sum", "none"]

_LEAST_INDICATOR = 32  # with fewer labels, a list of ids may well have a position for each of them


def as_ids(given: jax.Array, count: int, name: str) -> jax.Array:
    """int32, with `PAD` for a negative id, and `count` for one on the device that is too large."""
    ids = given if isinstance(given, jax.Array) else np.asarray(given)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise DataError(f"{name} must be ids, which are integers; got {ids.dtype}.")
    if isinstance(ids, np.ndarray) and (largest := ids[ids != PAD].max(initial=0)) >= count:
        raise DataError(f"{name} has the id {largest}, but ids run from 0 to {count - 1}.")
    ids = jnp.asarray(ids, jnp.int32 if ids.dtype.itemsize < 4 else None)
    return jnp.where((ids < 0) | (ids == PAD), PAD, jnp.minimum(ids, count)).astype(jnp.int32)


def check_rows(shape: tuple[int, ...], **arguments: jax.Array | None) -> None:
    for name, given in arguments.items():
        if given is not None and np.shape(given) != shape:
            raise DataError(f"{name} must have the shape {shape}, like hidden's; got {np.shape(given)}.")


def row_shares(counts: jax.Array, weights: jax.Array | None, reduction: Reduction) -> jax.Array:
    """What multiplies each row's loss. `counts` is false for a row that is ignored."""
    if reduction not in ("mean", "sum", "none"):
        raise ConfigError(f"reduction must be mean, sum or none; got {reduction!r}.")
    shares = jnp.where(counts, jnp.float32(1) if weights is None else jnp.asarray(weights, jnp.float32), 0)
    total = shares.sum()
    return shares / jnp.where(total == 0, 1, total) if reduction == "mean" else shares


class Targets(NamedTuple):
    labels: SparseRows  # an id that is too large cannot raise under `jax.jit`, so its value is NaN
    counts: (
        jax.Array
    )  # [rows] float32: each row's labels, with a soft one as its fraction; 0 outside the mask
    weights: jax.Array  # [rows]: what multiplies each row's loss
    scored: SparseRows  # all that are not a row's negatives: its labels, and any excluded ids at a value of 0
    positions: jax.Array | None = None  # of the labels among those; None if nothing is excluded

    def excluding(self, ids: jax.Array) -> Targets:
        """`ids` is [rows, n]. Each row's entries are followed by its excluded ones."""
        labels, (count, each) = self.labels, ids.shape
        entries, rows = jnp.arange(len(labels.ids), dtype=jnp.int32), jnp.arange(count + 1, dtype=jnp.int32)
        positions = jnp.where(labels.ids == PAD, PAD, entries + labels.rows * each)
        offsets = labels.offsets + rows * each
        after = offsets[1:, None] - 1 - jnp.arange(each, dtype=jnp.int32)[None, :]

        def merged(own: jax.Array, excluded: Any, fill: Any) -> jax.Array:
            empty = jnp.full(len(own) + ids.size, fill, own.dtype)
            return empty.at[positions].set(own, mode="drop").at[after].set(excluded)

        parts = merged(labels.ids, ids, PAD), merged(labels.values, 0, 0)
        return self._replace(
            scored=SparseRows(*parts, offsets, merged(labels.rows, rows[:-1, None], 0)), positions=positions
        )

    def weighted(self, label_weight_power: float) -> SparseRows:
        """With values that make a sum over the labels the loss. Each of n labels gets n ** -power."""
        shares = self.weights * jnp.maximum(self.counts, 1) ** -label_weight_power
        return self.labels._replace(values=self.labels.values * take(shares, self.labels.rows))


def as_targets(
    targets: Any, mask: Any, weights: Any, shape: tuple[int, ...], labels: int, reduction: Reduction = "mean"
) -> Targets:
    """From the arguments of the head's loss. `shape` is that of the rows."""
    check_rows(shape, mask=mask, weights=weights)
    targets, mask, weights = jax.tree.map(lambda x: reshard(x, WHOLE), (targets, mask, weights))
    if not isinstance(targets, SparseRows):
        targets = SparseRows.from_padded(_distinct(targets, shape, labels))
    if targets.row_count != math.prod(shape):
        raise DataError(f"targets has {targets.row_count} rows, but hidden has {math.prod(shape)}.")
    rows, ids = jnp.asarray(targets.rows, jnp.int32), as_ids(targets.ids, labels, "targets")
    if mask is not None:
        ids = jnp.where(take(jnp.asarray(mask).astype(bool).ravel(), rows, False), ids, PAD)
    fractions = jnp.where(ids == PAD, 0, jnp.fmin(jnp.abs(jnp.asarray(targets.values, jnp.float32)), 1))
    counts = jnp.zeros(targets.row_count, jnp.float32).at[rows].add(fractions)
    shares = row_shares(counts > 0, None if weights is None else jnp.ravel(jnp.asarray(weights)), reduction)
    values = jnp.where(ids == PAD, 0, jnp.where(ids == labels, jnp.nan, targets.values))
    true = SparseRows(jnp.where(ids == labels, 0, ids), values, jnp.asarray(targets.offsets, jnp.int32), rows)
    return Targets(true, counts, shares, true)


def log_shares(prior: jax.Array, labels: int) -> jax.Array:
    """A label that never occurs counts as the rarest one that does."""
    if np.shape(prior) != (labels,):
        raise DataError(
            f"prior must have a count for each of {labels} labels; got the shape {np.shape(prior)}."
        )
    counts = reshard(jnp.asarray(prior, jnp.float32), WHOLE)
    counts = jnp.where(counts == 0, jnp.where(counts > 0, counts, jnp.inf).min(), counts)
    return jnp.log(counts / counts.sum())


def _distinct(targets: jax.Array, shape: tuple[int, ...], labels: int) -> jax.Array:
    """[rows, positions] with no repeat in a row, from ids of the rows' `shape`, or with one more axis."""
    ids = as_ids(targets, labels, "targets")
    if ids.shape[: len(shape)] != shape or ids.ndim > len(shape) + 1:
        raise DataError(f"targets must have the shape {shape}, or one more axis; got {ids.shape}.")
    positions = math.prod(ids.shape[len(shape) :])
    if positions == labels >= _LEAST_INDICATOR:
        raise DataError("targets has a column for every label. Give label ids, with -1 in empty slots.")
    if not ids.size:
        raise DataError(f"targets is empty, with the shape {ids.shape}. Pad the batch, and mask the padding.")
    ids = jnp.sort(ids.reshape(-1, positions), axis=1) if positions > 1 else ids.reshape(-1, 1)
    return ids.at[:, 1:].set(jnp.where(ids[:, 1:] == ids[:, :-1], PAD, ids[:, 1:]))
