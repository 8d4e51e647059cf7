"""Each row's best labels among all of them, in bounded memory."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jslide.ops.dispatch import op
from jslide.ops.label_vectors import LabelVectors, fold_logits
from jslide.ops.sparse import PAD

# With fewer labels than this for each one wanted, the kernel's shortlist would be most of the table.
_LEAST_LABELS_EACH = 32


def best_labels(
    queries: jax.Array, vectors: LabelVectors, k: int, labels: int | jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The ids and float32 logits, best first, of each query's `k` best among the first `labels` labels.

    Both are [rows, min(k, len(table))]. Places that no label fills hold `PAD` and -inf, and equal logits come
    in no set order. The kernel scores every label in bfloat16, and then a shortlist with room to spare in
    float32, so it can miss a label only where several are within that rounding of the k-th.
    """
    k = min(k, count := len(vectors.table))
    # Kernels need the number of rows, which `jax.export` may leave open.
    has_rows = not jax.export.is_symbolic_dim(rows := queries.shape[0]) and rows > 0
    search = op("top_k")(_in_chunks) if has_rows and k * _LEAST_LABELS_EACH <= count else _in_chunks
    return search(queries, vectors, k, labels)


def _in_chunks(
    queries: jax.Array, vectors: LabelVectors, k: int, labels: int | jax.Array
) -> tuple[jax.Array, jax.Array]:
    def merge(
        kept: tuple[jax.Array, jax.Array], logits: jax.Array, first: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        scores, positions = jax.lax.top_k(logits, k)
        return best_of(jnp.hstack([kept[0], first + positions]), jnp.hstack([kept[1], scores]), k)

    shape = queries.shape[0], k
    nothing = jnp.full(shape, PAD, jnp.int32), jnp.full(shape, -jnp.inf, jnp.float32)
    return fold_logits(merge, nothing, queries, vectors, labels, least_chunk=4 * k)


def best_of(ids: jax.Array, scores: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """The `k` best of each row's candidates, or all of them. One that scores -inf becomes `PAD`."""
    scores, positions = jax.lax.top_k(scores, min(k, scores.shape[1]))
    return jnp.where(scores == -jnp.inf, PAD, jnp.take_along_axis(ids, positions, axis=1)), scores


@op("best_distinct")
def best_distinct(ids: jax.Array, scores: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Exactly `k`, where ids may repeat. Taking the best and striking out its repeats spares a sort."""

    def take_best(scores: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        leader = jnp.take_along_axis(ids, scores.argmax(axis=1, keepdims=True), axis=1)
        top = scores.max(axis=1)
        return jnp.where(ids == leader, -jnp.inf, scores), (jnp.where(top > -jnp.inf, leader[:, 0], PAD), top)

    chosen, best = jax.lax.scan(take_best, scores, length=k)[1]
    return chosen.T, best.T
