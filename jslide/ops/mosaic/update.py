"""Reads the touched rows, applies the optimizer and writes them back, in one pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jslide.ops.embedding import Terms
from jslide.ops.mosaic.embedding import with_sums
from jslide.ops.mosaic.launch import Ref, launch
from jslide.ops.mosaic.tiles import Tile
from jslide.ops.sparse import PAD
from jslide.ops.update import Rule


def update_rows(
    rule: Rule,
    arrays: Sequence[jax.Array],
    ids: jax.Array,
    gradient: jax.Array | Terms,
    scalars: Sequence[jax.Array],
) -> Sequence[jax.Array]:
    """`Terms` are summed as their rows are updated, so that the gradient never reaches memory."""
    width = arrays[0].shape[1]
    tile = Tile.of(width) if isinstance(gradient, Terms) else Tile.like(arrays[0])

    def update_rows(ids: Ref, gradient: Any, scalars: list[Ref], *refs: Ref) -> None:
        def update(chosen: jax.Array, sums: Callable[[], jax.Array]) -> None:
            is_wide = [ref.shape[1] == width for ref in refs]
            old = [
                tile.load_rows(ref, chosen) if wide else tile.load(ref, chosen, 0)
                for ref, wide in zip(refs, is_wide, strict=True)
            ]
            numbers = [scalar[0] for scalar in scalars]
            new = tile.apply(rule, chosen, sums().astype(jnp.float32), old, numbers)
            for ref, wide, rows in zip(refs, is_wide, new, strict=True):
                if wide:
                    tile.store_rows(ref, chosen, value=rows)
                else:
                    tile.store(ref, chosen, 0, value=rows)

        if isinstance(gradient, Terms):
            with_sums(tile, ids, gradient, update)
            return
        slots = tile.row_indices()
        chosen, values = tile.load(ids, slots, other=PAD), tile.load_rows(gradient, slots)
        pl.when(tile.most(chosen != PAD) > 0)(lambda: update(chosen, lambda: values))

    if not len(ids):
        return arrays
    blocks = tile.blocks(len(ids))
    return launch(update_rows, blocks, (ids, gradient, [scalar[None] for scalar in scalars]), changes=arrays)
