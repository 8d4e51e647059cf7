"""Ids and true labels as a caller has them, in the form that tables, samplers and losses take."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np

from jslide.errors import DataError
from jslide.ops.sparse import PAD, SparseRows, take

_LEAST_INDICATOR = 32  # with fewer labels, a list of ids may well have a place for each of them


def as_ids(given: jax.Array, count: int, name: str) -> jax.Array:
    """int32, with `PAD` for a negative id, and `count` for one on the device that is too large."""
    ids = given if isinstance(given, jax.Array) else np.asarray(given)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise DataError(f"{name} must be ids, which are integers; got {ids.dtype}.")
    if isinstance(ids, np.ndarray) and (largest := ids[ids != PAD].max(initial=0)) >= count:
        raise DataError(f"{name} has the id {largest}, but ids run from 0 to {count - 1}.")
    ids = jnp.asarray(ids, jnp.int32 if ids.dtype.itemsize < 4 else None)
    return jnp.where((ids < 0) | (ids == PAD), PAD, jnp.minimum(ids, count)).astype(jnp.int32)


def as_positives(
    targets: jax.Array | SparseRows,
    mask: jax.Array,
    weights: jax.Array,
    labels: int,
    label_weight_power: float,
) -> tuple[SparseRows, jax.Array]:
    """The true labels, weighted to give a mean; and the [rows] that count: those in `mask` with a label.

    Each of a row's n labels gets n ** -label_weight_power of its weight. An id that is too large cannot raise
    under `jax.jit`, so it makes the loss NaN.
    """
    if not isinstance(targets, SparseRows):
        targets = SparseRows.from_padded(_distinct(targets, mask.shape, labels))
    if targets.row_count != mask.size:
        raise DataError(f"targets has {targets.row_count} rows, but hidden has {mask.size}.")
    rows = jnp.asarray(targets.rows, jnp.int32)
    ids = jnp.where(take(mask.ravel(), rows, False), as_ids(targets.ids, labels, "targets"), PAD)
    counts = jnp.zeros(mask.size, jnp.float32).at[rows].add((ids != PAD).astype(jnp.float32))
    shares = weights.ravel() * jnp.maximum(counts, 1) ** -float(label_weight_power)
    shares = take(shares, rows) * targets.values / jnp.maximum((counts > 0).sum(dtype=jnp.float32), 1)
    values = jnp.where(ids == PAD, 0, jnp.where(ids == labels, jnp.nan, shares))
    return SparseRows(jnp.where(ids == labels, 0, ids), values, targets.offsets, rows), counts > 0


def _distinct(targets: jax.Array, shape: tuple[int, ...], labels: int) -> jax.Array:
    """[rows, places] with no repeat in a row, from ids of the rows' `shape`, or with one more axis."""
    ids = as_ids(targets, labels, "targets")
    if ids.shape[: len(shape)] != shape or ids.ndim > len(shape) + 1:
        raise DataError(f"targets must have the shape {shape}, or one more axis; got {ids.shape}.")
    places = math.prod(ids.shape[len(shape) :])
    if places == labels >= _LEAST_INDICATOR:
        raise DataError("targets has a column for every label. Give label ids, with -1 in empty places.")
    if not ids.size:
        raise DataError(f"targets is empty, with the shape {ids.shape}. Pad the batch, and mask the padding.")
    ids = jnp.sort(ids.reshape(-1, places), axis=1) if places > 1 else ids.reshape(-1, 1)
    return ids.at[:, 1:].set(jnp.where(ids[:, 1:] == ids[:, :-1], PAD, ids[:, 1:]))
