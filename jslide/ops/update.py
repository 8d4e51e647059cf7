"""Updates some rows of a table and of its optimizer state, in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jslide.ops.dispatch import op
from jslide.ops.sparse import take

# rule(ids [n, 1], gradient [n, width], rows of each array, scalars) gives each array's new rows. In a kernel
# it gets tiles whose width is padded with zeros, so it must treat rows alike and use what Triton lowers.
Rule = Callable[[jax.Array, jax.Array, Sequence[jax.Array], Sequence[jax.Array]], Sequence[jax.Array]]


@op("update_rows")
def update_rows(
    rule: Rule, arrays: Sequence[jax.Array], ids: jax.Array, gradient: jax.Array, scalars: Sequence[jax.Array]
) -> Sequence[jax.Array]:
    """`arrays` are [rows, width] or [rows, 1]. `gradient` has a row for each of the distinct `ids`."""
    old = [take(array, ids) for array in arrays]
    # Gathering everything first lets XLA write in place, where it would copy a table still to be read.
    new = jax.lax.optimization_barrier(rule(ids[:, None], gradient.astype(jnp.float32), old, scalars))
    return [
        array.at[ids].set(rows.astype(array.dtype), mode="drop", wrap_negative_indices=False)
        for array, rows in zip(arrays, new, strict=True)
    ]
