"""Optax's Adam, applied only to the rows of a table that a step touched."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jslide.errors import ConfigError
from jslide.nn.row_grad import RowGrad, to_dense
from jslide.ops import noise
from jslide.ops.gather import through_unit
from jslide.ops.update import sums_terms, update_rows


class RowAdamState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # steps so far, one count for all rows
    moments: tuple[jax.Array, ...]  # the second moment, then the first unless b1 is 0; [rows, width or 1]


@dataclass(frozen=True)
class RowAdam:
    """`optax.adamw` for a table, row by row.

    It departs from Adam in one way: a row that a step does not touch keeps its weights and its moments. So
    momentum and weight decay act on a row only as often as it is touched. A bfloat16 table is rounded
    stochastically, so that small updates count on average.

    Args:
        learning_rate: A number, or an Optax schedule.
        b1: The decay of the first moment. At 0 none is kept.
        b2: The decay of the second moment.
        eps: Added to the root of the second moment.
        weight_decay: Decoupled, as in AdamW.
        second_moment: "element", or "row" to keep one number a row, the mean over its width.
        lazy: False touches every row at every step, as plain Adam does.
    """

    learning_rate: optax.ScalarOrSchedule
    b1: float = 0.9
    b2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    second_moment: str = "element"
    lazy: bool = True

    def __post_init__(self) -> None:
        for name, limit in (("b1", 1), ("b2", 1), ("eps", math.inf), ("weight_decay", math.inf)):
            if not isinstance(value := getattr(self, name), jax.core.Tracer) and not 0 <= value < limit:
                raise ConfigError(f"{name} must be at least 0, and below {limit}; got {value}.")
        if self.second_moment not in ("element", "row"):
            raise ConfigError(f"second_moment must be element or row; got {self.second_moment!r}.")

    def init(self, table: jax.Array) -> RowAdamState:
        """The state for `table`, to pass to `apply_rows`."""
        rows, width = _as_matrix(table).shape
        widths = [width if self.second_moment == "element" else 1] + [width] * bool(self.b1)
        return RowAdamState(
            jnp.zeros((), jnp.int32), tuple(jnp.zeros((rows, n), jnp.float32) for n in widths)
        )

    def is_lazy(self, state: RowAdamState) -> bool:
        return self.lazy

    def step(
        self, table: jax.Array, state: RowAdamState, gradient: RowGrad | jax.Array, rate_scale: Any = 1.0
    ) -> tuple[jax.Array, RowAdamState]:
        """In place if `table` and `state` are donated. A dense gradient touches every row."""
        rate = self.learning_rate
        scalars = (
            state.count,
            jnp.asarray(rate(state.count) if callable(rate) else rate, jnp.float32) * rate_scale,
        )
        arrays = (_as_matrix(table), *state.moments)
        if isinstance(gradient, RowGrad) and self.lazy:
            fused = gradient.by_direction
            rule = functools.partial(_adam, self, arrays[0].shape[1], fused is not None)
            values: Any = _as_matrix(gradient.values if fused is None else fused)
            values = gradient.terms if gradient.terms and sums_terms() else values
            weights, *moments = update_rows(rule, arrays, gradient.ids, values, scalars)
        else:
            values = _as_matrix(to_dense(len(table), gradient) if isinstance(gradient, RowGrad) else gradient)
            ids = jnp.arange(len(table), dtype=jnp.int32)[:, None]
            weights, *moments = _adam(
                self, values.shape[1], False, ids, values.astype(jnp.float32), arrays, scalars
            )
        return weights.astype(table.dtype).reshape(table.shape), RowAdamState(state.count + 1, tuple(moments))


def _as_matrix(array: Any) -> jax.Array:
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
        weights = round_at_random(weights, ids, count)
    return (weights, second, mean) if first else (weights, second)


def round_at_random(weights: jax.Array, ids: jax.Array, count: jax.Array) -> jax.Array:
    """To one of the two nearest bfloat16 values, with probabilities that keep the mean."""
    columns = jax.lax.broadcasted_iota(jnp.int32, (1, weights.shape[1]), 1)
    jitter = noise.even_bits(noise.mix(count.astype(jnp.uint32)), ids, columns) >> np.uint32(16)
    words = (jax.lax.bitcast_convert_type(weights, jnp.uint32) + jitter) & np.uint32(0xFFFF0000)
    return jnp.where(weights == weights, jax.lax.bitcast_convert_type(words, jnp.float32), weights)
