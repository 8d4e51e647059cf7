"""Groups a batch's entries by id: a counting sort, through a scratch word for each id.

It reads no weight, so it runs beside the forward pass.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jslide.ops.mosaic.launch import Ref, launch
from jslide.ops.mosaic.tiles import FLAT, Tile
from jslide.ops.sparse import PAD, SparseRows

_ALL_FREQUENT, _FREQUENT, _RARE, _REPEATS = range(4)  # the counters


def most_repeats(tile: Tile) -> int:
    """Of an id that shares a tile. One with more has enough entries to fill a tile's slots."""
    return max(tile.rows - 2, 8)


def group_by_id(rows: SparseRows, table_rows: int, tile: Tile) -> Sequence[jax.Array]:
    """Each slot's id, and then the fields of `Terms` from `rows` on.

    Each frequent id gets the first slot of a tile, which it has to itself. The rare ones follow with no gaps.
    """
    count, most = len(rows.ids), most_repeats(tile)

    def clear_counts(ids: Ref, words: Ref, counters: Ref, distinct: Ref) -> None:
        entries = FLAT.row_indices()
        FLAT.store(words, FLAT.load(ids, entries, other=PAD), value=0)
        FLAT.store(counters, entries, value=0)
        FLAT.store(distinct, entries, value=PAD)

    def count_ids(ids: Ref, ranks: Ref, words: Ref, counters: Ref) -> None:
        entries = FLAT.row_indices()
        rank = FLAT.atomic("add", words, FLAT.load(ids, entries, other=PAD), value=1)
        FLAT.atomic("add", counters, _ALL_FREQUENT, value=1, where=rank == most + 1)
        FLAT.store(ranks, entries, value=rank)

    def give_slots(rows: SparseRows, ranks: Ref, *refs: Ref) -> None:
        (*by_slot, words, counters), entries = refs, FLAT.row_indices()
        own = FLAT.where(FLAT.load(ranks, entries) == 0, FLAT.load(rows.ids, entries, other=PAD), PAD)
        repeats = FLAT.load(words, own) - 1
        frequent = FLAT.atomic("add", counters, _FREQUENT, value=1, where=repeats > most)
        rare = FLAT.atomic("add", counters, _RARE, value=1, where=(repeats >= 0) & (repeats <= most))
        start = FLAT.atomic("add", counters, _REPEATS, value=repeats, where=repeats > 0)
        slot = FLAT.where(repeats > most, frequent * tile.rows, counters[_ALL_FREQUENT] * tile.rows + rare)
        found = FLAT.load(rows.rows, entries), FLAT.load(rows.values, entries), start, start + repeats, own
        for ref, value in zip(by_slot, found, strict=True):
            FLAT.store(ref, slot, value=value, where=repeats >= 0)
        FLAT.store(words, own, value=start)

    def move_repeats(rows: SparseRows, ranks: Ref, words: Ref, *outs: Ref) -> None:
        entries = FLAT.row_indices()
        own, rank, *found = (FLAT.load(ref, entries) for ref in (rows.ids, ranks, rows.rows, rows.values))
        position = FLAT.load(words, own, where=rank > 0) + rank - 1
        for out, value in zip(outs, found, strict=True):
            FLAT.store(out, position, value=value, where=rank > 0)

    blocks, ints = FLAT.blocks(count), jax.ShapeDtypeStruct((count,), jnp.int32)
    floats, sizes = ints.update(dtype=jnp.float32), [ints.update(shape=(n,)) for n in (table_rows, 4, count)]
    words, counters, ids = launch(clear_counts, blocks, [rows.ids], sizes)
    ranks, *scratch = launch(count_ids, blocks, [rows.ids], [ints], changes=[words, counters])
    outputs = ints, floats, ints, ints
    *by_slot, ids, words, _ = launch(give_slots, blocks, (rows, ranks), outputs, changes=[ids, *scratch])
    return ids, *by_slot, *launch(move_repeats, blocks, (rows, ranks, words), [ints, floats])
