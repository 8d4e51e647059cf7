"""Reads the touched rows, applies the optimizer and writes them back, in one pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jslide.ops.sparse import PAD
from jslide.ops.triton.gather import row_tile, whole_width
from jslide.ops.triton.launch import launch, load, store, tile_span


def update_rows(
    rule: Callable[..., Sequence[jax.Array]],
    arrays: Sequence[jax.Array],
    ids: jax.Array,
    gradient: jax.Array,
    scalars: Sequence[jax.Array],
) -> Sequence[jax.Array]:
    count, width = gradient.shape
    tile, warps = row_tile(width)

    def kernel(_arrays: Any, ids_ref: Any, gradient: Any, scalars: Any, *outs: Any) -> None:
        positions = tile_span(0, tile)[:, None]
        ids = load(ids_ref, positions, other=PAD)
        values = load(gradient, positions, whole_width(gradient), where=ids != PAD)
        old = [load(out, ids, whole_width(out)) for out in outs]
        new = rule(ids, values.astype(jnp.float32), old, [scalar[0] for scalar in scalars])
        for out, rows in zip(outs, new, strict=True):
            store(out, ids, whole_width(out), value=rows)

    out = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
    aliases = {index: index for index in range(len(arrays))}
    return launch(kernel, "update_rows", (pl.cdiv(count, tile),), out, warps=warps, aliases=aliases)(
        list(arrays), ids, gradient, [scalar[None] for scalar in scalars]
    )
