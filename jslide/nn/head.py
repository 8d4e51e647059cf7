"""The output layer, for use under any encoder."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jslide.errors import ConfigError, DataError
from jslide.lsh.active import Sampler
from jslide.lsh.full import FullSampler
from jslide.lsh.sharded import ShardSampler
from jslide.lsh.shared import SharedSampler
from jslide.nn.gradients import HeadGradients, head_gradients
from jslide.nn.label_index import LabelIndex
from jslide.nn.losses import Loss, decoupled_loss
from jslide.nn.row_adam import RowAdam
from jslide.nn.row_grad import RowGrad
from jslide.nn.row_table import RowTable, next_key
from jslide.nn.targets import as_positives
from jslide.nn.variables import SamplerState, TrainingState, split_over
from jslide.ops import noise
from jslide.ops.shards import WHOLE, Shards
from jslide.ops.sparse import PAD, SparseRows
from jslide.saved.parts import Part

_NEGATIVES = 8192
_QUERIES = 128  # recent hidden vectors: enough to place their mean direction


class HeadUpdate(NamedTuple):
    """What `SampledHead.loss` leaves for `SampledHead.update`."""

    table: RowGrad | jax.Array  # gradients; dense if each row has an active set of its own
    bias: RowGrad | jax.Array | None
    queries: jax.Array
    rows: jax.Array  # that the loss is a mean of
    trimmed: jax.Array  # negatives that were drawn but found no room


class SampledHead(nnx.Module):
    """A softmax over many labels that scores only a sample of them in training.

    The head holds its weights, their optimizer's state, the sampler's tables and its random state, and none
    is an `nnx.Param`. `update` and `rebuild` change it in place, so return it from a jitted function.

    Args:
        labels: Their number.
        width: Of the hidden vectors.
        optimizer: A `RowAdam`, or None for a head that is not trained.
        rngs: An `nnx.Rngs`, or a random key.
        sampler: Chooses the active labels. The default is `SharedSampler(labels, 8192)`.
        loss: `decoupled_loss` or `softmax_loss`.
        label_weight_power: Each of a row's n labels weighs n to the minus this.
        scale: A logit is this times the cosine of a hidden vector and a row of `table`; or, with None,
            their dot product.
        use_bias: Adds a `bias` for each label, which has no weight decay.
        init_scale: The standard deviation of the first weights.
        bias_init_scale: The same for the bias.
        dtype: Of the table: float32 or bfloat16.
        mesh: Splits the labels over the devices of its `axis`.
        axis: A name of the mesh's, by default its last.

    Example:
        >>> head = jslide.SampledHead(100_000, 64, jslide.RowAdam(3e-3), rngs=jax.random.key(0))
        >>> (loss, update), hidden_grad = jax.value_and_grad(head.loss, has_aux=True)(hidden, targets)
        >>> head.update(update)
        >>> ids, logits = head.top_k(hidden, 5)
    """

    def __init__(
        self,
        labels: int,
        width: int,
        optimizer: RowAdam | None,
        *,
        rngs: nnx.Rngs | jax.Array,
        sampler: Sampler | None = None,
        loss: Loss = decoupled_loss,
        label_weight_power: float = 0.5,
        scale: float | None = 12.0,
        use_bias: bool = False,
        init_scale: float = 0.01,
        bias_init_scale: float = 0.0,
        dtype: jax.typing.DTypeLike = jnp.float32,
        mesh: Mesh | None = None,
        axis: str | None = None,
    ) -> None:
        if scale is not None and not scale > 0:
            raise ConfigError(f"scale must be above 0, or None for dot products; got {scale}.")
        if (sampled := getattr(sampler, "labels", labels)) != labels:
            raise ConfigError(f"the head has {labels} labels, but its sampler has {sampled}.")
        key, table = next_key(rngs), functools.partial(RowTable, labels, mesh=mesh, axis=axis)
        self.table = table(width, optimizer, rngs=noise.fold_in(key, 0), init_scale=init_scale, dtype=dtype)
        undecayed = optimizer and dataclasses.replace(optimizer, weight_decay=0.0)
        self.bias = nnx.data(
            table(1, undecayed, rngs=noise.fold_in(key, 1), init_scale=bias_init_scale) if use_bias else None
        )
        self.sampler = nnx.static(SharedSampler(int(labels), _NEGATIVES) if sampler is None else sampler)
        self.scale = None if scale is None else float(scale)
        self._loss, self._label_weight_power = loss, float(label_weight_power)
        self._seed = TrainingState(noise.bits(noise.fold_in(key, 2), (2,)))  # plain words save anywhere
        self._queries = TrainingState(jnp.zeros((_QUERIES, width), jnp.float32))
        self._start_sampler()

    def loss(
        self,
        hidden: jax.Array,
        targets: jax.Array | SparseRows,
        *,
        mask: jax.Array | None = None,
        weights: jax.Array | None = None,
        exact: bool = False,
    ) -> tuple[jax.Array, HeadUpdate]:
        """The mean loss of the rows that have a label and are in `mask`, and what to pass to `update`.

        Args:
            hidden: [..., width]. The loss has a first derivative by it.
            targets: Label ids: [...] for one a row, or [..., n] with -1 in empty places. Or `SparseRows` of
                distinct ids, whose values weigh the labels.
            mask: [...], false for padding.
            weights: [...], which multiply the rows' losses.
            exact: Score every label.
        """
        flat, shape, shards = self._flat(hidden), np.shape(hidden)[:-1], self.table.shards
        for name, given in (("mask", mask), ("weights", weights)):
            if given is not None and np.shape(given) != shape:
                raise DataError(f"{name} must have the shape {shape}, like hidden's; got {np.shape(given)}.")
        mask = jnp.ones(shape, bool) if mask is None else jnp.asarray(mask).astype(bool)
        weights = jnp.ones(shape, jnp.float32) if weights is None else jnp.asarray(weights, jnp.float32)
        positives, real = as_positives(targets, mask, weights, self.table.rows, self._label_weight_power)
        flat = jnp.where(real[:, None], flat, 0)  # the other rows may hold anything, even NaN
        sampler = self._sampler(FullSampler(self.table.rows) if exact else self.sampler)

        def on_shard(held: Any, key: jax.Array, hidden: jax.Array, positives: SparseRows, real: Any) -> Any:
            table, bias, state = held
            active = sampler.sample(state, key, hidden, positives, real)
            gradients = head_gradients(table, bias, self.scale, hidden, active, positives, self._loss, shards)
            return gradients, jnp.int32(active.trimmed)

        held = self.table.weights.get_value(), self._bias(), self._tables.get_value()
        specs = (shards.split, *[WHOLE] * 4), (HeadGradients(WHOLE, WHOLE, shards.split, shards.split), WHOLE)  # type: ignore[arg-type]
        held, fixed, positives = jax.lax.stop_gradient((held, flat, positives))
        result, trimmed = shards.map(on_shard, *specs)(held, self._key(0), fixed, positives, real)
        queries = fixed[np.arange(_QUERIES) * len(fixed) // _QUERIES]
        update = HeadUpdate(result.table, result.bias, queries, real.sum(dtype=jnp.float32), trimmed)
        return _with_gradient(flat, result.loss, result.hidden), update

    def update(self, update: HeadUpdate, *tied: RowGrad, rate_scale: Any = 1.0) -> None:
        """One step of the optimizer, in place.

        Args:
            update: The second result of `loss`.
            *tied: The gradients of any other uses of `table`.
            rate_scale: Multiplies the learning rate of this step.
        """
        if not isinstance(update, HeadUpdate):
            raise DataError(
                f"update takes the second result of the head's loss; got a {type(update).__name__}."
            )
        self.table.update(update.table, *tied, rate_scale=rate_scale)
        if self.bias is not None and update.bias is not None:
            self.bias.update(update.bias, rate_scale=rate_scale)
        self._queries.set_value(update.queries)

    def rebuild(self, *, same_hashes: bool = False) -> None:
        """Renews the sampler's tables from the weights. Stale ones add no bias, only variance.

        Args:
            same_hashes: Keep the hash functions, and only hash the labels again.
        """
        self._tables.set_value(self._sampler_state(self._tables.get_value() if same_hashes else None))

    def top_k(self, hidden: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
        """The ids and logits of the best of all labels, best first: each [..., min(k, labels)].

        Args:
            hidden: [..., width].
            k: Static under `jax.jit`.
        """
        if isinstance(k, jax.core.Tracer):
            raise ConfigError("k sets a shape, so it must be static: name it in jax.jit's static_argnames.")
        if k < 1:
            raise ConfigError(f"k must be at least 1; got {k}.")
        ids, logits = LabelIndex.of(self.table, self.bias, self.scale).top_k(
            self._flat(hidden), min(int(k), self.table.rows)
        )
        shape = (*np.shape(hidden)[:-1], ids.shape[1])
        return jnp.where(ids == PAD, -1, ids).reshape(shape), logits.reshape(shape)

    def shard(self, mesh: Mesh | None, axis: str | None = None) -> None:
        """Moves the head onto another `mesh` and `axis`, or with None to one device."""
        for table in filter(None, (self.table, self.bias)):
            table.shard(mesh, axis)
        self._start_sampler()

    def to_part(self) -> Part:
        """The weights, as a model folder holds them."""
        (_, width), arrays = self.table.weights.shape, {"label_table": self.table.weights.get_value()}
        arrays |= {"label_bias": self.bias.weights.get_value().ravel()} if self.bias else {}
        config = {"labels": self.table.rows, "width": width, "scale": self.scale, "use_bias": bool(self.bias)}
        return Part("head", config, arrays, dict.fromkeys(arrays, self.table.rows))

    def load_part(self, part: Part) -> None:
        """Takes the weights that `to_part` gave."""
        self.table.load(part.arrays["label_table"])
        if self.bias:
            self.bias.load(part.arrays["label_bias"])

    def _start_sampler(self) -> None:
        self._tables = SamplerState(self._sampler_state(None), **split_over(self.table.shards))

    def _sampler(self, sampler: Sampler) -> ShardSampler:
        return ShardSampler(sampler, self.table.rows, self.table.shards)

    def _sampler_state(self, before: Any) -> Any:
        table, queries = self.table.weights.get_value(), self._queries.get_value()
        return _build(self._sampler(self.sampler), self._key(1), table, queries, before)

    def _key(self, use: int) -> jax.Array:
        return noise.stream(self._seed.get_value(), use, self.table.steps)

    def _bias(self) -> jax.Array | None:
        return None if self.bias is None else self.bias.weights.get_value()

    def _flat(self, hidden: jax.Array) -> jax.Array:
        width, shape = self.table.weights.shape[1], np.shape(hidden)
        if shape[-1:] != (width,):
            raise DataError(f"hidden must have the shape [..., {width}], the head's width; got {shape}.")
        return jnp.asarray(hidden, jnp.float32).reshape(-1, width)


@functools.partial(jax.jit, static_argnums=0)
def _build(sampler: ShardSampler, key: jax.Array, table: jax.Array, queries: jax.Array, before: Any) -> Any:
    shards: Shards = sampler.shards
    return shards.map(sampler.build, (WHOLE, shards.split, WHOLE, shards.split), shards.split)(
        key, table, queries, before
    )


@jax.custom_vjp
def _with_gradient(x: jax.Array, value: jax.Array, gradient: jax.Array) -> jax.Array:
    """`value`, as a function of `x` whose gradient is already known."""
    return value


_with_gradient.defvjp(
    lambda x, value, gradient: (value, gradient), lambda saved, by: (by * saved, None, None)
)
