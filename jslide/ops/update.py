"""Updates some rows of a table and of its optimizer state, in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jslide.ops.dispatch import kernel_of, op
from jslide.ops.sparse import PAD, take

_CPU_VALUES = 1 << 16  # that stay in the cache

# rule(ids [n, 1], gradient [n, width], rows of each array, scalars) gives each array's new rows. In a kernel
# it gets tiles whose width is padded with zeros, so it must treat rows alike and use only what kernels lower.
Rule = Callable[[jax.Array, jax.Array, Sequence[jax.Array], Sequence[jax.Array]], Sequence[jax.Array]]


def sums_terms() -> bool:
    """Whether `update_rows` takes the `Terms` of `embed_gradient` for a gradient."""
    return kernel_of("gradient_by_id") is not None


@op("update_rows")
def update_rows(
    rule: Rule, arrays: Sequence[jax.Array], ids: jax.Array, gradient: jax.Array, scalars: Sequence[jax.Array]
) -> Sequence[jax.Array]:
    """`arrays` are [rows, width] or [rows, 1]. `gradient` has a row for each of the distinct `ids`."""
    size = max(_CPU_VALUES // gradient.shape[1], 1)
    if jax.default_backend() != "cpu" or len(ids) <= 8 * size:
        return _update(rule, arrays, ids, gradient, scalars)
    # A CPU writes every intermediate array. So it takes a few rows at a time, and skips the empty slots.
    ids, gradient = jnp.asarray(ids), jnp.asarray(gradient)
    (filled,) = jnp.nonzero(ids != PAD, size=len(ids) + size, fill_value=PAD)

    def update_some(number: jax.Array, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
        positions = jax.lax.dynamic_slice_in_dim(filled, number * size, size)
        return _update(rule, arrays, take(ids, positions, PAD), take(gradient, positions), scalars)

    return jax.lax.fori_loop(0, -(-jnp.count_nonzero(ids != PAD) // size), update_some, list(arrays))


def _update(
    rule: Rule, arrays: Sequence[jax.Array], ids: jax.Array, gradient: jax.Array, scalars: Sequence[jax.Array]
) -> Sequence[jax.Array]:
    old = [take(array, ids) for array in arrays]
    # Gathering everything first lets XLA write in place, where it would copy a table still to be read.
    new = jax.lax.optimization_barrier(rule(ids[:, None], gradient.astype(jnp.float32), old, scalars))
    return [
        array.at[ids].set(rows.astype(array.dtype), mode="drop", wrap_negative_indices=False)
        for array, rows in zip(arrays, new, strict=True)
    ]
