"""The output layer as prediction reads it, and its logits in float32."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jslide.ops.chunks import in_chunks
from jslide.ops.gather import TINY_SQUARE
from jslide.ops.gather_dot import gather_dot
from jslide.ops.sparse import take

State = TypeVar("State")

# The most numbers in a chunk of logits, or of the table. A CPU wants them in its cache; a GPU, few launches.
_CPU_CHUNK, _GPU_CHUNK = 1 << 20, 1 << 26
_LIKELY_ROWS = 256  # of a batch whose size `jax.export` leaves open


class LabelVectors(NamedTuple):
    """A logit is `query . table[label] * factors[label] + bias[label]`. Each field has a row a label."""

    table: jax.Array  # [rows, width] float32 or bfloat16
    factors: jax.Array | None = None  # [rows] float32, from `cosine_factors`; None for a plain dot product
    bias: jax.Array | None = None  # [rows]


def directions(vectors: jax.Array) -> jax.Array:
    vectors = vectors.astype(jnp.float32)
    return vectors / _lengths(vectors)[:, None]


def cosine_factors(table: jax.Array, scale: float | jax.Array) -> jax.Array:
    """[rows]: `scale` over each row's length."""
    rows, width = table.shape
    # A GPU does it in one fused pass. A CPU may first make a float32 copy of all that it is given.
    size = max(1, _CPU_CHUNK // width) if jax.default_backend() == "cpu" else rows
    return scale / in_chunks(_lengths, table, size)


def logits_at(
    queries: jax.Array, vectors: LabelVectors, ids: jax.Array, labels: jax.Array | int
) -> jax.Array:
    """The logits of `ids` [rows, n], and -inf for `PAD` or any other id from `labels` up."""
    return as_logits(gather_dot(queries, vectors.table, ids), vectors, ids, labels)


def as_logits(dots: jax.Array, vectors: LabelVectors, ids: jax.Array, labels: jax.Array | int) -> jax.Array:
    logits = dots
    if vectors.factors is not None:
        logits *= take(vectors.factors, ids)
    if vectors.bias is not None:
        logits += take(vectors.bias, ids).astype(jnp.float32)
    return jnp.where(ids < labels, logits, -jnp.inf)


def all_logits(queries: jax.Array, vectors: LabelVectors) -> jax.Array:
    logits = jnp.einsum("bd,nd->bn", queries, vectors.table.astype(jnp.float32), precision="highest")
    if vectors.factors is not None:
        logits *= vectors.factors[None]
    if vectors.bias is not None:
        logits += vectors.bias.astype(jnp.float32)[None]
    return logits


def fold_logits(
    merge: Callable[[State, jax.Array, jax.Array], State],
    state: State,
    queries: jax.Array,
    vectors: LabelVectors,
    labels: jax.Array | int,
    least_chunk: int = 1,
) -> State:
    """Passes each chunk's logits [rows, chunk] and first id through `merge(state, logits, first)`.

    Each of the first `labels` labels is seen once. Every other position in a chunk is -inf.
    """
    rows, (count, width) = queries.shape[0], vectors.table.shape
    rows = _LIKELY_ROWS if jax.export.is_symbolic_dim(rows) else max(rows, 1)
    budget = _CPU_CHUNK if jax.default_backend() == "cpu" else _GPU_CHUNK
    # A slice is a copy, which for a few rows would cost more than their product with the table in place.
    in_place = rows * count <= 4 * budget and vectors.table.dtype == jnp.float32
    size = count if in_place else min(count, max(budget // max(rows, width), least_chunk))

    def step(chunk: jax.Array | int, state: State) -> State:
        first = jnp.minimum(chunk * size, count - size)  # the last chunk overlaps the one before
        part = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first, size), vectors)
        ids = first + jnp.arange(size, dtype=jnp.int32)
        wanted = (ids >= chunk * size) & (ids < labels)
        return merge(state, jnp.where(wanted[None], all_logits(queries, part), -jnp.inf), first)

    return step(0, state) if size == count else jax.lax.fori_loop(0, -(-count // size), step, state)


def log_partition(queries: jax.Array, vectors: LabelVectors, labels: jax.Array | int) -> jax.Array:
    """[rows]: the logsumexp of all logits."""

    def merge(total: jax.Array, logits: jax.Array, first: jax.Array) -> jax.Array:
        return jnp.logaddexp(total, jax.nn.logsumexp(logits, axis=1))

    return fold_logits(merge, jnp.full(queries.shape[0], -jnp.inf, jnp.float32), queries, vectors, labels)


def _lengths(vectors: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(vectors.astype(jnp.float32)).sum(axis=1) + TINY_SQUARE)
