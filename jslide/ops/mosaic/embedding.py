"""The embedding bag, and its gradient. That is summed id by id, so it needs no atomics of floats."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jslide.ops.embedding import Terms
from jslide.ops.mosaic.grouping import group_by_id, most_repeats
from jslide.ops.mosaic.launch import Ref, block_index, launch
from jslide.ops.mosaic.tiles import Tile
from jslide.ops.sparse import PAD, SparseRows

_IN_FLIGHT_BYTES = 128  # that a lane has in flight. More take registers from other blocks

Entries = list[tuple[jax.Array, jax.Array]]  # for each of a few tiles, an id and a factor for each row


class _Bag(NamedTuple):
    """Weighted rows of a table."""

    tile: Tile
    table: Ref
    ids: Ref
    factors: Ref

    def entries(self, positions: list[jax.Array], stop: jax.Array) -> Entries:
        wanted = [self.tile.where(each < stop, each, PAD) for each in positions]
        return [
            (self.tile.load(self.ids, each, other=PAD), self.tile.load(self.factors, each)) for each in wanted
        ]

    def add(
        self, total: jax.Array, first: Entries, of_step: Callable[[Any], Entries], steps: Any
    ) -> jax.Array:
        """Each step's entries are loaded during the step before."""
        tile = self.tile

        def add_step(step: jax.Array, state: tuple[jax.Array, Entries]) -> tuple[jax.Array, Entries]:
            (total, entries), upcoming = state, of_step(step + 1)
            found = [tile.load_rows(self.table, ids) for ids, _ in entries]
            for (ids, factors), rows in zip(entries, found, strict=True):
                total += rows.astype(jnp.float32) * tile.spread(tile.where(ids == PAD, 0.0, factors))
            return total, upcoming

        return jax.lax.fori_loop(0, steps, add_step, (total, first))[0]

    def sum(self, total: jax.Array, start: jax.Array, stop: jax.Array) -> jax.Array:
        """Of the rows of `total` and the entries from `start` up to `stop`, in every row of the tile."""
        tile = self.tile
        tile_bytes = tile.columns // tile.row_lanes * self.table.dtype.itemsize
        tiles = min(max(_IN_FLIGHT_BYTES // tile_bytes, 1), pl.cdiv(96, tile.rows))

        def of_step(step: Any) -> Entries:
            return self.entries([start + tile.row_indices(step * tiles + n) for n in range(tiles)], stop)

        steps = jax.lax.div(stop - start + tiles * tile.rows - 1, tiles * tile.rows)
        return tile.sum_of_rows(self.add(total, of_step(0), of_step, steps))


def embed(table: jax.Array, rows: SparseRows) -> jax.Array:
    tile, out = Tile.of(table.shape[1]), jax.ShapeDtypeStruct((rows.row_count, table.shape[1]), jnp.float32)

    def embedding_bag(table: Ref, ids: Ref, values: Ref, offsets: Ref, out: Ref) -> None:
        row = block_index()
        total = _Bag(tile, table, ids, values).sum(tile.zeros(), offsets[row], offsets[row + 1])
        tile.store_rows(out, row, value=total, where=tile.row_indices(0) == 0)

    if not (rows.ids.size and rows.row_count):
        return jnp.zeros(out.shape, out.dtype)
    return launch(embedding_bag, rows.row_count, (table, rows.ids, rows.values, rows.offsets), [out])[0]


def gradient_by_id(rows: SparseRows, gradient: jax.Array, table_rows: int) -> tuple[Any, ...]:
    tile, out = (
        Tile.of(gradient.shape[1]),
        jax.ShapeDtypeStruct((len(rows.ids), gradient.shape[1]), jnp.float32),
    )
    if not rows.ids.size:
        return rows.ids, jnp.zeros(out.shape, out.dtype), None
    ids, *groups = group_by_id(rows, table_rows, tile)
    terms = Terms._make((gradient, *groups))

    def sum_by_id(ids: Ref, terms: Terms, out: Ref) -> None:
        def write(chosen: jax.Array, sums: Callable[[], jax.Array]) -> None:
            tile.store_rows(out, tile.row_indices(), value=sums(), where=chosen != PAD)

        with_sums(tile, ids, terms, write)

    return ids, launch(sum_by_id, tile.blocks(len(ids)), (ids, terms), [out])[0], terms


def with_sums(tile: Tile, ids: Ref, terms: Any, use: Callable[..., None]) -> None:
    """Calls `use(ids, sums)` if this block's tile has any id. `sums()` gives their rows of the gradient."""
    slots, first_slot = tile.row_indices(), block_index() * tile.rows
    chosen = tile.load(ids, slots, other=PAD)
    row, value, start, stop = (
        tile.load(ref, slots) for ref in (terms.rows, terms.values, terms.starts, terms.stops)
    )
    first_id, bounds = ids[first_slot], (terms.starts[first_slot], terms.stops[first_slot])
    value, start, stop = (
        tile.where(chosen == PAD, 0, each) for each in (value, start, stop)
    )  # never written
    more = _Bag(tile, terms.gradient, terms.more_rows, terms.more_values)

    def of_step(step: Any) -> Entries:
        return more.entries([start + 2 * step, start + 2 * step + 1], stop)

    def sums() -> jax.Array:
        entries, first = (
            of_step(0),
            tile.load_rows(terms.gradient, row, where=chosen != PAD) * tile.spread(value),
        )

        def each_in_its_row() -> jax.Array:
            return more.add(first, entries, of_step, jax.lax.div(tile.most(stop - start) + 1, 2))

        is_frequent = bounds[1] - bounds[0] > most_repeats(tile)
        return jax.lax.cond(is_frequent, lambda: more.sum(first, *bounds), each_in_its_row)

    pl.when(first_id != PAD)(lambda: use(chosen, sums))
