"""Fills buckets without a sort: an atomic counter for each bucket hands out its slots."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jslide.ops.sparse import PAD
from jslide.ops.triton.launch import atomic_add, launch, load, power_of_two, store, tile_span

_CELLS = 256  # two atomics a thread


def fill_buckets(
    first: jax.Array, codes: jax.Array, buckets: int, capacity: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    labels, tables = codes.shape
    table_tile = power_of_two(tables, most=8)
    label_tile = _CELLS // table_tile

    def kernel(
        first: Any, _codes: Any, _slots: Any, _counts: Any, codes: Any, slots: Any, counts: Any
    ) -> None:
        turn, table = tile_span(0, label_tile)[:, None], tile_span(1, table_tile)[None, :]
        after = labels - first[0]
        label = jnp.where(turn < labels, jnp.where(turn < after, turn + first[0], turn - after), PAD)
        bucket = load(codes, label, table, other=PAD)
        slot = atomic_add(counts, table, bucket, value=jnp.float32(1)).astype(jnp.int32)
        store(slots, table, bucket, slot, value=label)
        store(codes, label, table, value=jnp.int32(PAD), where=slot >= capacity)

    arrays = (
        codes,
        jnp.full((tables, buckets, capacity), PAD, jnp.int32),
        jnp.zeros((tables, buckets), jnp.float32),
    )
    out = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
    grid = (-(-labels // label_tile), -(-tables // table_tile))
    bucket_of, slots, counts = launch(kernel, "fill_buckets", grid, out, aliases={1: 0, 2: 1, 3: 2})(
        first[None], *arrays
    )
    return slots, jnp.minimum(counts, capacity).astype(jnp.int32), bucket_of
