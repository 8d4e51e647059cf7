"""Row updates for a caller's own arrays. The kernels trust their ids and shapes, so these check them."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from jslide.errors import ConfigError, DataError
from jslide.nn import row_adam as optim
from jslide.nn.row_adam import RowAdam, RowAdamState
from jslide.nn.targets import as_ids
from jslide.ops.sparse import RowGrad


def apply_rows(
    optimizer: RowAdam, table: jax.Array, state: RowAdamState, gradient: RowGrad | jax.Array
) -> tuple[jax.Array, RowAdamState]:
    """One step, in place if `table` and `state` are donated.

    A `RowGrad`'s ids must be distinct, apart from empty places: `PAD`, or negative. A gradient that is shaped
    like `table` touches every row.
    """
    check_optimizer(optimizer)
    table = jnp.asarray(table)
    if (kept := len(state.moments[0])) != len(table):
        raise DataError(f"the table has {len(table)} rows, but its state {kept}. Use optimizer.init(table).")
    if isinstance(gradient, RowGrad):
        gradient = _flat(gradient, len(table))
        shape = (len(table), *gradient.values.shape[1:])
    else:
        gradient = jnp.asarray(gradient)
        shape = gradient.shape
    if shape != table.shape:
        raise DataError(f"the table has the shape {table.shape}, but this gradient is for one of {shape}.")
    return optim.apply_rows(optimizer, table, state, gradient)


def merge_rows(table_rows: int, *gradients: RowGrad) -> RowGrad:
    """The sum of gradients of one table. Their ids may have any shape, and repeat; the result's do not."""
    return optim.merge_rows(table_rows, *(_flat(gradient, table_rows) for gradient in gradients))


def check_optimizer(optimizer: RowAdam) -> None:
    if not isinstance(optimizer, RowAdam):
        raise ConfigError(
            f"a table's optimizer must be a jslide.RowAdam; got a {type(optimizer).__name__}. "
            "Keep your Optax chain for the encoder."
        )


def _flat(gradient: RowGrad, table_rows: int) -> RowGrad:
    ids, shape = as_ids(gradient.ids, table_rows, "a gradient"), np.shape(gradient.values)
    if shape[: ids.ndim] != ids.shape:
        raise DataError(f"a gradient needs a row of values for each id; got {shape} for {ids.shape}.")
    return RowGrad(ids.ravel(), jnp.asarray(gradient.values).reshape(ids.size, *shape[ids.ndim :]))
