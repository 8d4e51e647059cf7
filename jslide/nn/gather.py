"""The padded gather, for a caller's own arrays. The kernel trusts its ids, so this checks them."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jslide.errors import DataError
from jslide.nn.targets import as_ids
from jslide.ops import gather
from jslide.ops.sparse import PAD, take


def gather_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """`table[ids]`, with zeros in empty slots. Its gradient by `table` is a dense array.

    Args:
        table: [rows, width], float32 or bfloat16.
        ids: Of any shape. A negative one, or `PAD`, is an empty slot. One past the table cannot raise under
            `jax.jit`, so it gives NaN.

    Example:
        >>> jslide.gather_rows(jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([1, -1])).tolist()
        [[3.0, 4.0], [0.0, 0.0]]
    """
    if (table := jnp.asarray(table)).ndim != 2 or table.dtype not in (jnp.float32, jnp.bfloat16):
        raise DataError(f"table must be [rows, width], float32 or bfloat16; got {jax.typeof(table)}.")
    ids = as_ids(ids, len(table), "ids")
    rows = _gather(table, jnp.where(ids == len(table), PAD, ids).ravel()).reshape(*ids.shape, table.shape[1])
    return jnp.where((ids == len(table))[..., None], jnp.nan, rows)


@jax.custom_jvp
def _gather(table: jax.Array, ids: jax.Array) -> jax.Array:
    return gather.gather_rows(table, ids, table.dtype, False)


_gather.defjvps(lambda change, _, table, ids: take(change, ids), None)
