"""The output layer, for use under any encoder."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jslide.errors import ConfigError, DataError
from jslide.lsh.active import Sampler
from jslide.lsh.full import FullSampler
from jslide.lsh.shared import SharedSampler
from jslide.nn.gradients import head_gradients
from jslide.nn.losses import Loss, decoupled_loss
from jslide.nn.row_adam import RowAdam
from jslide.nn.row_table import RowTable, next_key
from jslide.nn.targets import as_positives
from jslide.ops import noise
from jslide.ops.sparse import PAD, RowGrad
from jslide.ops.top_k import top_k

_NEGATIVES = 8192
_QUERIES = 128  # recent hidden vectors: enough to place their mean direction


class HeadUpdate(NamedTuple):
    """What `SampledHead.loss` leaves for `SampledHead.update`."""

    table: RowGrad | jax.Array  # gradients; dense if each row has an active set of its own
    bias: RowGrad | jax.Array | None
    queries: jax.Array


class SampledHead(nnx.Module):
    """A softmax over `labels` labels that scores only a sample of them in training.

    A logit is `scale` times the cosine of a hidden vector and a row of `table`, or their dot product if
    `scale` is None; plus `bias`, if there is one. Hidden vectors are [..., width].

    The head holds its weights, their optimizer's state, the sampler's tables and its random state, and none
    is an `nnx.Param`. `update` and `rebuild` change it in place, so return it from a jitted function.
    """

    def __init__(
        self,
        labels: int,
        width: int,
        optimizer: RowAdam,
        *,
        rngs: nnx.Rngs | jax.Array,
        sampler: Sampler | None = None,
        loss: Loss = decoupled_loss,
        label_weight_power: float = 0.5,
        scale: float | None = 12.0,
        use_bias: bool = False,
        init_scale: float = 0.01,
        dtype: jax.typing.DTypeLike = jnp.float32,
    ) -> None:
        if scale is not None and not scale > 0:
            raise ConfigError(f"scale must be above 0, or None for dot products; got {scale}.")
        if (sampled := getattr(sampler, "labels", labels)) != labels:
            raise ConfigError(f"the head has {labels} labels, but its sampler has {sampled}.")
        first, second = jax.random.split(next_key(rngs))
        self.table = RowTable(labels, width, optimizer, rngs=first, init_scale=init_scale, dtype=dtype)
        undecayed = dataclasses.replace(optimizer, weight_decay=0.0)
        self.bias = nnx.data(RowTable(labels, 1, undecayed, rngs=first, init_scale=0) if use_bias else None)
        self.sampler = nnx.static(SharedSampler(int(labels), _NEGATIVES) if sampler is None else sampler)
        self.scale = None if scale is None else float(scale)
        self._loss, self._label_weight_power = loss, float(label_weight_power)
        self._seed = nnx.Variable(jax.random.bits(second, (2,), jnp.uint32))  # plain words save anywhere
        self._queries = nnx.Variable(jnp.zeros((_QUERIES, width), jnp.float32))
        self._tables = nnx.Variable(self._new_tables())

    def loss(
        self,
        hidden: jax.Array,
        targets: jax.Array,
        *,
        mask: jax.Array | None = None,
        weights: jax.Array | None = None,
        exact: bool = False,
    ) -> tuple[jax.Array, HeadUpdate]:
        """The mean loss of the rows that have a label and are in `mask`; and what to pass to `update`.

        `targets` are label ids: [...] for one a row, or [..., n] with -1 in empty places. `mask` and the
        rows' `weights` are [...]. `exact` scores every label. The loss has a first derivative, by `hidden`.
        """
        flat, shape = self._flat(hidden), np.shape(hidden)[:-1]
        for name, given in (("mask", mask), ("weights", weights)):
            if given is not None and np.shape(given) != shape:
                raise DataError(f"{name} must have the shape {shape}, like hidden's; got {np.shape(given)}.")
        mask = jnp.ones(shape, bool) if mask is None else jnp.asarray(mask).astype(bool)
        weights = jnp.ones(shape, jnp.float32) if weights is None else jnp.asarray(weights, jnp.float32)
        table, bias, weights = jax.lax.stop_gradient((self.table.weights.get_value(), self._bias(), weights))
        positives, real = as_positives(targets, mask, weights, len(table), self._label_weight_power)
        flat = jnp.where(real[:, None], flat, 0)  # the other rows may hold anything, even NaN
        fixed = jax.lax.stop_gradient(flat)
        sampler = FullSampler(len(table)) if exact else self.sampler
        active = sampler.sample(self._tables.get_value(), self._key(0), fixed, positives, real)
        result = head_gradients(table, bias, self.scale, fixed, active, positives, self._loss)
        value = _with_gradient(flat, result.loss, result.hidden)
        of_bias = result.bias
        if isinstance(of_bias, RowGrad):
            of_bias = RowGrad(of_bias.ids, of_bias.values[:, None])
        elif of_bias is not None:
            of_bias = of_bias[:, None]
        return value, HeadUpdate(result.of_table(table), of_bias, _some_rows(fixed, real))

    def update(self, update: HeadUpdate, *tied: RowGrad) -> None:
        """One step of the optimizer. `tied` are the gradients of any other uses of `table`."""
        if not isinstance(update, HeadUpdate):
            raise DataError(
                f"update takes the second result of the head's loss; got a {type(update).__name__}."
            )
        self.table.update(update.table, *tied)
        if self.bias is not None and update.bias is not None:
            self.bias.update(update.bias)
        self._queries.set_value(update.queries)

    def rebuild(self) -> None:
        """Renews the sampler's tables from the weights. Stale ones add no bias, only variance."""
        self._tables.set_value(self._new_tables())

    def top_k(self, hidden: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
        """The ids and logits of the best of all labels, best first: each [..., min(k, labels)]."""
        if isinstance(k, jax.core.Tracer):
            raise ConfigError("k sets a shape, so it must be static: name it in jax.jit's static_argnames.")
        table = self.table.weights.get_value()
        ids, logits = top_k(self._flat(hidden), table, int(k), bias=self._bias(), scale=self.scale)
        shape = (*np.shape(hidden)[:-1], ids.shape[1])
        return jnp.where(ids == PAD, -1, ids).reshape(shape), logits.reshape(shape)

    def _new_tables(self) -> Any:
        return _build(self.sampler, self._key(1), self.table.weights.get_value(), self._queries.get_value())

    def _key(self, use: int) -> jax.Array:
        seed = jax.random.wrap_key_data(self._seed.get_value(), impl="threefry2x32")
        return noise.branch(noise.branch(seed, use), self.table.state.get_value().count)

    def _bias(self) -> jax.Array | None:
        return None if self.bias is None else self.bias.weights.get_value().ravel()

    def _flat(self, hidden: jax.Array) -> jax.Array:
        width, shape = self.table.weights.shape[1], np.shape(hidden)
        if shape[-1:] != (width,):
            raise DataError(f"hidden must have the shape [..., {width}], the head's width; got {shape}.")
        return jnp.asarray(hidden, jnp.float32).reshape(-1, width)


@functools.partial(jax.jit, static_argnums=0)
def _build(sampler: Sampler, key: jax.Array, table: jax.Array, queries: jax.Array) -> Any:
    return sampler.build(key, table, queries)


@jax.custom_vjp
def _with_gradient(x: jax.Array, value: jax.Array, gradient: jax.Array) -> jax.Array:
    """`value`, as a function of `x` whose gradient is already known."""
    return value


_with_gradient.defvjp(
    lambda x, value, gradient: (value, gradient), lambda saved, by: (by * saved, None, None)
)


def _some_rows(vectors: jax.Array, real: jax.Array) -> jax.Array:
    """`_QUERIES` of the real rows, evenly spaced, with repeats if they are few."""
    ranks = jnp.cumsum(real, dtype=jnp.float32)
    wanted = (jnp.arange(_QUERIES, dtype=jnp.float32) + 0.5) * (ranks[-1] / _QUERIES)
    return vectors[jnp.searchsorted(ranks, wanted, method="compare_all")]
