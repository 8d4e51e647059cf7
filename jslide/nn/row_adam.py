"""Optax's Adam, applied only to the rows of a table that a step touched."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jslide.errors import ConfigError
from jslide.ops import noise
from jslide.ops.duplicates import first_places
from jslide.ops.gather import through_unit
from jslide.ops.sparse import PAD, DirectionGrad, RowGrad
from jslide.ops.update import update_rows


class RowAdamState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # steps so far, one count for all rows
    moments: tuple[jax.Array, ...]  # the second moment, then the first unless b1 is 0; [rows, width or 1]


@dataclass(frozen=True)
class RowAdam:
    """`optax.adamw` for a table, row by row.

    It departs from Adam in one way: a row that a step does not touch keeps its weights and its moments. So
    momentum and weight decay act on a row only as often as it is touched.

    `b1=0` keeps no first moment, and `second_moment="row"` keeps one number a row, the mean over its width.
    A bfloat16 table is rounded stochastically, so that small updates count on average.
    """

    learning_rate: optax.ScalarOrSchedule
    b1: float = 0.9
    b2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    second_moment: str = "element"

    def __post_init__(self) -> None:
        for name, limit in (("b1", 1), ("b2", 1), ("eps", math.inf), ("weight_decay", math.inf)):
            if not isinstance(value := getattr(self, name), jax.core.Tracer) and not 0 <= value < limit:
                raise ConfigError(f"{name} must be at least 0, and below {limit}; got {value}.")
        if self.second_moment not in ("element", "row"):
            raise ConfigError(f"second_moment must be element or row; got {self.second_moment!r}.")

    def init(self, table: jax.Array) -> RowAdamState:
        rows, width = _as_matrix(table).shape
        widths = [width if self.second_moment == "element" else 1] + [width] * bool(self.b1)
        return RowAdamState(
            jnp.zeros((), jnp.int32), tuple(jnp.zeros((rows, n), jnp.float32) for n in widths)
        )


def apply_rows(
    optimizer: RowAdam, table: jax.Array, state: RowAdamState, gradient: DirectionGrad | RowGrad | jax.Array
) -> tuple[jax.Array, RowAdamState]:
    """One step, in place if `table` and `state` are donated. A dense gradient touches every row."""
    rate = optimizer.learning_rate
    scalars = (state.count, jnp.asarray(rate(state.count) if callable(rate) else rate, jnp.float32))
    arrays = (_as_matrix(table), *state.moments)
    rule = functools.partial(_adam, optimizer, arrays[0].shape[1], isinstance(gradient, DirectionGrad))
    if isinstance(gradient, DirectionGrad | RowGrad):
        weights, *moments = update_rows(
            rule, arrays, RowGrad(gradient.ids, _as_matrix(gradient.values)), scalars
        )
    else:
        ids = jnp.arange(table.shape[0], dtype=jnp.int32)[:, None]
        weights, *moments = rule(ids, _as_matrix(gradient).astype(jnp.float32), arrays, scalars)
    return weights.astype(table.dtype).reshape(table.shape), RowAdamState(state.count + 1, tuple(moments))


def merge_rows(table_rows: int, *gradients: RowGrad) -> RowGrad:
    """The sum of gradients of one table, such as one that is both the input and the output table.

    Their ids may repeat; those of the result do not.
    """
    ids = jnp.concatenate([gradient.ids for gradient in gradients])
    values = jnp.concatenate([gradient.values.astype(jnp.float32) for gradient in gradients])
    first = first_places(ids, table_rows)
    distinct = jnp.where(first == jnp.arange(ids.shape[0], dtype=jnp.int32), ids, PAD)
    return RowGrad(distinct, jnp.zeros_like(values).at[first].add(values, mode="drop"))


def to_dense(table_rows: int, gradient: RowGrad) -> jax.Array:
    zeros = jnp.zeros((table_rows, *gradient.values.shape[1:]), jnp.float32)
    return zeros.at[gradient.ids].set(gradient.values.astype(jnp.float32), mode="drop")


def _as_matrix(array: jax.Array) -> jax.Array:
    return array[:, None] if array.ndim == 1 else array


def _adam(
    adam: RowAdam,
    width: int,
    by_direction: bool,
    ids: jax.Array,
    gradient: jax.Array,
    arrays: Sequence[jax.Array],
    scalars: Sequence[jax.Array],
) -> Sequence[jax.Array]:
    (stored, second, *first), (count, rate) = arrays, scalars
    if by_direction:
        gradient = through_unit(stored, gradient)
    # Optax raises b1 and b2 to this power, which strict promotion refuses of an int.
    steps = count.astype(jnp.float32)
    if adam.second_moment == "element":
        # With b1 = 0 the first moment is the gradient itself, whatever it was before.
        state = optax.ScaleByAdamState(steps, first[0] if first else gradient, second)
        direction, state = optax.scale_by_adam(adam.b1, adam.b2, adam.eps).update(gradient, state)
        mean, second = state.mu, state.nu
    else:
        squares = jnp.sum(gradient * gradient, axis=1)[:, None] / width
        second = optax.tree.update_moment(squares, second, adam.b2, 1)
        mean = optax.tree.update_moment(gradient, first[0], adam.b1, 1) if first else gradient
        size = jnp.sqrt(optax.tree.bias_correction(second, adam.b2, steps + 1))
        direction = optax.tree.bias_correction(mean, adam.b1, steps + 1) / (size + adam.eps)
    weights = stored.astype(jnp.float32)
    weights -= rate * (direction + adam.weight_decay * weights if adam.weight_decay else direction)
    if stored.dtype == jnp.bfloat16:
        weights = _round_at_random(weights, ids, count)
    return (weights, second, mean) if first else (weights, second)


def _round_at_random(weights: jax.Array, ids: jax.Array, count: jax.Array) -> jax.Array:
    """To one of the two nearest bfloat16 values, with chances that keep the mean."""
    columns = jnp.arange(weights.shape[1], dtype=jnp.int32)[None, :]
    jitter = noise.cell_bits(noise.mix(count.astype(jnp.uint32)), ids, columns) >> np.uint32(16)
    words = (jax.lax.bitcast_convert_type(weights, jnp.uint32) + jitter) & np.uint32(0xFFFF0000)
    return jnp.where(weights == weights, jax.lax.bitcast_convert_type(words, jnp.float32), weights)
