"""Row updates for a caller's own arrays. The kernels trust their ids and shapes, so these check them."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jslide.errors import ConfigError, DataError
from jslide.nn.arithmetic import is_finite
from jslide.nn.row_adam import RowAdam, RowAdamState
from jslide.nn.row_grad import RowGrad, add_rows
from jslide.nn.row_optax import Optax, RowOptax, check_row_wise
from jslide.nn.targets import as_ids
from jslide.ops.sparse import PAD

RowOptimizer = RowAdam | RowOptax


def apply_rows(
    optimizer: RowAdam, table: jax.Array, state: RowAdamState, gradient: RowGrad | jax.Array
) -> tuple[jax.Array, RowAdamState]:
    """One step of `optimizer` on a bare array. It is in place if `table` and `state` are donated.

    A gradient that is not finite is skipped.

    Args:
        optimizer: A `RowAdam`.
        table: [rows, width], or [rows].
        state: From `optimizer.init(table)`, or the last step.
        gradient: A `RowGrad` with distinct ids; or an array shaped like `table`, which touches every row.

    Returns:
        The new table and state.
    """
    if not isinstance(optimizer, RowAdam):
        raise ConfigError("apply_rows takes a jslide.RowAdam. For an Optax optimizer, use a jslide.RowTable.")
    table = jnp.asarray(table)
    if (kept := len(state.moments[0])) != len(table):
        raise DataError(f"the table has {len(table)} rows, but its state {kept}. Use optimizer.init(table).")
    gradient = checked_gradient(gradient, len(table), table.shape)
    return step_if(is_finite(gradient), optimizer, table, state, gradient, 1.0)


def step_if(
    wanted: jax.Array | None,
    optimizer: RowOptimizer,
    table: jax.Array,
    state: Any,
    gradient: RowGrad | jax.Array,
    rate_scale: Any,
) -> tuple[jax.Array, Any]:
    """The optimizer's step, unless `wanted` is false."""
    if wanted is None:
        return optimizer.step(table, state, gradient, rate_scale)
    is_sparse = False
    if isinstance(gradient, RowGrad) and optimizer.is_lazy(state):  # no row is touched, so none is put back
        is_sparse, gradient = True, gradient.at(jnp.where(wanted, gradient.ids, PAD))
    return jax.tree.map(
        lambda new, old: new if is_sparse and new.ndim else jnp.where(wanted, new, old),
        optimizer.step(table, state, gradient, rate_scale),
        (table, state),
    )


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


def row_optimizer(optimizer: RowOptimizer | Optax | None) -> RowOptimizer | None:
    if isinstance(optimizer, Optax):
        check_row_wise(optimizer := RowOptax(optimizer))
    if not isinstance(optimizer, RowOptimizer | None):
        raise ConfigError(
            f"a table's optimizer must be a jslide.RowAdam, or Optax's; got a {type(optimizer).__name__}."
        )
    return optimizer


def without_decay(optimizer: RowOptimizer | None) -> RowOptimizer | None:
    if isinstance(optimizer, RowOptax):
        return dataclasses.replace(optimizer, decays=False)
    return optimizer and dataclasses.replace(optimizer, weight_decay=0.0)


def _checked(gradient: RowGrad, table_rows: int) -> RowGrad:
    ids = gradient.ids if gradient.origin else as_ids(gradient.ids, table_rows, "a gradient")
    if (shape := np.shape(gradient.values))[: ids.ndim] != ids.shape:
        raise DataError(f"a gradient needs a row of values for each id; got {shape} for {ids.shape}.")
    return gradient if gradient.origin else RowGrad(ids, jnp.asarray(gradient.values))
