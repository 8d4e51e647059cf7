"""The sampled softmax from hidden vectors to gradients: sample, gather, score, and differentiate."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jslide.lsh.active import Active
from jslide.nn.losses import Loss
from jslide.nn.scoring import score
from jslide.ops import shards
from jslide.ops.backend import matmul_dtype
from jslide.ops.gather import TINY_SQUARE, gather_rows, inverse_lengths, through_unit
from jslide.ops.sparse import PAD, DirectionGrad, RowGrad, SparseRows, take

_HUGE_FACTOR = 0.9 * TINY_SQUARE**-0.5


class HeadGradients(NamedTuple):
    """The loss, and its gradients. With a set of labels for each row, those of the weights are dense."""

    loss: jax.Array
    hidden: jax.Array
    table: DirectionGrad | RowGrad | jax.Array
    bias: RowGrad | jax.Array | None

    def of_table(self, table: jax.Array) -> RowGrad | jax.Array:
        """The gradient of the table's own values, for those who cannot leave that to the update."""
        if not isinstance(self.table, DirectionGrad):
            return self.table
        ids, values = self.table
        return RowGrad(ids, through_unit(take(table, ids), values).astype(values.dtype))


def head_gradients(
    table: jax.Array,
    bias: jax.Array | None,
    scale: float | None,
    hidden: jax.Array,
    active: Active,
    positives: SparseRows,
    loss: Loss,
    axis: str | None = None,
) -> HeadGradients:
    """With an `axis`, `table`, `bias` and `active` are one shard's, and `positives` the whole batch's."""
    shared, cosine = active.ids.ndim == 1, scale is not None
    rows, biases = table, bias
    if shared:
        rows = gather_rows(table, active.ids, matmul_dtype(), unit=cosine)
        biases = None if bias is None else take(bias, active.ids).astype(jnp.float32)

    def scores(hidden: jax.Array, rows: jax.Array, biases: Any) -> tuple[jax.Array, jax.Array]:
        if scale is not None:
            factors = inverse_lengths(hidden)
            # A zero vector has no direction, and would get a gradient a million times the others'.
            hidden = hidden * jnp.where(factors < _HUGE_FACTOR, scale * factors, 0)
            if not shared:
                rows = rows.astype(jnp.float32) * inverse_lengths(rows.astype(jnp.float32))
        return score(hidden, rows, active, positives, bias=biases, bound=scale)

    (own, logits), backward = jax.vjp(scores, hidden.astype(jnp.float32), rows, biases)
    negatives = own if axis is None else jax.nn.logsumexp(jax.lax.all_gather(own, axis), axis=0)
    value, (of_negatives, of_logits) = jax.value_and_grad(loss, (0, 1))(
        negatives, shards.total(logits, axis), positives
    )
    if axis is not None:
        of_negatives *= jnp.exp(own - negatives)
    of_hidden, of_rows, of_biases = backward((of_negatives, jnp.where(positives.ids == PAD, 0, of_logits)))
    if shared:
        of_rows = (DirectionGrad if cosine else RowGrad)(active.ids, of_rows)
        of_biases = None if bias is None else RowGrad(active.ids, of_biases)
    return HeadGradients(value, shards.total(of_hidden, axis).astype(hidden.dtype), of_rows, of_biases)
