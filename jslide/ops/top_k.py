"""Each row's best labels among all of them, in bounded memory."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp

from jslide.ops.backend import uses_kernels
from jslide.ops.label_vectors import LabelVectors, cosine_factors, fold_logits
from jslide.ops.sparse import PAD

# With fewer labels than this for each one wanted, the kernel's shortlist would be most of the table.
_LEAST_LABELS_EACH = 32


def top_k(
    hidden: jax.Array,
    table: jax.Array,
    k: int,
    *,
    bias: jax.Array | None = None,
    scale: float | jax.Array | None = None,
    labels: int | jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The ids and float32 logits, best first, of the `k` best rows of `table` for each row of `hidden`.

    A logit is the dot product, or `scale` times the cosine, plus `bias`. Only the first `labels` rows count.
    Both results are [rows, min(k, labels)]. If `labels` is traced, they are [rows, min(k, len(table))], and
    places that no label fills hold `PAD` and -inf. Equal logits come in no set order.

    Every label is scored. The kernel does so in bfloat16, and then scores a shortlist with room to spare in
    float32, so it can miss a label only where several are within that rounding of the k-th.
    """
    if k < 1:
        raise ValueError(f"k must be at least 1; got {k}.")
    if hidden.ndim != 2 or table.ndim != 2 or hidden.shape[1] != table.shape[1]:
        raise ValueError(
            f"hidden must be [rows, width] and table [labels, width]; got {hidden.shape} and {table.shape}."
        )
    if bias is not None and bias.shape != table.shape[:1]:
        raise ValueError(
            f"bias must have one number for each of the table's {len(table)} rows; got {bias.shape}."
        )
    if labels is None:
        labels = table.shape[0]
    if not isinstance(labels, jax.core.Tracer):
        k = min(k, int(labels))
    return _top_k(hidden, table, bias, scale, labels, k)


@functools.partial(jax.jit, static_argnums=5)
def _top_k(
    hidden: jax.Array,
    table: jax.Array,
    bias: jax.Array | None,
    scale: jax.Array | None,
    labels: jax.Array,
    k: int,
) -> tuple[jax.Array, jax.Array]:
    vectors = LabelVectors(table, None if scale is None else cosine_factors(table, scale), bias)
    return best_labels(vectors.queries(hidden), vectors, k, jnp.minimum(labels, len(table)))


def best_labels(
    queries: jax.Array, vectors: LabelVectors, k: int, labels: int | jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`top_k`, for a caller that prepares `vectors` once."""
    rows, count = queries.shape[0], vectors.table.shape[0]
    k = min(k, count)
    nothing = jnp.full((rows, k), PAD, jnp.int32), jnp.full((rows, k), -jnp.inf, jnp.float32)
    if not rows or not k:
        return nothing
    if uses_kernels() and k * _LEAST_LABELS_EACH <= count:
        from jslide.ops.triton import top_k as kernel

        return kernel.best_labels(queries, vectors, k, labels)

    def merge(
        kept: tuple[jax.Array, jax.Array], logits: jax.Array, first: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        scores, places = jax.lax.top_k(logits, k)
        return best_of(jnp.hstack([kept[0], first + places]), jnp.hstack([kept[1], scores]), k)

    return fold_logits(merge, nothing, queries, vectors, labels, least_chunk=4 * k)


def best_of(ids: jax.Array, scores: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """The `k` best of each row's candidates, or all of them. One that scores -inf becomes `PAD`."""
    scores, places = jax.lax.top_k(scores, min(k, scores.shape[1]))
    return jnp.where(scores == -jnp.inf, PAD, jnp.take_along_axis(ids, places, axis=1)), scores
