"""The forward pass of the shared softmax. The logits stay in registers."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jslide.ops.sparse import PAD, SparseRows
from jslide.ops.triton.gather import row_tile, whole_width
from jslide.ops.triton.launch import barrier, dot, launch, load, power_of_two, span, store, tile_span
from jslide.ops.triton.product import DEPTH, STAGES, TILE, WARPS

_POSITIVES = 256  # of a row at a time: one a thread


def bounded_softmax(
    hidden: jax.Array, labels: jax.Array, offsets: jax.Array, positives: SparseRows, bound: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    logits = positive_logits(hidden, labels, offsets, positives)
    return logits, *sum_negatives(exponentials(hidden, labels, offsets, bound), positives)


def exponentials(hidden: jax.Array, labels: jax.Array, offsets: jax.Array, shift: float) -> jax.Array:
    """exp(hidden @ labels.T + offsets - shift)."""
    (count, width), slots = hidden.shape, labels.shape[0]
    row_tile, slot_tile = power_of_two(count, 16, TILE), power_of_two(slots, 16, TILE)
    depth = power_of_two(width, 16, DEPTH * 2 // labels.dtype.itemsize)
    row_tiles = pl.cdiv(count, row_tile)

    def kernel(hidden: Any, labels: Any, offsets: Any, out: Any) -> None:
        # Neighbouring programs share their labels, which then come from the cache.
        rows = span(jax.lax.rem(pl.program_id(0), row_tiles) * row_tile, row_tile)[:, None]
        columns = span(jax.lax.div(pl.program_id(0), row_tiles) * slot_tile, slot_tile)

        def add(step: jax.Array, total: jax.Array) -> jax.Array:
            units = span(step * depth, depth)[None, :]
            return total + dot(
                load(hidden, rows, units), load(labels, columns[:, None], units), transpose_b=True
            )

        total = jax.lax.fori_loop(
            0, pl.cdiv(width, depth), add, jnp.zeros((row_tile, slot_tile), jnp.float32)
        )
        store(out, rows, columns[None, :], value=jnp.exp(total + (load(offsets, columns) - shift)[None, :]))

    grid, out = (row_tiles * pl.cdiv(slots, slot_tile),), jax.ShapeDtypeStruct((count, slots), labels.dtype)
    return launch(kernel, "exponentials", grid, out, warps=WARPS, stages=STAGES)(hidden, labels, offsets)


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
