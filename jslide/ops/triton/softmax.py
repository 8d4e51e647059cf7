"""The forward pass of the shared softmax. The logits stay in registers."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jslide.ops.sparse import PAD, SparseRows
from jslide.ops.triton.gather import row_tile, whole_width
from jslide.ops.triton.launch import barrier, launch, load, power_of_two, span, store, tile_span
from jslide.ops.triton.logit_tiles import Tiling
from jslide.ops.triton.product import STAGES, WARPS

_POSITIVES = 256  # of a row at a time: one a thread


def bounded_softmax(
    hidden: jax.Array, labels: jax.Array, offsets: jax.Array, positives: SparseRows, bound: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    logits = positive_logits(hidden, labels, offsets, positives)
    return logits, *sum_negatives(exponentials(hidden, labels, offsets, bound), positives)


def exponentials(hidden: jax.Array, labels: jax.Array, offsets: jax.Array, shift: float) -> jax.Array:
    """exp(hidden @ labels.T + offsets - shift)."""
    tiling = Tiling.of(hidden, labels)

    def kernel(hidden: Any, labels: Any, offsets: Any, out: Any) -> None:
        rows, columns, products = tiling.products(hidden, labels)
        powers = jnp.exp(products + (load(offsets, columns) - shift)[None, :])
        store(out, rows[:, None], columns[None, :], value=powers)

    out = jax.ShapeDtypeStruct((len(hidden), len(labels)), labels.dtype)
    return launch(kernel, "exponentials", tiling.grid, out, warps=WARPS, stages=STAGES)(
        hidden, labels, offsets
    )


def positive_logits(
    hidden: jax.Array, labels: jax.Array, offsets: jax.Array, positives: SparseRows
) -> jax.Array:
    """Programs share out the entries, not the rows, so that a row with many labels holds nothing up."""
    (count,), (tile, warps) = positives.ids.shape, row_tile(hidden.shape[1])

    def kernel(hidden: Any, labels: Any, offsets: Any, ids: Any, rows: Any, out: Any) -> None:
        places, units = tile_span(0, tile), whole_width(hidden)
        chosen = load(ids, places, other=PAD)
        vectors = load(hidden, load(rows, places)[:, None], units).astype(jnp.float32)
        products = jnp.sum(load(labels, chosen[:, None], units).astype(jnp.float32) * vectors, axis=1)
        store(out, places, value=products + load(offsets, chosen))

    out = jax.ShapeDtypeStruct((count,), jnp.float32)
    return launch(kernel, "positive_logits", (pl.cdiv(count, tile),), out, warps=warps)(
        hidden, labels, offsets, positives.ids, positives.rows
    )


def sum_negatives(powers: jax.Array, positives: SparseRows) -> tuple[jax.Array, jax.Array]:
    """`powers` with zeros for the positives, and the sum of each of its rows."""
    count, slots = powers.shape
    stretch = power_of_two(slots, most=8192)

    def kernel(_: Any, ids: Any, bounds: Any, powers: Any, sums: Any) -> None:
        row = pl.program_id(0)
        start, stop = bounds[row], bounds[row + 1]

        def take_out(step: jax.Array, _: None) -> None:
            places = span(start + step * _POSITIVES, _POSITIVES)
            store(powers, row, load(ids, places, other=PAD, where=places < stop), value=jnp.float32(0))

        def add(step: jax.Array, total: jax.Array) -> jax.Array:
            return total + load(powers, row, span(step * stretch, stretch)).astype(jnp.float32)

        jax.lax.fori_loop(0, pl.cdiv(stop - start, _POSITIVES), take_out, None)
        barrier()
        sums[row] = jax.lax.fori_loop(0, pl.cdiv(slots, stretch), add, jnp.zeros(stretch, jnp.float32)).sum()

    out = jax.ShapeDtypeStruct(powers.shape, powers.dtype), jax.ShapeDtypeStruct((count,), jnp.float32)
    return launch(kernel, "sum_negatives", (count,), out, warps=8, aliases={0: 0})(
        powers, positives.ids, positives.offsets
    )
