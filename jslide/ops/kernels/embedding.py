"""The embedding bag and its gradient."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jslide.ops.kernels.launch import atomic, launch, load, power_of_two, span, store, tile_span
from jslide.ops.sparse import PAD, SparseRows


def embed(table: jax.Array, rows: SparseRows) -> jax.Array:
    width = table.shape[1]
    # A usual row fits one tile, so that its loads are all in flight at once.
    entries = power_of_two(rows.ids.shape[0] // max(rows.row_count, 1), 16, 64)
    columns = power_of_two(width, most=4096 // entries)

    def kernel(table: Any, ids: Any, values: Any, offsets: Any, out: Any) -> None:
        row, units = pl.program_id(0), tile_span(1, columns)
        start, stop = offsets[row], offsets[row + 1]

        def add(step: jax.Array, total: jax.Array) -> jax.Array:
            places = span(start + step * entries, entries)
            chosen = load(ids, places, other=PAD, where=places < stop)
            weights = jnp.where(chosen == PAD, 0, load(values, places))
            return total + load(table, chosen[:, None], units[None, :]).astype(jnp.float32) * weights[:, None]

        steps = pl.cdiv(stop - start, entries)
        total = jax.lax.fori_loop(0, steps, add, jnp.zeros((entries, columns), jnp.float32))
        store(out, row, units, value=total.sum(axis=0))

    out = jax.ShapeDtypeStruct((rows.row_count, width), jnp.float32)
    return launch(kernel, "embed", (rows.row_count, pl.cdiv(width, columns)), out)(
        table, rows.ids, rows.values, rows.offsets
    )


def sum_terms(rows: SparseRows, first: jax.Array, gradient: jax.Array) -> jax.Array:
    """Each id's first entry writes its term, and then the later ones add theirs. Nothing is zeroed."""
    capacity, width = first.shape[0], gradient.shape[1]
    columns = power_of_two(width, most=128)
    entries = 1024 // columns

    def terms(repeats: bool, first: Any, owners: Any, values: Any, gradient: Any, out: Any) -> None:
        places, units = tile_span(0, entries), tile_span(1, columns)[None, :]
        target = load(first, places, other=PAD)
        target = jnp.where(target != places if repeats else target == places, target, PAD)[:, None]
        term = load(gradient, load(owners, places)[:, None], units, where=target != PAD)
        term *= load(values, places)[:, None]
        if repeats:
            atomic("add", out, target, units, value=term)
        else:
            store(out, target, units, value=term)

    grid = (pl.cdiv(capacity, entries), pl.cdiv(width, columns))
    out = jax.ShapeDtypeStruct((capacity, width), jnp.float32)
    inputs = (first, rows.rows, rows.values, gradient)
    sums = launch(lambda *refs: terms(False, *refs), "write_first_terms", grid, out)(*inputs)
    return launch(lambda _, *refs: terms(True, *refs), "add_later_terms", grid, out, aliases={0: 0})(
        sums, *inputs
    )
