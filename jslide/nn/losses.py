"""The losses, and the two forms that one may have."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp

from jslide.ops.softmax import NOTHING
from jslide.ops.sparse import PAD, SparseRows, take


class Loss(Protocol):
    """A loss that needs only the logsumexp of a row's negatives, so that their logits are never stored."""

    def __call__(self, negatives: jax.Array, logits: jax.Array, positives: SparseRows, /) -> jax.Array:
        """Gives the sum over the true labels of each one's loss times its value.

        Args:
            negatives: [rows], each row's logsumexp over its negatives.
            logits: [positives], the logit of each true label.
            positives: The true labels. The head sets their values so that the sum is a mean over the rows.
        """


@dataclass(frozen=True)
class LogitLoss:
    """A loss that needs the active labels' logits themselves.

    Args:
        function: From `logits`, `targets` and `weights`, each [rows, slots], to each row's loss. `targets` is
            1 at a row's true labels (or their values, if they are `SparseRows`). `weights` is 0 there and in
            empty slots, and at a negative it is 1 over its inclusion probability. So a sum weighed by it is
            unbiased for the sum over all negatives.

    Example:
        >>> def squared_hinge(logits, targets, weights):
        ...     misses = targets * jax.nn.relu(1 - logits) ** 2 + weights * jax.nn.relu(1 + logits) ** 2
        ...     return misses.sum(axis=1)
        >>> loss, update = head.loss(hidden, targets, loss=jslide.LogitLoss(squared_hinge))
    """

    function: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def _binary(logits: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.sum(targets * jax.nn.softplus(-logits) + weights * jax.nn.softplus(logits), axis=1)


binary_loss = LogitLoss(_binary)  # binary cross-entropy, summed over the labels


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
    # The true labels are summed apart, so that a GPU does it while the negatives are still being scored.
    present, rows, zeros = positives.ids != PAD, positives.rows, jnp.zeros_like(negatives)
    logits, values = jnp.where(present, logits, NOTHING), jnp.where(present, positives.values, 0)
    top = (zeros + NOTHING).at[rows].max(jax.lax.stop_gradient(logits))
    sums = zeros.at[rows].add(jnp.exp(logits - take(top, rows)))
    # Each term is taken relative to its row's largest, which keeps a small loss from being rounded away.
    totals = jnp.logaddexp(
        jnp.where(top > NOTHING, negatives - top, 0), jnp.log(jnp.where(sums > 0, sums, 1))
    )
    return jnp.sum(totals * zeros.at[rows].add(values)) + _weighted_sum(take(top, rows) - logits, positives)


def squared_log_partition(negatives: jax.Array, logits: jax.Array, positives: SparseRows) -> jax.Array:
    """[rows]: what the z-loss penalizes."""
    logits = jnp.where(positives.ids == PAD, NOTHING, logits)
    top = jax.lax.stop_gradient(negatives.at[positives.rows].max(logits))
    sums = jnp.exp(negatives - top).at[positives.rows].add(jnp.exp(logits - take(top, positives.rows)))
    return jnp.where(top > NOTHING / 2, top + jnp.log(sums), 0) ** 2


LOSSES: dict[str, Loss] = {"decoupled": decoupled_loss, "softmax": softmax_loss}


def _weighted_sum(terms: jax.Array, positives: SparseRows) -> jax.Array:
    return jnp.sum(terms * jnp.where(positives.ids == PAD, 0, positives.values))
