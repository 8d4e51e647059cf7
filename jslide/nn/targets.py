"""True labels as a caller has them, in the form that samplers and losses take."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp

from jslide.errors import DataError
from jslide.ops.sparse import PAD, SparseRows


def as_positives(
    targets: jax.Array, row_weights: jax.Array, labels: int, label_weight_power: float = 0.5
) -> SparseRows:
    """`targets` has the shape of `row_weights`, or one more axis for several labels, with -1 in empty places.

    Each of a row's n distinct labels gets the row's weight times n ** -label_weight_power. A row of weight 0 has
    no labels. An id of `labels` or more cannot raise under `jax.jit`, so it makes the loss NaN.
    """
    targets, shape = jnp.asarray(targets), row_weights.shape
    if not jnp.issubdtype(targets.dtype, jnp.integer):
        raise DataError(f"targets must be label ids, which are integers; got {targets.dtype}.")
    if targets.shape[: len(shape)] != shape or targets.ndim > len(shape) + 1:
        raise DataError(f"targets must have the shape {shape}, or one more axis; got {targets.shape}.")
    weights = row_weights.reshape(-1, 1).astype(jnp.float32)
    ids = targets.astype(jnp.int32).reshape(weights.shape[0], math.prod(targets.shape[len(shape) :]))
    ids = jnp.sort(jnp.where((ids < 0) | (weights == 0), PAD, ids), axis=1)
    ids = ids.at[:, 1:].set(jnp.where(ids[:, 1:] == ids[:, :-1], PAD, ids[:, 1:]))
    counts = jnp.maximum(jnp.sum(ids != PAD, axis=1, keepdims=True, dtype=jnp.int32), 1).astype(jnp.float32)
    values = jnp.where(ids < labels, weights * counts**-label_weight_power, jnp.nan)
    ids = jnp.where(ids == PAD, PAD, jnp.minimum(ids, labels - 1))
    return SparseRows.from_padded(ids, jnp.where(ids == PAD, 0, values))
