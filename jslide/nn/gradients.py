"""The sampled softmax from hidden vectors to gradients: gather, score, and differentiate."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jslide.lsh.active import Active
from jslide.nn.losses import Loss
from jslide.nn.row_grad import RowGrad
from jslide.nn.scoring import score
from jslide.ops.backend import matmul_dtype
from jslide.ops.gather import TINY_SQUARE, gather_rows, inverse_lengths, through_unit
from jslide.ops.shards import ONE_SHARD, Shards
from jslide.ops.sparse import PAD, SparseRows, take

_HUGE_FACTOR = 0.9 * TINY_SQUARE**-0.5


class HeadGradients(NamedTuple):
    """The loss, and its gradients. With a set of labels for each row, those of the weights are dense."""

    loss: jax.Array
    hidden: jax.Array
    table: RowGrad | jax.Array
    bias: RowGrad | jax.Array | None


def head_gradients(
    table: jax.Array,
    bias: jax.Array | None,
    scale: float | None,
    hidden: jax.Array,
    active: Active,
    positives: SparseRows,
    loss: Loss,
    shards: Shards = ONE_SHARD,
) -> HeadGradients:
    """`table`, `bias` [labels, 1] and `active` are one shard's, and `positives` the whole batch's."""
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
        return score(
            hidden, rows, active, positives, bias=None if bias is None else biases[:, 0], bound=scale
        )

    (own, logits), backward = jax.vjp(scores, hidden, rows, biases)
    negatives = shards.logsumexp(own)
    value, (negatives_grad, logits_grad) = jax.value_and_grad(loss, (0, 1))(
        negatives, shards.sum(logits), positives
    )
    if shards.mesh is not None:
        negatives_grad *= jnp.exp(own - negatives)
    hidden_grad, table_grad, bias_grad = backward(
        (negatives_grad, jnp.where(positives.ids == PAD, 0, logits_grad))
    )
    if shared:
        ids, by_direction = shards.global_ids(active.ids, len(table)), table_grad if cosine else None
        if cosine:
            table_grad = through_unit(take(table, active.ids), table_grad).astype(table_grad.dtype)
        table_grad = RowGrad(ids, table_grad, by_direction=by_direction, shards=shards)
        bias_grad = None if bias is None else RowGrad(ids, bias_grad, shards=shards)
    return HeadGradients(value, shards.sum(hidden_grad), table_grad, bias_grad)
