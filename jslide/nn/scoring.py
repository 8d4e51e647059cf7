"""Scores an active set. What it gives merges across shards: logsumexps by logsumexp, and logits by sum."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jslide.lsh.active import Active
from jslide.ops.gather_dot import gather_dot
from jslide.ops.softmax import MAX_BOUND, NOTHING, shared_softmax
from jslide.ops.sparse import PAD, SparseRows, take


def score(
    hidden: jax.Array,
    label_rows: jax.Array,
    active: Active,
    positives: SparseRows,
    *,
    bias: jax.Array | None = None,
    bound: float | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Scores hidden vectors against an active set, by dot products.

    Args:
        hidden: [rows, width].
        label_rows: For a shared set, the table's rows at `active.ids`. For a set a row, the whole table.
        active: From a sampler.
        positives: The true labels that the sampler was given.
        bias: Added to the logits. It has a number for each of `label_rows`.
        bound: A true limit on the size of any product, which lets the fused kernel run.

    Returns:
        Each row's logsumexp over its negatives, each divided by its chance; and each true label's logit.
    """
    slots = positives._replace(ids=active.positive_slots)
    if active.ids.ndim == 1:
        offsets = -active.log_chance if bias is None else bias.astype(jnp.float32) - active.log_chance
        usable = bound if bound is not None and bound <= MAX_BOUND and bias is None else None
        return shared_softmax(
            hidden, label_rows, jnp.where(active.ids == PAD, NOTHING, offsets), slots, usable
        )
    logits = gather_dot(hidden, label_rows, active.ids) - active.log_chance
    if bias is not None:
        logits += take(bias, active.ids).astype(jnp.float32)
    cells = slots.rows, slots.ids
    is_negative = (active.ids != PAD).at[cells].set(False, mode="drop")
    negatives = jax.nn.logsumexp(jnp.where(is_negative, logits, NOTHING), axis=1)
    return negatives, logits.at[cells].get(mode="fill", fill_value=0)
