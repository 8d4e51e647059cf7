"""The shared softmax, whole or in chunks. The logits stay in registers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jslide.ops.mosaic.launch import Ref, launch
from jslide.ops.mosaic.product import ROWS, Place, Product
from jslide.ops.mosaic.tiles import FLAT, Tile
from jslide.ops.softmax import NOTHING
from jslide.ops.sparse import PAD, SparseRows

_WORD = 32  # bits
_LOG2_E = math.log2(math.e)


def bounded_softmax(
    hidden: jax.Array, labels: jax.Array, offsets: jax.Array, positives: SparseRows, bound: float
) -> Any:
    if labels.dtype != jnp.bfloat16:
        return NotImplemented
    logits = Product(hidden, labels, (False, True))

    def exponentials(place: Place, negatives: jax.Array, powers: Ref, sums: Ref) -> None:
        found = jnp.exp2(negatives * _LOG2_E - bound * _LOG2_E).astype(powers.dtype)
        place.write(powers, found)
        sums[place.column, pl.ds(place.row * ROWS, ROWS)] = found.astype(jnp.float32).sum(axis=1)

    outputs = logits.matrix(), _by_tile(logits)
    powers, sums = _on_negatives(exponentials, logits, offsets, positives, (), outputs)
    rows, slots = logits.shape
    return _positive_logits(hidden, labels, offsets, positives), powers[:rows, :slots], sums.sum(axis=0)[:rows]


def logsumexp(hidden: jax.Array, labels: jax.Array, offsets: jax.Array, positives: SparseRows) -> Any:
    if labels.dtype != jnp.bfloat16:
        return NotImplemented
    logits = Product(hidden, labels, (False, True))
    tile = logits.tile(logits.tile_columns)

    def tile_logsumexp(place: Place, negatives: jax.Array, out: Ref) -> None:
        top = negatives.max(axis=1)
        total = jnp.exp(negatives - tile.spread(top)).sum(axis=1)
        out[place.column, pl.ds(place.row * ROWS, ROWS)] = top + jnp.log(total)

    (found,) = _on_negatives(tile_logsumexp, logits, offsets, positives, (), [_by_tile(logits)])
    return jax.nn.logsumexp(found, axis=0)[: len(hidden)]


def softmax(
    hidden: jax.Array,
    labels: jax.Array,
    offsets: jax.Array,
    positives: SparseRows,
    totals: jax.Array,
    factors: jax.Array,
) -> Any:
    if labels.dtype != jnp.bfloat16:
        return NotImplemented
    logits = Product(hidden, labels, (False, True))
    tile = logits.tile(logits.tile_columns)

    def tile_softmax(place: Place, negatives: jax.Array, totals: Ref, factors: Ref, out: Ref) -> None:
        total, factor = (tile.spread(tile.load(ref, tile.row_indices(place.row))) for ref in (totals, factors))
        place.write(out, (jnp.exp(negatives - total) * factor).astype(out.dtype))

    (cells,) = _on_negatives(tile_softmax, logits, offsets, positives, (totals, factors), [logits.matrix()])
    return cells[: len(hidden), : len(labels)]


def _by_tile(logits: Product) -> jax.ShapeDtypeStruct:
    """A number for each column of tiles, and each row."""
    return jax.ShapeDtypeStruct((logits.counts[2], logits.padded_rows), jnp.float32)


def _on_negatives(
    finish: Callable[..., None], logits: Product, offsets: jax.Array, positives: SparseRows, *more: Any
) -> Any:
    """`Product.run`, for tiles of logits that have `NOTHING` for the true labels."""
    columns, (inputs, outputs) = logits.tile_columns, more
    word_tile, tile = logits.tile(_WORD), logits.tile(columns)

    def with_negatives(place: Place, sums: jax.Array, offsets: Ref, words: Ref, *refs: Ref) -> None:
        rows, count = tile.row_indices(place.row), columns // _WORD
        found = [tile.load(words, rows, place.column * count + number) for number in range(count)]
        sums += tile.load_rows(offsets, first=place.column * columns)
        bits = jax.lax.shift_left(word_tile.spread(jnp.int32(1)), word_tile.column_indices())
        parts = [
            word_tile.where(word_tile.spread(word) & bits == 0, sums[:, n * _WORD : (n + 1) * _WORD], NOTHING)
            for n, word in enumerate(found)
        ]
        finish(place, jnp.concatenate(parts, axis=1), *refs)

    with_negatives.__name__ = finish.__name__
    offsets = jnp.pad(offsets, (0, -len(offsets) % columns), constant_values=NOTHING)
    return logits.run(with_negatives, (offsets, _as_bits(positives, len(offsets)), *inputs), outputs)


def _as_bits(positives: SparseRows, slots: int) -> jax.Array:
    """[rows, slots / 32] int32, with a bit for each true label."""

    def mark_positives(ids: Ref, rows: Ref, words: Ref) -> None:
        slot, row = FLAT.load(ids, FLAT.row_indices(), other=PAD), FLAT.load(rows, FLAT.row_indices())
        bit = jax.lax.shift_left(FLAT.spread(jnp.int32(1), 1), slot & (_WORD - 1))
        FLAT.atomic("or", words, row, jax.lax.div(slot, _WORD), value=bit)

    zeros, count = jnp.zeros((positives.row_count, slots // _WORD), jnp.int32), len(positives.ids)
    given = positives.ids, positives.rows
    return launch(mark_positives, FLAT.blocks(count), given, changes=[zeros])[0] if count else zeros


def _positive_logits(hidden: jax.Array, labels: jax.Array, offsets: jax.Array, positives: SparseRows) -> jax.Array:
    tile, out = Tile.like(labels), jax.ShapeDtypeStruct(positives.ids.shape, jnp.float32)

    def positive_logits(hidden: Ref, labels: Ref, offsets: Ref, ids: Ref, rows: Ref, out: Ref) -> None:
        entries = tile.row_indices()
        slot, row = tile.load(ids, entries, other=PAD), tile.load(rows, entries)
        pair = tile.load_rows(hidden, row).astype(jnp.float32), tile.load_rows(labels, slot).astype(jnp.float32)
        tile.store(out, entries, value=tile.load(offsets, slot) + (pair[0] * pair[1]).sum(axis=1))

    if not out.size:
        return jnp.zeros(0, jnp.float32)
    given = hidden, labels, offsets, positives.ids, positives.rows
    return launch(positive_logits, tile.blocks(out.size), given, [out])[0]
