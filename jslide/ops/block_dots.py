"""Dot products with blocks of a table's rows, where many queries ask for the same block."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jslide.ops.gather_dot import gather_dot
from jslide.ops.sparse import PAD, take

_TILE = 16  # queries that are multiplied with a block at once
_CHUNK_VALUES = 1 << 19  # what one turn of the loop gathers, which should stay in the cache


def block_dots(queries: jax.Array, table: jax.Array, blocks: jax.Array, chosen: jax.Array) -> jax.Array:
    """`gather_dot` for the ids `blocks[chosen]`: [rows, n * size], from [count, size] and [rows, n].

    A CPU spends longer fetching a table's row than multiplying it, so requests are grouped by their block.
    """
    (rows, each), (count, size) = chosen.shape, blocks.shape
    if jax.default_backend() != "cpu" or rows < _TILE:
        return gather_dot(queries, table, take(blocks, chosen, PAD).reshape(rows, -1))
    wanted = chosen.ravel()
    asked = jnp.zeros(count, jnp.int32).at[wanted].add(1, mode="drop")
    tiles = -(-asked // _TILE)
    requests = jnp.arange(len(wanted), dtype=jnp.int32)
    by_block, order = jax.lax.sort((wanted, requests), num_keys=1, is_stable=False)
    gaps = tiles * _TILE - asked  # the empty places in each block's last tile
    places = jnp.where(by_block == PAD, PAD, requests + take(jnp.cumsum(gaps) - gaps, by_block))

    step = max(_CHUNK_VALUES // ((size + _TILE) * table.shape[1]), 1)
    most = -(-(len(wanted) // _TILE + min(count, len(wanted))) // step) * step
    tile_requests = (
        jnp.full(most * _TILE, PAD, jnp.int32).at[places].set(order, mode="drop").reshape(most, _TILE)
    )

    def multiply(chunk: jax.Array, dots: jax.Array) -> jax.Array:
        part = jax.lax.dynamic_slice_in_dim(tile_requests, chunk * step, step)
        vectors = take(table, take(blocks, take(wanted, part[:, 0], PAD), PAD)).astype(jnp.float32)
        products = jnp.einsum(
            "tqd,tsd->tqs",
            take(queries, jnp.where(part == PAD, PAD, part // each)),
            vectors,
            precision="highest",
        )
        return dots.at[part].set(products, mode="drop")

    dots = jax.lax.fori_loop(
        0, -(-tiles.sum() // step), multiply, jnp.zeros((len(wanted), size), jnp.float32)
    )
    return dots.reshape(rows, each * size)
