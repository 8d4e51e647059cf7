"""The losses. Each is a sum over the true labels, weighted by the values of `positives`."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jslide.ops.softmax import NOTHING
from jslide.ops.sparse import PAD, SparseRows, take

Loss = Callable[[jax.Array, jax.Array, SparseRows], jax.Array]


def decoupled_loss(negatives: jax.Array, logits: jax.Array, positives: SparseRows) -> jax.Array:
    """Cross-entropy of each true label against the negatives alone, so a row's labels do not compete.

    Args:
        negatives: [rows], each row's logsumexp over its negatives, as `score` gives it.
        logits: [positives], the logit of each true label.
        positives: The true labels, whose values weigh their terms in the sum.
    """
    return _weighted_sum(jax.nn.softplus(take(negatives, positives.rows) - logits), positives)


def softmax_loss(negatives: jax.Array, logits: jax.Array, positives: SparseRows) -> jax.Array:
    """Cross-entropy of each true label in the softmax over all labels.

    Args:
        negatives: [rows], each row's logsumexp over its negatives, as `score` gives it.
        logits: [positives], the logit of each true label.
        positives: The true labels, whose values weigh their terms in the sum.
    """
    # The true labels are summed apart, so that a card does it while the negatives are still being scored.
    present, rows, zeros = positives.ids != PAD, positives.rows, jnp.zeros_like(negatives)
    logits, values = jnp.where(present, logits, NOTHING), jnp.where(present, positives.values, 0)
    top = (zeros + NOTHING).at[rows].max(jax.lax.stop_gradient(logits))
    sums = zeros.at[rows].add(jnp.exp(logits - take(top, rows)))
    # Each term is taken relative to its row's largest, which keeps a small loss from being rounded away.
    totals = jnp.logaddexp(
        jnp.where(top > NOTHING, negatives - top, 0), jnp.log(jnp.where(sums > 0, sums, 1))
    )
    return jnp.sum(totals * zeros.at[rows].add(values)) + _weighted_sum(take(top, rows) - logits, positives)


LOSSES: dict[str, Loss] = {"decoupled": decoupled_loss, "softmax": softmax_loss}


def _weighted_sum(terms: jax.Array, positives: SparseRows) -> jax.Array:
    return jnp.sum(terms * jnp.where(positives.ids == PAD, 0, positives.values))
