"""The output layer, for use under any encoder."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jslide.errors import ConfigError, DataError
from jslide.lsh.active import Sampler
from jslide.nn.gradients import HeadGradients, head_gradients
from jslide.nn.losses import Loss, decoupled_loss
from jslide.nn.targets import as_positives
from jslide.ops.sparse import PAD
from jslide.ops.top_k import top_k


class SampledHead(nnx.Module):
    """A softmax over `labels` labels that scores only a sample of them in training.

    A logit is `scale` times the cosine of a hidden vector and a row of `table`, or their dot product if `scale`
    is None; plus `bias`, if there is one. Hidden vectors are [..., width], such as [batch, time, width].
    """

    def __init__(
        self,
        labels: int,
        width: int,
        *,
        rngs: nnx.Rngs,
        scale: float | None = 12.0,
        use_bias: bool = False,
        init_scale: float = 0.01,
        dtype: jax.typing.DTypeLike = jnp.float32,
    ) -> None:
        self.scale = scale
        self.table = nnx.Param(init_scale * jax.random.normal(rngs.params(), (labels, width), dtype))
        self.bias = nnx.data(nnx.Param(jnp.zeros(labels, jnp.float32)) if use_bias else None)

    def gradients(
        self,
        sampler: Sampler,
        tables: Any,
        key: jax.Array,
        hidden: jax.Array,
        targets: jax.Array,
        *,
        mask: jax.Array | None = None,
        weights: jax.Array | None = None,
        loss: Loss = decoupled_loss,
        label_weight_power: float = 0.5,
    ) -> HeadGradients:
        """The loss, as a mean over the rows that `mask` keeps, and its gradients.

        `targets` are label ids: [...] for one a row, or [..., n] with -1 in empty places. `mask` and the rows'
        `weights` are [...]. Each of a row's n labels weighs n ** -label_weight_power. Pass `.hidden` of the
        result back through the encoder, and `.table` and `.bias` to `apply_rows`.
        """
        flat, shape, labels = self._flat(hidden), hidden.shape[:-1], self.table.shape[0]
        if getattr(sampler, "labels", labels) != labels:
            raise ConfigError(f"the head has {labels} labels, but the sampler is {sampler}.")
        for name, given in (("mask", mask), ("weights", weights)):
            if given is not None and jnp.shape(given) != shape:
                raise DataError(f"{name} must have the shape {shape}, like hidden's; got {jnp.shape(given)}.")
        real = jnp.ones(shape, bool) if mask is None else jnp.asarray(mask).astype(bool)
        shares = 1 / jnp.maximum(real.sum(dtype=jnp.float32), 1)
        if weights is not None:
            shares *= jnp.asarray(weights).astype(jnp.float32)
        positives = as_positives(targets, jnp.where(real, shares, 0), labels, label_weight_power)
        flat = jnp.where(real.reshape(-1, 1), flat, 0)  # masked rows may hold anything, even NaN
        active = sampler.sample(tables, key, jax.lax.stop_gradient(flat), positives, real.ravel())
        result = head_gradients(self.table[...], self._bias(), self.scale, flat, active, positives, loss)
        return result._replace(hidden=jnp.where(real[..., None], result.hidden.reshape(hidden.shape), 0))

    def top_k(self, hidden: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
        """The ids and logits of the best of all labels, best first: each [..., min(k, labels)]."""
        k = min(k, self.table.shape[0])
        ids, logits = top_k(self._flat(hidden), self.table[...], k, bias=self._bias(), scale=self.scale)
        shape = (*hidden.shape[:-1], k)
        return jnp.where(ids == PAD, -1, ids).reshape(shape), logits.reshape(shape)

    def _bias(self) -> jax.Array | None:
        return None if self.bias is None else self.bias[...]

    def _flat(self, hidden: jax.Array) -> jax.Array:
        width = self.table.shape[1]
        if hidden.shape[-1:] != (width,):
            raise DataError(f"hidden must have the shape [..., {width}], the head's width; got {hidden.shape}.")
        return hidden.reshape(-1, width)
