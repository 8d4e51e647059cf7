"""The forward pass of the shared softmax. The logits stay in registers."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jslide.ops.softmax import NOTHING
from jslide.ops.sparse import PAD, SparseRows
from jslide.ops.triton.gather import row_tile, whole_width
from jslide.ops.triton.launch import barrier, launch, load, power_of_two, span, store, tile_span
from jslide.ops.triton.logit_tiles import Tiling
from jslide.ops.triton.product import STAGES, WARPS

_POSITIVES = 32  # of a row at a time
_BITS = math.log2(math.e)


def bounded_softmax(
    hidden: jax.Array, labels: jax.Array, offsets: jax.Array, positives: SparseRows, bound: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    logits = positive_logits(hidden, labels, offsets, positives)
    tiling = Tiling.of(hidden, labels)
    powers, sums = exponentials(hidden, labels, offsets, bound, tiling)
    return logits, *sum_negatives(powers, sums, positives, tiling.shape[1])


def exponentials(
    hidden: jax.Array, labels: jax.Array, offsets: jax.Array, shift: float, tiling: Tiling
) -> tuple[jax.Array, jax.Array]:
    """exp(hidden @ labels.T + offsets - shift), and each row's sum in each tile."""

    def kernel(hidden: Any, labels: Any, offsets: Any, out: Any, sums: Any) -> None:
        rows, columns, products = tiling.products(hidden, labels)
        shifts = load(offsets, columns, other=NOTHING) - shift
        powers = jnp.exp2(_BITS * products + (_BITS * shifts)[None, :])  # fewer instructions than `exp`
        store(out, rows[:, None], columns[None, :], value=powers)
        store(sums, rows, tiling.place()[1], value=powers.sum(axis=1))

    out = (
        jax.ShapeDtypeStruct((len(hidden), len(labels)), labels.dtype),
        jax.ShapeDtypeStruct((len(hidden), tiling.counts[1]), jnp.float32),
    )
    return launch(kernel, "exponentials", tiling.grid, out, warps=WARPS, stages=STAGES)(
        hidden, labels, offsets
    )


def positive_logits(
    hidden: jax.Array, labels: jax.Array, offsets: jax.Array, positives: SparseRows
) -> jax.Array:
    """Programs share out the entries, not the rows, so that a row with many labels holds nothing up."""
    (count,), (tile, warps) = positives.ids.shape, row_tile(hidden.shape[1])

    def kernel(hidden: Any, labels: Any, offsets: Any, ids: Any, rows: Any, out: Any) -> None:
        positions, units = tile_span(0, tile), whole_width(hidden)
        chosen = load(ids, positions, other=PAD)
        vectors = load(hidden, load(rows, positions)[:, None], units).astype(jnp.float32)
        products = jnp.sum(load(labels, chosen[:, None], units).astype(jnp.float32) * vectors, axis=1)
        store(out, positions, value=products + load(offsets, chosen))

    out = jax.ShapeDtypeStruct((count,), jnp.float32)
    return launch(kernel, "positive_logits", (pl.cdiv(count, tile),), out, warps=warps)(
        hidden, labels, offsets, positives.ids, positives.rows
    )


def sum_negatives(
    powers: jax.Array, sums: jax.Array, positives: SparseRows, tile: int
) -> tuple[jax.Array, jax.Array]:
    """`powers` with zeros for the positives, and the sum of each of its rows.

    A tile with a positive is added up again, since subtracting it could leave mostly rounding error.
    """

    def kernel(_powers: Any, _sums: Any, ids: Any, bounds: Any, powers: Any, sums: Any, totals: Any) -> None:
        row = pl.program_id(0)
        start, stop = bounds[row], bounds[row + 1]

        def take_out(step: jax.Array, _: None) -> None:
            positions = span(start + step * _POSITIVES, _POSITIVES)
            slots = load(ids, positions, other=PAD, where=positions < stop)
            store(powers, row, slots, value=jnp.float32(0))
            barrier()
            tiles, is_real = jax.lax.div(slots, tile), slots != PAD
            cells = tiles[:, None] * tile + span(0, tile)[None, :]
            again = load(powers, row, cells, where=is_real[:, None]).astype(jnp.float32).sum(axis=1)
            store(sums, row, tiles, value=again, where=is_real)
            barrier()

        jax.lax.fori_loop(0, pl.cdiv(stop - start, _POSITIVES), take_out, None)
        totals[row] = load(sums, row, span(0, power_of_two(sums.shape[1]))).sum()

    out = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (powers, sums, sums[:, 0])]
    powers, _, totals = launch(kernel, "sum_negatives", (len(powers),), out, aliases={0: 0, 1: 1})(
        powers, sums, positives.ids, positives.offsets
    )
    return powers, totals
