"""The embedding bag, and its gradient. That is summed id by id, so it needs no atomics of floats."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jslide.ops.embedding import Terms
from jslide.ops.mosaic.launch import Ref, block_index, launch
from jslide.ops.mosaic.tiles import FLAT, Tile
from jslide.ops.sparse import PAD, SparseRows

_BAG_VALUES, _REPEAT_VALUES = 64, 32  # that a lane has in flight. More take registers from other blocks
_FEW_REPEATS = 8  # an id with more gets a block of its own
_ENTRIES_A_BLOCK = 64  # of the batch, for each such block


def embed(table: jax.Array, rows: SparseRows) -> jax.Array:
    tile, out = Tile.of(table.shape[1]), jax.ShapeDtypeStruct((rows.row_count, table.shape[1]), jnp.float32)

    def embedding_bag(table: Ref, ids: Ref, values: Ref, offsets: Ref, out: Ref) -> None:
        row = block_index()
        total = _weighted_sum(tile, table, ids, values, (offsets[row], offsets[row + 1]), _BAG_VALUES)
        tile.store_rows(out, row, value=total, where=tile.row_indices(0) == 0)

    if not (rows.ids.size and rows.row_count):
        return jnp.zeros(out.shape, out.dtype)
    return launch(embedding_bag, rows.row_count, (table, rows.ids, rows.values, rows.offsets), [out])[0]


def gradient_by_id(rows: SparseRows, gradient: jax.Array, table_rows: int) -> tuple[Any, ...]:
    tile, out = Tile.of(gradient.shape[1]), jax.ShapeDtypeStruct((len(rows.ids), gradient.shape[1]), jnp.float32)
    if not rows.ids.size:
        return rows.ids, jnp.zeros(out.shape, out.dtype), None
    ids, terms = _grouped(rows, gradient, table_rows)

    def sum_by_id(ids: Ref, terms: Terms, out: Ref) -> None:
        def write(slots: jax.Array, _: jax.Array, sums: Callable[[], jax.Array]) -> None:
            tile.store_rows(out, slots, value=sums())

        for_each_sum(tile, ids, terms, write)

    return ids, launch(sum_by_id, blocks_for(tile, terms), (ids, terms), [out])[0], terms


def blocks_for(tile: Tile, terms: Terms) -> int:
    return _own_blocks(terms) + tile.blocks(len(terms.rows))


def for_each_sum(tile: Tile, ids: Ref, terms: Any, use: Callable[..., None]) -> None:
    """Calls `use(slots, ids, sums)` for this block's tiles. `sums()` gives their rows of the gradient.

    The first blocks each take the ids that repeat most, one at a time. The rest give an id a row.
    """
    own_blocks, block = _own_blocks(terms), block_index()
    is_own = block < own_blocks
    jobs = jnp.where(is_own, jax.lax.div(terms.totals[1] - block + own_blocks - 1, own_blocks), 1)

    @pl.loop(0, jobs)
    def _(job: jax.Array) -> None:
        def one_slot() -> jax.Array:
            return tile.where(tile.row_indices(0) == 0, terms.frequent[block + job * own_blocks], PAD)

        slots = jax.lax.cond(is_own, one_slot, lambda: tile.row_indices(block - own_blocks))
        found = [tile.load(ref, slots) for ref in (ids, terms.rows, terms.values, terms.starts, terms.repeats)]
        chosen, row, value, start, repeats = found
        is_here = (slots < ids.shape[0]) & (chosen != PAD) & (repeats <= jnp.where(is_own, PAD, _FEW_REPEATS))

        def of_one_id(first: jax.Array) -> jax.Array:
            slot = terms.frequent[block + job * own_blocks]
            bounds = terms.starts[slot], terms.starts[slot] + terms.repeats[slot]
            return first + _weighted_sum(tile, terms.gradient, terms.more_rows, terms.more_values, bounds, _REPEAT_VALUES)

        def of_each_row(first: jax.Array) -> jax.Array:
            count = tile.where(is_here, repeats, 0)

            def add(step: jax.Array, total: jax.Array) -> jax.Array:
                entries = [tile.where(2 * step + n < count, start + 2 * step + n, PAD) for n in range(2)]
                return _add(tile, total, terms.gradient, terms.more_rows, terms.more_values, entries)

            return jax.lax.fori_loop(0, jax.lax.div(tile.most(count) + 1, 2), add, first)

        def sums() -> jax.Array:
            first = tile.load_rows(terms.gradient, row, where=is_here) * tile.spread(value)
            return jax.lax.cond(is_own, of_one_id, of_each_row, first)

        wanted = tile.where(is_here, slots, PAD), tile.where(is_here, chosen, PAD)
        pl.when(is_own | (tile.most(is_here) > 0))(lambda: use(*wanted, sums))


def _own_blocks(terms: Terms) -> int:
    return pl.cdiv(terms.rows.shape[0], _ENTRIES_A_BLOCK)


def _weighted_sum(tile: Tile, table: Ref, ids: Ref, values: Ref, bounds: Any, lane_values: int) -> jax.Array:
    """Of the entries between two `bounds`, in every row of the tile."""
    start, stop = bounds
    in_flight = min(max(lane_values * tile.row_lanes // tile.columns, 1), pl.cdiv(96, tile.rows))

    def add(step: jax.Array, total: jax.Array) -> jax.Array:
        entries = (start + tile.row_indices(step * in_flight + number) for number in range(in_flight))
        return _add(tile, total, table, ids, values, [tile.where(own < stop, own, PAD) for own in entries])

    steps = jax.lax.div(stop - start + in_flight * tile.rows - 1, in_flight * tile.rows)
    return tile.sum_of_rows(jax.lax.fori_loop(0, steps, add, tile.zeros()))


def _add(tile: Tile, total: jax.Array, table: Ref, ids: Ref, values: Ref, entries: list[jax.Array]) -> jax.Array:
    chosen = [tile.load(ids, own, other=PAD) for own in entries]
    factors = [tile.load(values, own) for own in entries]
    found = [tile.load_rows(table, own) for own in chosen]
    for own, factor, rows in zip(chosen, factors, found, strict=True):
        total += rows.astype(jnp.float32) * tile.spread(tile.where(own == PAD, 0.0, factor))
    return total


def _grouped(rows: SparseRows, gradient: jax.Array, table_rows: int) -> tuple[jax.Array, Terms]:
    """A counting sort, through a scratch word for each id. It reads no weight, so it runs beside the step."""
    count = len(rows.ids)
    blocks, ints = FLAT.blocks(count), jax.ShapeDtypeStruct((count,), jnp.int32)

    def clear_counts(ids: Ref, words: Ref, totals: Ref) -> None:
        FLAT.store(words, FLAT.load(ids, FLAT.row_indices(), other=PAD), value=0)
        FLAT.store(totals, FLAT.row_indices(), value=0)

    def count_ids(ids: Ref, ranks: Ref, words: Ref) -> None:
        entries = FLAT.row_indices()
        FLAT.store(ranks, entries, value=FLAT.atomic("add", words, FLAT.load(ids, entries, other=PAD), value=1))

    def share_out(ids: Ref, ranks: Ref, distinct: Ref, starts: Ref, repeats: Ref, *more: Ref) -> None:
        (frequent, words, totals), entries = more, FLAT.row_indices()
        own = FLAT.load(ids, entries, other=PAD)
        own = FLAT.where((FLAT.load(ranks, entries) == 0) & (own < table_rows), own, PAD)
        others = FLAT.load(words, own, other=1) - 1
        start = FLAT.atomic("add", totals, 0, value=others, where=others > 0)
        is_frequent = others > _FEW_REPEATS
        FLAT.store(frequent, FLAT.atomic("add", totals, 1, value=1, where=is_frequent), value=entries, where=is_frequent)
        FLAT.store(words, own, value=start)
        for ref, value in ((distinct, own), (starts, start), (repeats, others)):
            FLAT.store(ref, entries, value=value)

    def move_repeats(ids: Ref, owners: Ref, values: Ref, ranks: Ref, words: Ref, *outs: Ref) -> None:
        entries = FLAT.row_indices()
        own, rank, *found = (FLAT.load(ref, entries) for ref in (ids, ranks, owners, values))
        position = FLAT.load(words, own, where=rank > 0) + rank - 1
        for out, value in zip(outs, found, strict=True):
            FLAT.store(out, position, value=value, where=rank > 0)

    sizes = [ints.update(shape=(size,)) for size in (table_rows, 2, count // _FEW_REPEATS + 1)]
    words, totals = launch(clear_counts, blocks, [rows.ids], sizes[:2])
    ranks, words = launch(count_ids, blocks, [rows.ids], [ints], changes=[words])
    shared = launch(share_out, blocks, [rows.ids, ranks], [ints, ints, ints, sizes[2]], changes=[words, totals])
    ids, starts, repeats, frequent, words, totals = shared
    given = rows.ids, rows.rows, rows.values, ranks, words
    more = launch(move_repeats, blocks, given, [ints, ints.update(dtype=jnp.float32)])
    return ids, Terms(gradient, rows.rows, rows.values, starts, repeats, *more, frequent, totals)
