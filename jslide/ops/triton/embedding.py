"""The embedding bag and its gradient."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jslide.ops.embedding import add_terms
from jslide.ops.sparse import PAD, SparseRows
from jslide.ops.triton.launch import launch, load, power_of_two, span, store, tile_span


def embed(table: jax.Array, rows: SparseRows) -> jax.Array:
    width = table.shape[1]
    # A usual row fits one tile, so that its loads are all in flight at once.
    entries = power_of_two(rows.ids.shape[0] // max(rows.row_count, 1), 16, 64)
    columns = power_of_two(width, most=4096 // entries)

    def kernel(table: Any, ids: Any, values: Any, offsets: Any, out: Any) -> None:
        row, units = pl.program_id(0), tile_span(1, columns)
        start, stop = offsets[row], offsets[row + 1]

        def add(step: jax.Array, total: jax.Array) -> jax.Array:
            positions = span(start + step * entries, entries)
            chosen = load(ids, positions, other=PAD, where=positions < stop)
            weights = jnp.where(chosen == PAD, 0, load(values, positions))
            return total + load(table, chosen[:, None], units[None, :]).astype(jnp.float32) * weights[:, None]

        steps = pl.cdiv(stop - start, entries)
        total = jax.lax.fori_loop(0, steps, add, jnp.zeros((entries, columns), jnp.float32))
        store(out, row, units, value=total.sum(axis=0))

    out = jax.ShapeDtypeStruct((rows.row_count, width), jnp.float32)
    return launch(kernel, "embed", (rows.row_count, pl.cdiv(width, columns)), out)(
        table, rows.ids, rows.values, rows.offsets
    )


def sum_by_id(rows: SparseRows, first: jax.Array, gradient: jax.Array) -> jax.Array:
    """Nothing is zeroed, and only repeats need atomics. XLA's are faster, since Pallas's fence."""
    is_first = first == jnp.arange(len(first), dtype=jnp.int32)
    return add_terms(_first_terms(rows, is_first, gradient), rows, jnp.where(is_first, PAD, first), gradient)


def _first_terms(rows: SparseRows, is_first: jax.Array, gradient: jax.Array) -> jax.Array:
    """[capacity, width]: the gradient's term for each id's first entry. The other rows are never written."""
    capacity, width = is_first.shape[0], gradient.shape[1]
    columns = power_of_two(width, most=128)
    entries = 1024 // columns

    def kernel(is_first: Any, owners: Any, values: Any, gradient: Any, out: Any) -> None:
        positions, units = tile_span(0, entries)[:, None], tile_span(1, columns)[None, :]
        wanted = load(is_first, positions) != 0
        term = load(gradient, load(owners, positions), units, where=wanted) * load(values, positions)
        store(out, positions, units, value=term, where=wanted)

    grid = (pl.cdiv(capacity, entries), pl.cdiv(width, columns))
    out = jax.ShapeDtypeStruct((capacity, width), jnp.float32)
    return launch(kernel, "first_terms", grid, out)(
        is_first.astype(jnp.int32), rows.rows, rows.values, gradient
    )
