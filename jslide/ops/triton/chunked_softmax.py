"""The two passes of the softmax in bounded memory. Neither writes a logit."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jslide.ops.softmax import NOTHING
from jslide.ops.sparse import PAD, SparseRows
from jslide.ops.triton.launch import launch, load, store
from jslide.ops.triton.logit_tiles import Tiling
from jslide.ops.triton.product import STAGES

_WARPS = 4  # leaves room for two programs on a multiprocessor, so that one multiplies while the other sums


def logsumexp(hidden: jax.Array, labels: jax.Array, offsets: jax.Array, positives: SparseRows) -> jax.Array:
    tiling = Tiling.of(hidden, labels)

    def kernel(*refs: Any) -> None:
        rows, _, logits = _negatives(tiling, *refs[:-1])
        top = logits.max(axis=1)
        store(
            refs[-1], tiling.place()[1], rows, value=top + jnp.log(jnp.exp(logits - top[:, None]).sum(axis=1))
        )

    out = jax.ShapeDtypeStruct((tiling.counts[1], len(hidden)), jnp.float32)
    call = launch(kernel, "negatives_logsumexp", tiling.grid, out, warps=_WARPS, stages=STAGES)
    return jax.nn.logsumexp(call(hidden, labels, offsets, positives.ids, positives.offsets), axis=0)


def softmax(
    hidden: jax.Array,
    labels: jax.Array,
    offsets: jax.Array,
    positives: SparseRows,
    totals: jax.Array,
    factors: jax.Array,
) -> jax.Array:
    tiling = Tiling.of(hidden, labels)

    def kernel(totals: Any, factors: Any, *refs: Any) -> None:
        rows, columns, logits = _negatives(tiling, *refs[:-1])
        cells = jnp.exp(logits - load(totals, rows)[:, None]) * load(factors, rows)[:, None]
        store(refs[-1], rows[:, None], columns[None, :], value=cells)

    out = jax.ShapeDtypeStruct((len(hidden), len(labels)), labels.dtype)
    call = launch(kernel, "negatives_softmax", tiling.grid, out, warps=_WARPS, stages=STAGES)
    return call(totals, factors, hidden, labels, offsets, positives.ids, positives.offsets)


def _negatives(
    tiling: Tiling, hidden: Any, labels: Any, offsets: Any, ids: Any, bounds: Any
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A tile's rows, columns and logits, with `NOTHING` for the true labels."""
    rows, columns, products = tiling.products(hidden, labels)
    starts, stops = load(bounds, rows), load(bounds, rows + 1)

    def take_out(place: jax.Array, logits: jax.Array) -> jax.Array:
        true = load(ids, starts + place, other=PAD, where=starts + place < stops)
        return jnp.where(columns[None, :] == true[:, None], NOTHING, logits)

    logits = products + load(offsets, columns, other=NOTHING)[None, :]
    return rows, columns, jax.lax.fori_loop(0, jnp.max(stops - starts), take_out, logits)
