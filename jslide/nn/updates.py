"""Row updates for a caller's own arrays. The kernels trust their ids and shapes, so these check them."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from jslide.errors import ConfigError, DataError
from jslide.nn import row_adam
from jslide.nn.row_adam import RowAdam, RowAdamState
from jslide.nn.row_grad import RowGrad, add_rows
from jslide.nn.targets import as_ids


def apply_rows(
    optimizer: RowAdam, table: jax.Array, state: RowAdamState, gradient: RowGrad | jax.Array
) -> tuple[jax.Array, RowAdamState]:
    """One step of `optimizer` on a bare array. It is in place if `table` and `state` are donated.

    Args:
        optimizer: A `RowAdam`.
        table: [rows, width], or [rows].
        state: From `optimizer.init(table)`, or the last step.
        gradient: A `RowGrad` with distinct ids; or an array shaped like `table`, which touches every row.

    Returns:
        The new table and state.
    """
    check_optimizer(optimizer)
    table = jnp.asarray(table)
    if (kept := len(state.moments[0])) != len(table):
        raise DataError(f"the table has {len(table)} rows, but its state {kept}. Use optimizer.init(table).")
    return row_adam.apply_rows(optimizer, table, state, checked_gradient(gradient, len(table), table.shape))


def merge_rows(table_rows: int, *gradients: RowGrad) -> RowGrad:
    """The sum of gradients of one table.

    Args:
        table_rows: The table's number of rows.
        *gradients: Their ids may have any shape, and repeat; the result's do not.
    """
    return add_rows(*(_checked(gradient, table_rows) for gradient in gradients), rows=table_rows)


def checked_gradient(gradient: RowGrad | jax.Array, rows: int, held: tuple[int, ...]) -> RowGrad | jax.Array:
    """With distinct ids. `held` is the shape of the table's array, which may be padded, or one shard's."""
    if isinstance(gradient, RowGrad):
        gradient = _checked(gradient, rows)
        gradient = gradient if gradient.is_distinct else add_rows(gradient, rows=rows)
        shape = (gradient.origin.rows if gradient.origin else rows, *gradient.values.shape[1:])
        held = (rows, *held[1:])
    else:
        gradient = jnp.asarray(gradient)
        shape = gradient.shape
    if shape != held:
        raise DataError(f"the table has the shape {held}, but this gradient is for one of {shape}.")
    return gradient


def check_optimizer(optimizer: object) -> RowAdam:
    if not isinstance(optimizer, RowAdam):
        raise ConfigError(
            f"a table's optimizer must be a jslide.RowAdam; got a {type(optimizer).__name__}. "
            "Keep your Optax chain for the encoder."
        )
    return optimizer


def _checked(gradient: RowGrad, table_rows: int) -> RowGrad:
    ids = gradient.ids if gradient.origin else as_ids(gradient.ids, table_rows, "a gradient")
    if (shape := np.shape(gradient.values))[: ids.ndim] != ids.shape:
        raise DataError(f"a gradient needs a row of values for each id; got {shape} for {ids.shape}.")
    return gradient if gradient.origin else RowGrad(ids, jnp.asarray(gradient.values))
