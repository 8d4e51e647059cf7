"""Any row-wise Optax optimizer, applied only to the rows of a table that a step touched."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jslide.errors import ConfigError
from jslide.nn.row_adam import round_at_random
from jslide.nn.row_grad import RowGrad, to_dense
from jslide.ops.sparse import take

Optax: TypeAlias = optax.GradientTransformation | optax.MultiSteps
_PROBE_STEPS = 8  # enough for most accumulation and warm-up to let an update through


class RowOptaxState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # steps so far
    inner: optax.OptState  # each array is one number, or shaped like the table


@dataclass(frozen=True)
class RowOptax:
    optimizer: Optax
    decays: bool = True  # if not, the optimizer sees weights of zero

    def init(self, table: jax.Array) -> RowOptaxState:
        return RowOptaxState(jnp.zeros((), jnp.int32), self.optimizer.init(table.astype(jnp.float32)))

    def step(
        self, table: jax.Array, state: RowOptaxState, gradient: RowGrad | jax.Array, rate_scale: Any
    ) -> tuple[jax.Array, RowOptaxState]:
        if not self.is_lazy(state) or not isinstance(gradient, RowGrad):
            values = to_dense(len(table), gradient) if isinstance(gradient, RowGrad) else gradient
            return self._change(jnp.arange(len(table), dtype=jnp.int32), values, table, state, rate_scale)
        ids = gradient.ids
        rows, moments = jax.tree.map(lambda x: take(x, ids) if x.ndim else x, (table, state))
        # Gathering everything first lets XLA write in place, where it would copy a table still to be read.
        new = jax.lax.optimization_barrier(self._change(ids, gradient.values, rows, moments, rate_scale))
        return jax.tree.map(
            lambda x, rows: x.at[ids].set(rows, mode="drop") if x.ndim else rows, (table, state), new
        )

    def is_lazy(self, state: RowOptaxState) -> bool:
        """One that accumulates must also reach the rows that only its earlier steps touched."""
        nodes = jax.tree.leaves(state, lambda node: isinstance(node, optax.MultiStepsState))
        return not any(isinstance(node, optax.MultiStepsState) for node in nodes)

    def _change(
        self, ids: jax.Array, gradient: Any, stored: jax.Array, state: RowOptaxState, rate_scale: Any
    ) -> tuple[jax.Array, RowOptaxState]:
        weights = stored.astype(jnp.float32)
        seen = weights if self.decays else jnp.zeros_like(weights)
        with jax.numpy_dtype_promotion("standard"):  # Optax mixes floats and ints
            changes, inner = self.optimizer.update(gradient.astype(jnp.float32), state.inner, seen)
        weights += rate_scale * changes
        if stored.dtype == jnp.bfloat16:
            weights = round_at_random(weights, ids[:, None], state.count)
        return weights.astype(stored.dtype), RowOptaxState(state.count + 1, inner)


@functools.lru_cache(maxsize=16)
def check_row_wise(optimizer: RowOptax) -> None:
    """Tries it on two small tables that differ only in their second row."""
    table = np.array([[1, -2, 3], [4, 5, -6]], np.float32)

    def first_row(table: jax.Array) -> list[jax.Array]:
        def step(carry: Any, _: None) -> tuple[Any, None]:
            return optimizer.step(carry[0], carry[1], table * table, 1.0), None

        last, _ = jax.lax.scan(step, (table, optimizer.init(table)), length=_PROBE_STEPS)
        return [x[0] for x in jax.tree.leaves(last) if x.ndim]

    is_row_wise = {x.shape for x in jax.tree.leaves(jax.eval_shape(optimizer.init, table))} <= {(), (2, 3)}
    if is_row_wise:
        with jax.ensure_compile_time_eval():  # the table may be made under jit
            one, other = (jax.jit(first_row)(table * np.array([[1], [n]], np.float32)) for n in (1, 1e4))
            is_row_wise = np.allclose(one, other, rtol=1e-5, atol=0, equal_nan=True)
    if not is_row_wise:
        raise ConfigError(
            "a table's optimizer must treat each row apart from the others, as SGD, Adagrad, Lion and Adam "
            "do. To clip by the global norm, use jslide.clip_by_global_norm before the update."
        )
