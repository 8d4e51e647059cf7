"""The losses. Each is a sum over the true labels, weighted by the values of `positives`.

Both take what `score` gives: [rows] logsumexps of the negatives, and [positives] logits.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jslide.ops.softmax import NOTHING
from jslide.ops.sparse import PAD, SparseRows, take

Loss = Callable[[jax.Array, jax.Array, SparseRows], jax.Array]


def decoupled_loss(negatives: jax.Array, logits: jax.Array, positives: SparseRows) -> jax.Array:
    """Cross-entropy of each true label against the negatives alone: a row's labels do not compete."""
    return _weighted_sum(jax.nn.softplus(take(negatives, positives.rows) - logits), positives)


def softmax_loss(negatives: jax.Array, logits: jax.Array, positives: SparseRows) -> jax.Array:
    """Cross-entropy of each true label in the softmax over all labels."""
    present = jnp.where(positives.ids == PAD, NOTHING, logits)
    top = jax.lax.stop_gradient(negatives.at[positives.rows].max(present))
    sums = jnp.exp(negatives - top).at[positives.rows].add(jnp.exp(present - take(top, positives.rows)))
    return _weighted_sum(take(top + jnp.log(sums), positives.rows) - logits, positives)


LOSSES: dict[str, Loss] = {"decoupled": decoupled_loss, "softmax": softmax_loss}


def _weighted_sum(terms: jax.Array, positives: SparseRows) -> jax.Array:
    return jnp.sum(terms * jnp.where(positives.ids == PAD, 0, positives.values))
