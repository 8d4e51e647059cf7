"""Flash attention that reads the packed stream in place. A program has one head of one tile of a row."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl

from jslide.ops.packing import KEPT, Packing, constrain
from jslide.ops.shards import WHOLE, Shards
from jslide.ops.softmax import NOTHING
from jslide.ops.sparse import PAD
from jslide.ops.triton.launch import dot, launch, load, power_of_two, span, store

_QUERY, _KEY, _VALUE = range(3)  # the thirds of `qkv`
_MOST_TOKENS, _WARP_TOKENS = 64, 16  # of a tile


def attend(qkv: jax.Array, packing: Packing, heads: int) -> jax.Array:
    return _attend(packing.shards, heads, qkv, packing.indices, packing.lengths)


class _Head(NamedTuple):
    """A program's view of the stream. `tokens` are positions in it, with `PAD` past the row's end."""

    number: jax.Array
    heads: int
    width: int

    def read(self, ref: Any, tokens: jax.Array, third: int = 0) -> jax.Array:
        columns, is_own = self._columns(third)
        return load(ref, tokens[:, None], columns, where=is_own)

    def write(self, ref: Any, tokens: jax.Array, value: jax.Array, third: int = 0) -> None:
        columns, is_own = self._columns(third)
        store(ref, tokens[:, None], columns, value=value, where=is_own)

    def scores(self, left: jax.Array, right: jax.Array) -> jax.Array:
        return dot(left, right, transpose_b=True) * self.width**-0.5

    def _columns(self, third: int) -> tuple[jax.Array, jax.Array]:
        units = span(0, power_of_two(self.width, 16))[None, :]
        return (third * self.heads + self.number) * self.width + units, units < self.width


def _over_tiles(
    kernel: Callable[..., None], shards: Shards, heads: int, rows: Any, inputs: Any, outputs: Any
) -> Any:
    """Runs `kernel(head, its tokens, fold, inputs, outputs)` on each tile that has any. Shards split `rows`.

    `fold(function, state)` passes the tokens of each tile of the row through `function(state, tokens)`.
    """
    length, width = rows[0].shape[1], inputs[0].shape[1] // (3 * heads)
    size = power_of_two(length, _WARP_TOKENS, _MOST_TOKENS)
    tiles = pl.cdiv(length, size)

    def program(_zeros: Any, positions: Any, lengths: Any, inputs: Any, *outputs: Any) -> None:
        # Neighbouring programs read the same tokens.
        head, rest = jax.lax.rem(pl.program_id(0), heads), jax.lax.div(pl.program_id(0), heads)
        own, row = jax.lax.rem(rest, tiles), jax.lax.div(rest, tiles)
        used = pl.cdiv(lengths[row], size)

        def tokens(tile: jax.Array) -> jax.Array:
            return load(positions, row, span(tile * size, size), other=PAD)

        def fold(function: Callable[[Any, jax.Array], Any], state: Any) -> Any:
            return jax.lax.fori_loop(0, used, lambda tile, state: function(state, tokens(tile)), state)

        pl.when(own < used)(lambda: kernel(_Head(head, heads, width), tokens(own), fold, inputs, outputs))

    def on_shard(rows: Any, inputs: Any) -> Any:
        grid, aliases = (len(rows[0]) * tiles * heads,), {n: n for n in range(len(outputs))}
        call = launch(program, kernel.__name__, grid, outputs, warps=size // _WARP_TOKENS, aliases=aliases)
        return shards.sum(call([jnp.zeros(out.shape, out.dtype) for out in outputs], *rows, inputs))

    return shards.map(on_shard, (shards.split, WHOLE), WHOLE)(rows, inputs)


def attention(head: _Head, own: jax.Array, fold: Any, inputs: Any, outputs: Any) -> None:
    (qkv,), (out, logsumexps) = inputs, outputs
    queries = head.read(qkv, own, _QUERY)

    def add(state: Any, tokens: jax.Array) -> Any:
        last_top, sums, total = state
        scores = jnp.where(
            tokens[None, :] == PAD, NOTHING, head.scores(queries, head.read(qkv, tokens, _KEY))
        )
        top = jnp.maximum(last_top, scores.max(axis=1))
        powers, shrink = jnp.exp(scores - top[:, None]), jnp.exp(last_top - top)
        total = total * shrink[:, None] + dot(powers.astype(qkv.dtype), head.read(qkv, tokens, _VALUE))
        return top, sums * shrink + powers.sum(axis=1), total

    zeros = jnp.zeros(own.shape, jnp.float32)
    top, sums, total = fold(add, (zeros + NOTHING, zeros, jnp.zeros(queries.shape, jnp.float32)))
    head.write(out, own, total / sums[:, None])
    store(logsumexps, head.number, own, value=top + jnp.log(sums))


def attention_grads(head: _Head, own: jax.Array, fold: Any, inputs: Any, outputs: Any) -> None:
    """Its tokens meet each tile twice, as queries and as keys, so no other program adds to their results."""
    qkv, out, logsumexps, out_grad = inputs

    def read(tokens: jax.Array) -> tuple[jax.Array, ...]:
        grad = head.read(out_grad, tokens)
        mean = jnp.sum(grad.astype(jnp.float32) * head.read(out, tokens).astype(jnp.float32), axis=1)
        thirds = (head.read(qkv, tokens, third) for third in (_QUERY, _KEY, _VALUE))
        return *thirds, grad, mean, load(logsumexps, head.number, tokens)

    queries, keys, values, grad, mean, logsumexp = read(own)

    def add(totals: Any, tokens: jax.Array) -> Any:
        their_queries, their_keys, their_values, their_grad, their_mean, their_logsumexp = read(tokens)
        given = jnp.exp(head.scores(queries, their_keys) - logsumexp[:, None])
        given = jnp.where(tokens[None, :] == PAD, 0.0, given)
        given_grad = given * (dot(grad, their_values, transpose_b=True) - mean[:, None])
        got = jnp.exp(head.scores(keys, their_queries) - their_logsumexp[None, :])
        got_grad = got * (dot(values, their_grad, transpose_b=True) - their_mean[None, :])
        pairs = (given_grad, their_keys), (got_grad, their_queries), (got, their_grad)
        return [total + dot(a.astype(b.dtype), b) for total, (a, b) in zip(totals, pairs, strict=True)]

    for third, total in enumerate(fold(add, [jnp.zeros(queries.shape, jnp.float32)] * 3)):
        head.write(outputs[0], own, total if third == _VALUE else total * head.width**-0.5, third)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(
    shards: Shards, heads: int, qkv: jax.Array, positions: jax.Array, lengths: jax.Array
) -> jax.Array:
    return _forward(shards, heads, qkv, positions, lengths)[0]


def _forward(shards: Shards, heads: int, qkv: jax.Array, *rows: jax.Array) -> tuple[jax.Array, Any]:
    shapes = [
        jax.ShapeDtypeStruct((len(qkv), qkv.shape[1] // 3), qkv.dtype),
        jax.ShapeDtypeStruct((heads, len(qkv)), jnp.float32),
    ]
    out, logsumexps = _over_tiles(attention, shards, heads, rows, [qkv], shapes)
    out, logsumexps = (checkpoint_name(x, KEPT) for x in (constrain(out, shards, split=True), logsumexps))
    return out, (rows, [qkv, out, logsumexps])


def _backward(shards: Shards, heads: int, saved: Any, out_grad: jax.Array) -> tuple[jax.Array, None, None]:
    rows, inputs = saved
    shape = jax.ShapeDtypeStruct(inputs[0].shape, inputs[0].dtype)
    (qkv_grad,) = _over_tiles(attention_grads, shards, heads, rows, [*inputs, out_grad], [shape])
    return constrain(qkv_grad, shards, split=True), None, None


_attend.defvjp(_forward, _backward)
