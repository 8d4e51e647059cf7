"""`shared_softmax` in bounded memory, for sets of labels whose logits would not fit.

The forward pass keeps only each row's logsumexp. The backward pass multiplies again, and holds the gradient
of one chunk of the logits at a time. Both stop at the last slot in use, so empty ones at the end are free.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jslide.ops.dispatch import op
from jslide.ops.softmax import NOTHING
from jslide.ops.sparse import PAD, SparseRows, take

# A chunk's cells, and its fewest labels: with fewer, adding up the hidden vectors' gradient would take longer
# than multiplying. A CPU wants a chunk in its cache.
_CPU_CHUNK, _GPU_CHUNK = (1 << 21, 256), (1 << 27, 4096)


def chunk_size(rows: int) -> int:
    """In labels."""
    cells, least = _CPU_CHUNK if jax.default_backend() == "cpu" else _GPU_CHUNK
    return max(1, cells // max(rows, 1) // least) * least


@jax.custom_vjp
def chunked_softmax(
    hidden: jax.Array, labels: jax.Array, offsets: jax.Array, positives: SparseRows
) -> tuple[jax.Array, jax.Array]:
    """Takes and gives what `shared_softmax` does."""
    return _forward(hidden, labels, offsets, positives)[0]


def _forward(hidden: jax.Array, labels: jax.Array, offsets: jax.Array, positives: SparseRows) -> Any:
    rounded = hidden.astype(labels.dtype)

    def add(first: jax.Array, chunk: Any, total: jax.Array) -> jax.Array:
        return jnp.logaddexp(total, _logsumexp(rounded, *chunk))

    total = _fold(add, jnp.full(len(hidden), NOTHING, jnp.float32), labels, offsets, positives)
    pairs = take(rounded, positives.rows).astype(jnp.float32) * take(labels, positives.ids).astype(
        jnp.float32
    )
    logits = pairs.sum(axis=1) + take(offsets, positives.ids)
    return (total, logits), (hidden, labels, offsets, positives, total)


def _backward(saved: Any, gradients: tuple[jax.Array, jax.Array]) -> tuple[Any, ...]:
    (hidden, labels, offsets, positives, total), (total_grad, positives_grad) = saved, gradients
    rounded, factors = hidden.astype(labels.dtype), jnp.where(total > NOTHING / 2, total_grad, 0)

    def add(first: jax.Array, chunk: Any, sums: Any) -> Any:
        cells = _softmax(rounded, chunk[0], chunk[1], chunk[2], total, factors)
        cells = cells.at[positives.rows, chunk[2].ids].add(positives_grad.astype(cells.dtype), mode="drop")
        return (
            sums[0] + jnp.dot(cells, chunk[0], preferred_element_type=jnp.float32),
            _add_at(sums[1], first, jnp.dot(cells.T, rounded)),
            _add_at(sums[2], first, cells.sum(axis=0, dtype=jnp.float32)),
        )

    zeros = jnp.zeros(hidden.shape, jnp.float32), jnp.zeros_like(labels), jnp.zeros_like(offsets)
    hidden_grad, labels_grad, offsets_grad = _fold(add, zeros, labels, offsets, positives)
    return hidden_grad.astype(hidden.dtype), labels_grad, offsets_grad, None


chunked_softmax.defvjp(_forward, _backward)


def _fold(add: Any, state: Any, labels: jax.Array, offsets: jax.Array, positives: SparseRows) -> Any:
    """Passes each chunk through `add(its first slot, (labels, offsets, positives), state)`."""
    slots = len(labels)
    size = min(slots, chunk_size(positives.row_count))
    used = jnp.max(jnp.where(offsets > NOTHING / 2, jnp.arange(1, slots + 1, dtype=jnp.int32), 0))

    def step(number: jax.Array, state: Any) -> Any:
        start = number * size
        first = jnp.minimum(start, slots - size)  # the last chunk overlaps the one before, which is masked
        part, shifts = (jax.lax.dynamic_slice_in_dim(x, first, size) for x in (labels, offsets))
        shifts = jnp.where(first + jnp.arange(size, dtype=jnp.int32) >= start, shifts, NOTHING)
        inside = (positives.ids >= start) & (positives.ids < first + size)
        own = positives._replace(ids=jnp.where(inside, positives.ids - first, PAD))
        return add(first, (part, shifts, own), state)

    return jax.lax.fori_loop(jnp.int32(0), -(-used // size), step, state)


def _add_at(array: jax.Array, first: jax.Array, part: jax.Array) -> jax.Array:
    sums = jax.lax.dynamic_slice_in_dim(array, first, len(part)) + part
    return jax.lax.dynamic_update_slice_in_dim(array, sums, first, 0)


@op("negatives_logsumexp")
def _logsumexp(hidden: jax.Array, labels: jax.Array, offsets: jax.Array, positives: SparseRows) -> jax.Array:
    return jax.nn.logsumexp(_negatives(hidden, labels, offsets, positives), axis=1)


@op("negatives_softmax")
def _softmax(
    hidden: jax.Array,
    labels: jax.Array,
    offsets: jax.Array,
    positives: SparseRows,
    totals: jax.Array,
    factors: jax.Array,
) -> jax.Array:
    """Each row's factor times exp(logits - its total), in the labels' dtype, and 0 for the positives."""
    powers = jnp.exp(_negatives(hidden, labels, offsets, positives) - totals[:, None])
    return (powers * factors[:, None]).astype(labels.dtype)


def _negatives(hidden: jax.Array, labels: jax.Array, offsets: jax.Array, positives: SparseRows) -> jax.Array:
    logits = jnp.dot(hidden, labels.T, preferred_element_type=jnp.float32) + offsets[None, :]
    return logits.at[positives.rows, positives.ids].set(NOTHING, mode="drop")
