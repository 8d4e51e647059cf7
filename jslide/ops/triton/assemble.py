"""Each program copies one row into the batch, and clears its share of the unused capacity."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jslide.ops.sparse import PAD, SparseRows
from jslide.ops.triton.launch import launch, load, span, store

_TILE = 256


def assemble(queue: Any, window: jax.Array, rows: int, capacity: int) -> SparseRows:
    def kernel(queue: Any, window: Any, ids: Any, values: Any, offsets: Any, owners: Any) -> None:
        row, first, stop = pl.program_id(0), window[0], window[1]
        start, end, total = (
            queue.totals[jnp.minimum(first + ahead, stop)] - queue.totals[first]
            for ahead in (row, row + 1, rows)
        )
        source = queue.starts[jnp.minimum(first + row, queue.starts.shape[0] - 1)]
        pair = span(0, 2)
        store(offsets, row + pair, value=jnp.where(pair == 0, start, end))

        def write(positions: jax.Array, sources: jax.Array, owner: jax.Array, where: jax.Array) -> None:
            store(ids, positions, value=load(queue.ids, sources, other=PAD, where=where), where=where)
            store(values, positions, value=load(queue.values, sources, where=where), where=where)
            store(owners, positions, value=owner, where=where)

        def copy(step: jax.Array, _: None) -> None:
            along = span(step * _TILE, _TILE)
            write(start + along, source + along, row, along < end - start)

        def clear(step: jax.Array, _: None) -> None:
            positions = span(total + (step * rows + row) * _TILE, _TILE)
            write(positions, jnp.full(_TILE, PAD, jnp.int32), jnp.int32(0), positions < capacity)

        jax.lax.fori_loop(0, pl.cdiv(end - start, _TILE), copy, None)
        jax.lax.fori_loop(0, pl.cdiv(capacity - total, rows * _TILE), clear, None)

    shapes = ((capacity, jnp.int32), (capacity, jnp.float32), (rows + 1, jnp.int32), (capacity, jnp.int32))
    out = [jax.ShapeDtypeStruct((size,), dtype) for size, dtype in shapes]
    return SparseRows(*launch(kernel, "assemble", (rows,), out)(queue, window))
