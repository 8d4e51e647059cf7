"""Kernels that give each lane an id: making a batch, finding repeats, and filling buckets."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jslide.ops.assemble import RowQueue
from jslide.ops.mosaic.launch import Ref, launch
from jslide.ops.mosaic.tiles import FLAT
from jslide.ops.sparse import PAD, SparseRows, take

_MOST_CLEARED = 1 << 21  # words, in about the time of a launch


def assemble(queue: RowQueue, window: jax.Array, rows: int, capacity: int) -> SparseRows:
    def assemble_batch(
        queue: RowQueue, window: Ref, ids: Ref, values: Ref, offsets: Ref, owners: Ref
    ) -> None:
        (first, stop), entries = (window[0], window[1]), FLAT.row_indices()
        before, total = queue.totals[first], queue.totals[stop]

        def offset_of(row: jax.Array) -> jax.Array:
            return FLAT.load(queue.totals, jnp.minimum(first + row, stop)) - before

        owner = FLAT.spread(jnp.int32(0), 1)
        for bit in reversed(range((rows - 1).bit_length())):  # a binary search
            owner = FLAT.where(offset_of(owner + (1 << bit)) <= entries, owner + (1 << bit), owner)
        is_filled = entries < total - before
        source = FLAT.load(queue.starts, first + owner, where=is_filled) + entries - offset_of(owner)
        found = FLAT.load(queue.ids, source, where=is_filled, other=PAD)
        FLAT.store(values, entries, value=FLAT.load(queue.values, source, where=is_filled))
        FLAT.store(ids, entries, value=found)
        FLAT.store(owners, entries, value=FLAT.where(is_filled, owner, 0))
        FLAT.store(offsets, entries, value=offset_of(entries))

    ints = jax.ShapeDtypeStruct((capacity,), jnp.int32)
    out = ints, ints.update(dtype=jnp.float32), ints.update(shape=(rows + 1,)), ints
    return SparseRows(*launch(assemble_batch, FLAT.blocks(max(capacity, rows + 1)), (queue, window), out))


def first_indices(ids: jax.Array, size: int) -> jax.Array:
    """Through a scratch word for each id. Of very many, only those of the given ids are ever touched."""

    def clear_words(ids: Ref, words: Ref) -> None:
        FLAT.store(words, FLAT.load(ids, FLAT.row_indices(), other=PAD), value=PAD)

    def least_index(ids: Ref, words: Ref) -> None:
        indices = FLAT.row_indices()
        FLAT.atomic("min", words, FLAT.load(ids, indices, other=PAD), value=indices)

    words: Sequence[jax.Array] = [jnp.full(size, PAD, jnp.int32)]  # which need not wait for the ids
    if size > _MOST_CLEARED:
        words = launch(clear_words, FLAT.blocks(len(ids)), [ids], [jax.ShapeDtypeStruct((size,), jnp.int32)])
    return take(launch(least_index, FLAT.blocks(len(ids)), [ids], changes=words)[0], ids, PAD)


def fill_buckets(
    first: jax.Array, codes: jax.Array, buckets: int, capacity: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """An atomic counter for each bucket hands out its slots, so nothing is sorted."""
    labels, tables = codes.shape
    blocks = FLAT.blocks(labels)

    def fill(first: Ref, codes: Ref, slots: Ref, counts: Ref) -> None:
        turn, after = FLAT.row_indices(), labels - first[0]
        label = FLAT.where(turn < labels, FLAT.where(turn < after, turn + first[0], turn - after), PAD)

        def add_to(table: jax.Array, _: None) -> None:
            bucket = FLAT.load(codes, label, table, other=PAD)
            slot = FLAT.atomic("add", counts, table, bucket, value=1)
            FLAT.store(slots, table, bucket, slot, value=label)
            FLAT.store(codes, label, table, value=PAD, where=slot >= capacity)

        jax.lax.fori_loop(0, tables, add_to, None)

    empty = jnp.full((tables, buckets, capacity), PAD, jnp.int32), jnp.zeros((tables, buckets), jnp.int32)
    bucket_of, slots, counts = launch(fill, blocks, [first[None]], changes=[codes, *empty])
    return slots, jnp.minimum(counts, capacity), bucket_of
