"""The output layer, for use under any encoder."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jslide.errors import ConfigError, DataError
from jslide.lsh.active import Sampler, as_static
from jslide.lsh.full import FullSampler
from jslide.lsh.sharded import ShardSampler
from jslide.lsh.shared import SharedSampler
from jslide.nn import restoring
from jslide.nn.arithmetic import is_finite
from jslide.nn.derivatives import without_derivative
from jslide.nn.drawing import QUERIES, draw, is_crowded
from jslide.nn.gradients import Inputs, Objective, Weights
from jslide.nn.head_model import as_model
from jslide.nn.head_update import HeadUpdate
from jslide.nn.label_encoder import LabelEncoder, encode, encode_all
from jslide.nn.label_index import LabelIndex
from jslide.nn.losses import LogitLoss, Loss, decoupled_loss, softmax_loss
from jslide.nn.row_grad import RowGrad
from jslide.nn.row_optax import Optax
from jslide.nn.row_table import RowTable, next_key, normal_rows
from jslide.nn.targets import Reduction, as_ids, as_targets, log_shares, row_shares
from jslide.nn.updates import RowOptimizer, row_optimizer, without_decay
from jslide.nn.variables import SamplerState, TrainingState, split_over
from jslide.ops import noise
from jslide.ops.chunked_softmax import chunk_size
from jslide.ops.cross_entropy import Regularizers
from jslide.ops.meshes import reshard
from jslide.ops.shards import ONE_SHARD, WHOLE, Axes, Shards
from jslide.ops.sparse import PAD, SparseRows
from jslide.storage.folder import write_model

_NEGATIVES = 8192


class SampledHead(nnx.Module):
    """A softmax over many labels that scores only a sample of them in training.

    The head holds its weights, their optimizer's state, the sampler's tables and its random state, and none
    is an `nnx.Param`. `update` and `rebuild` change it in place, so return it from a jitted function.

    Args:
        labels: Their number.
        width: Of the hidden vectors.
        optimizer: A `RowAdam`, a row-wise Optax optimizer, or None for a head that is not trained.
        rngs: An `nnx.Rngs`, or a random key.
        sampler: Chooses the active labels. The default is `SharedSampler(labels, 8192)`.
        loss: `decoupled_loss`, `softmax_loss`, `binary_loss`, or a `Loss` or `LogitLoss` of your own.
        label_weight_power: Each of a row's n labels weighs n to the minus this.
        scale: A logit is this times the cosine of a hidden vector and a row of `table`; or, with None,
            their dot product.
        use_bias: Adds a `bias` for each label, which has no weight decay.
        init_scale: The standard deviation of the first weights.
        bias_init_scale: The same for the bias.
        dtype: Of the table: float32 or bfloat16.
        label_vectors: Where they come from: the head's own "table"; the `label_encoder` that you pass to
            each method, "encoder"; or the sum of "both".
        mesh: Splits the labels over the devices of its `axis`.
        axis: A name of the mesh's, or a tuple of them; by default its last.

    Example:
        >>> head = jslide.SampledHead(10_000, 64, jslide.RowAdam(3e-3), rngs=jax.random.key(0))
        >>> (loss, update), hidden_grad = jax.value_and_grad(head.loss, has_aux=True)(hidden, targets)
        >>> head.update(update)
        >>> ids, logits = head.top_k(hidden, 5)
    """

    def __init__(
        self,
        labels: int,
        width: int,
        optimizer: RowOptimizer | Optax | None,
        *,
        rngs: nnx.Rngs | jax.Array,
        sampler: Sampler | None = None,
        loss: Loss | LogitLoss = decoupled_loss,
        label_weight_power: float = 0.5,
        scale: float | None = 12.0,
        use_bias: bool = False,
        init_scale: float = 0.01,
        bias_init_scale: float = 0.0,
        dtype: jax.typing.DTypeLike = jnp.float32,
        label_vectors: Literal["table", "encoder", "both"] = "table",
        mesh: Mesh | None = None,
        axis: Axes | None = None,
    ) -> None:
        if scale is not None and not scale > 0:
            raise ConfigError(f"scale must be above 0, or None for dot products; got {scale}.")
        if label_vectors not in ("table", "encoder", "both"):
            raise ConfigError(f"label_vectors must be table, encoder or both; got {label_vectors!r}.")
        self.labels, self.width, self.shards = int(labels), int(width), Shards.along(mesh, axis)
        self.sampler = nnx.static(_checked(sampler or SharedSampler(self.labels, _NEGATIVES), self.labels))
        self.scale, self.label_vectors = None if scale is None else float(scale), label_vectors
        self._loss, self._label_weight_power = nnx.static(loss), float(label_weight_power)

        optimizer = row_optimizer(optimizer)
        key, table = next_key(rngs), functools.partial(RowTable, labels, mesh=mesh, axis=axis)
        first: dict[str, Any] = {"rngs": noise.fold_in(key, 0), "init_scale": init_scale, "dtype": dtype}
        self.table: Any = nnx.data(None if label_vectors == "encoder" else table(width, optimizer, **first))
        undecayed = without_decay(optimizer)
        self.bias = nnx.data(
            table(1, undecayed, rngs=noise.fold_in(key, 1), init_scale=bias_init_scale) if use_bias else None
        )
        if self.table is None:  # which would have counted them
            self._steps = TrainingState(self.shards.put(np.int32(0)))
        self._seed = TrainingState(noise.bits(noise.fold_in(key, 2), (2,)))  # plain words save anywhere
        self._queries = TrainingState(jnp.zeros((QUERIES, width), jnp.float32))
        self._start_sampler()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of release 0.1 has only its table to tell its sizes."""
        if "labels" not in state:
            labels, width = state["table"].weights.shape
            sizes = {"labels": labels, "width": width, "shards": ONE_SHARD, "_state_shapes": None}
            state = state | sizes | {"label_vectors": "table"}
        vars(self).update(state)

    @property
    def steps(self) -> jax.Array | int:
        """The number of updates so far, without those that were skipped."""
        return self._steps.get_value() if self.table is None else self.table.steps

    def loss(
        self,
        hidden: jax.Array,
        targets: jax.Array | SparseRows,
        *,
        mask: jax.Array | None = None,
        weights: jax.Array | None = None,
        exact: bool = False,
        label_encoder: LabelEncoder | None = None,
        scale: jax.Array | float | None = None,
        negatives: jax.Array | None = None,
        exclude: jax.Array | None = None,
        prior: jax.Array | None = None,
        loss: Loss | LogitLoss | None = None,
        batch_axis: Axes | None = None,
        reduction: Reduction = "mean",
        z_loss: float = 0.0,
        softcap: float | None = None,
    ) -> tuple[jax.Array, HeadUpdate]:
        """The loss of the rows that have a label and are in `mask`, and what to pass to `update`.

        The loss has a first derivative by `hidden`, `weights`, `scale`, and whatever `label_encoder` and
        `loss` close over. Asking for a second raises.

        Args:
            hidden: [..., width].
            targets: Label ids: [...] for one a row, or [..., n] with -1 in empty slots. Or `SparseRows` of
                distinct ids, whose values weigh the labels.
            mask: [...], false for padding.
            weights: [...], which multiply the rows' losses. A mean divides by their sum.
            exact: Score every label, in bounded memory unless the loss is a `LogitLoss`.
            label_encoder: From [n] label ids to [n, width], for a head whose `label_vectors` need one. Empty
                slots repeat active labels. If it has a parameter `mask`, that is false for them.
            scale: A number in place of the head's, such as 1 over a learned temperature.
            negatives: Label ids of any shape, with -1 in empty slots, to be active beside the sample.
            exclude: [..., n] ids that are not a row's negatives, with -1 in empty slots.
            prior: [labels] counts or frequencies. The log of a label's share is added to its logit in this
                loss alone, so that the head learns to rank as if all labels were equally common.
            loss: In place of the head's.
            batch_axis: The mesh axes along which devices share out the rows. By default they are the explicit
                ones that the type of `hidden` names, and all automatic ones that do not split the labels.
            reduction: "mean" or "sum". "none" gives [...] losses, which have no derivative, and the update
                of their sum.
            z_loss: Adds this times the square of each row's logsumexp. Not with a `LogitLoss`.
            softcap: Each logit becomes `softcap * tanh(logit / softcap)`, in this loss alone.
        """
        self._check_encoder(label_encoder)
        loss, regularizers = loss or self._loss, Regularizers(0.0, float(z_loss), softcap and float(softcap))
        batch, rows = self.shards.of_batch(hidden, batch_axis), np.shape(hidden)[:-1]
        flat = self._flat(hidden, batch)
        given = as_targets(targets, mask, weights, rows, self.labels, reduction)
        has_one_label = not isinstance(targets, SparseRows) and len(given.labels.ids) == len(flat)
        in_one_pass = exact and has_one_label and exclude is None and loss in (decoupled_loss, softmax_loss)
        if z_loss and isinstance(loss, LogitLoss):
            raise ConfigError("z_loss is for a softmax. A LogitLoss can add a penalty of its own.")
        if softcap and exact and not in_one_pass and not isinstance(loss, LogitLoss):
            raise ConfigError(
                "softcap with exact=True needs one label a row, a built-in loss and no exclude."
            )
        given = given if exclude is None else given.excluding(self._excluded(exclude, hidden))
        flat = jnp.where(given.counts[:, None] > 0, flat, 0)  # the other rows may hold anything, even NaN
        if negatives is not None:
            negatives = as_ids(reshard(negatives, WHOLE), self.labels, "negatives").ravel()

        sampler = ShardSampler(FullSampler(self.labels) if exact else self.sampler, self.labels, self.shards)
        drawn = draw(sampler, None if exact else self._sampler_state(), self._key(0), flat, given, negatives)
        shape = drawn.active.ids.shape[self.shards.axis is not None :]
        is_wide = len(shape) == 1 and shape[0] > chunk_size(batch.block(len(flat)))
        objective = Objective(
            *(loss, self._label_weight_power, self.scale, self.labels, self.shards, batch),
            encodes=label_encoder is not None,
            in_chunks=is_wide and (exact or is_crowded(drawn.active)),
            in_one_pass=in_one_pass,
            regularizers=regularizers,
        )
        encoded = None if label_encoder is None else encode(label_encoder, drawn.label_ids, self.width)
        inputs = Inputs(flat, encoded, None if scale is None else jnp.asarray(scale, jnp.float32).reshape(()))
        log_prior = None if prior is None else log_shares(prior, self.labels)
        evaluate = functools.partial(objective, self._weights(), active=drawn.active, log_prior=log_prior)
        if reduction == "none":
            why = 'with reduction="none" the head has no derivative. Pass weights, and "sum" or "mean".'
            inputs, shares = without_derivative(why, (inputs, given.weights))
            losses, gradients = jax.grad(  # the loss is linear in the rows' weights
                lambda shares: evaluate(inputs, targets=given._replace(weights=shares)), has_aux=True
            )(shares)
            value = (losses * shares).reshape(rows)
        else:
            value, gradients = evaluate(inputs, targets=given)
        flat_weights = None if weights is None else reshard(jnp.asarray(weights), WHOLE).ravel()
        total = jax.lax.stop_gradient(row_shares(given.counts > 0, flat_weights, "sum").sum())
        return value, HeadUpdate.of(gradients.table, gradients.bias, drawn.queries, total, drawn.trimmed)

    def zero_update(self) -> HeadUpdate:
        """An update that touches no label, to start a sum in a `scan`. It is as large as the table."""
        table, bias = (each and each.zero_gradient() for each in (self.table, self.bias))
        return HeadUpdate.of(table, bias, self._queries.get_value(), jnp.float32(0), jnp.int32(0))

    def update(self, update: HeadUpdate, *tied: RowGrad, rate_scale: Any = 1.0) -> None:
        """One step of the optimizer, in place. If a gradient is not finite, nothing changes.

        Args:
            update: The second result of `loss`, or a sum or multiple of those. Stacked ones are summed.
            *tied: The gradients of any other uses of `table`.
            rate_scale: Multiplies the learning rate of this step.
        """
        if not isinstance(update, HeadUpdate):
            raise DataError(
                f"update takes the second result of the head's loss; got a {type(update).__name__}."
            )
        update = update.sum()
        self.step_if(is_finite((update, tied, update.queries, rate_scale)), update, tied, rate_scale)

    def step_if(
        self, wanted: jax.Array | None, update: HeadUpdate, tied: Sequence[RowGrad], rate_scale: Any
    ) -> None:
        """`update`, where the caller decides whether to skip it. With None, it is never skipped."""
        if self.table is None:
            self._steps.set_value(self.steps + (1 if wanted is None else wanted.astype(jnp.int32)))
        else:
            self.table.step_if(wanted, [update.table, *tied], rate_scale)
        if self.bias is not None and update.bias is not None:
            self.bias.step_if(wanted, [update.bias], rate_scale)
        queries = update.queries[-QUERIES:]
        self._queries.set_value(
            queries if wanted is None else jnp.where(wanted, queries, self._queries.get_value())
        )

    def rebuild(self, *, same_hashes: bool = False, label_encoder: LabelEncoder | None = None) -> None:
        """Renews the sampler's tables from the label vectors. Stale ones add no bias, only variance.

        Args:
            same_hashes: Keep the hash functions, and only hash the labels again.
            label_encoder: As for `loss`.
        """
        before = self._sampler_state() if same_hashes else None
        self._tables.set_value(self._build(self._all_vectors(label_encoder), before))

    def top_k(
        self,
        hidden: jax.Array,
        k: int,
        *,
        exclude: jax.Array | None = None,
        label_encoder: LabelEncoder | None = None,
        scale: jax.Array | float | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """The ids and logits of the best of all labels, best first: each [..., min(k, labels)].

        Args:
            hidden: [..., width].
            k: Static under `jax.jit`.
            exclude: [..., n] ids that a row must not get, with -1 in empty slots. A row that is left with
                too few labels ends in ids of -1.
            label_encoder: As for `loss`. Each call encodes every label.
            scale: As for `loss`.
        """
        if isinstance(k, jax.core.Tracer):
            raise ConfigError("k sets a shape, so it must be static: name it in jax.jit's static_argnames.")
        if k < 1:
            raise ConfigError(f"k must be at least 1; got {k}.")
        flat, shape, k = self._flat(hidden), np.shape(hidden)[:-1], min(int(k), self.labels)
        exclude = None if exclude is None else self._excluded(exclude, hidden)
        ids, logits = self.index(label_encoder, scale).top_k_except(flat, k, exclude)
        return jnp.where(ids == PAD, -1, ids).reshape(*shape, k), logits.reshape(*shape, k)

    def grow(self, labels: int, *, rngs: nnx.Rngs | jax.Array, sampler: Sampler | None = None) -> None:
        """Adds labels, in place and outside `jax.jit`. The old ones keep their ids, weights and moments.

        Args:
            labels: Their new number.
            rngs: For the new weights.
            sampler: One for that many labels. By default the head's own, if it only needs to know the number.
        """
        if sampler is None:
            if "labels" not in getattr(self.sampler, "__dataclass_fields__", ()):
                raise ConfigError(f"pass a sampler for {labels} labels: the head's cannot be resized.")
            sampler = dataclasses.replace(self.sampler, labels=int(labels))  # type: ignore[type-var]
        if labels < self.labels:
            raise ConfigError(f"the head has {self.labels} labels, and cannot shrink to {labels}.")
        self.sampler, self.labels = nnx.static(_checked(sampler, labels)), int(labels)
        key = next_key(rngs)
        if self.table is not None:
            self.table.grow(labels, rngs=key)
        if self.bias is not None:
            self.bias.grow(labels, rngs=noise.fold_in(key, 1))
        self._start_sampler()

    def restore(self, saved: restoring.Saved) -> None:
        """Takes the `nnx.state` of a head that was made with the same arguments, on any mesh or none.

        Args:
            saved: The folder in which Orbax saved it, or the state itself.
        """
        arrays, (sampler, rest) = restoring.read(saved), nnx.state(self, SamplerState, ...)
        nnx.update(self, restoring.filled(rest, arrays, self.labels))
        if restoring.fits(sampler, arrays):
            nnx.update(self, restoring.filled(sampler, arrays, self.labels))
        else:
            self._start_sampler()

    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        label_names: Sequence[str] | None = None,
        label_encoder: LabelEncoder | None = None,
        scale: float | None = None,
        overwrite: bool = False,
    ) -> None:
        """Writes a model for `jslide.load`, whose rows are hidden vectors. It holds no training state.

        Args:
            folder: It is made if need be.
            label_names: The name of each label.
            label_encoder: As for `loss`. Its vectors are saved, and not itself.
            scale: As for `loss`.
            overwrite: Replace a model that is there.
        """
        saved = as_model(
            self.index(label_encoder, scale), self.scale and float(scale or self.scale), label_names
        )
        if jax.process_index() == 0:
            write_model(folder, saved, overwrite)

    def shard(self, mesh: Mesh | None, axis: Axes | None = None) -> None:
        """Moves the head onto another `mesh` and `axis`, or with None to one device."""
        self.shards = Shards.along(mesh, axis)
        for table in filter(None, (self.table, self.bias)):
            table.shard(mesh, axis)
        for variable in (self._seed, self._queries, *([] if self.table else [self._steps])):
            variable.set_value(self.shards.put(np.asarray(variable.get_value())))
        self._start_sampler()

    def index(self, label_encoder: LabelEncoder | None = None, scale: Any = None) -> LabelIndex:
        """The labels, made ready to be searched. The arguments are as for `loss`."""
        vectors, scale = self._scaled(self._all_vectors(label_encoder), scale)
        return LabelIndex.of(vectors, self._weights().bias, scale, self.labels, self.shards)

    def _weights(self) -> Weights:
        return Weights(*(table and table.checked_weights() for table in (self.table, self.bias)))

    def _all_vectors(self, label_encoder: LabelEncoder | None) -> jax.Array:
        self._check_encoder(label_encoder)
        table, shards = self._weights().table, self.shards
        if label_encoder is None:
            return table
        encoded = encode_all(label_encoder, self.labels, shards.block(self.labels) * shards.count, self.width)

        def add(table: jax.Array | None, encoded: jax.Array) -> jax.Array:
            return shards.own(encoded) + (0 if table is None else table.astype(jnp.float32))

        return shards.map(add, (shards.split, WHOLE), shards.split)(table, encoded)

    def _scaled(self, vectors: jax.Array, scale: Any) -> tuple[jax.Array, Any]:
        """Dot products have no scale of their own, so one that is given goes into the vectors."""
        if scale is None:
            return vectors, self.scale
        return (vectors.astype(jnp.float32) * scale, None) if self.scale is None else (vectors, scale)

    def _check_encoder(self, label_encoder: LabelEncoder | None) -> None:
        if label_encoder is None and self.label_vectors != "table":
            raise ConfigError(
                f'the head has label_vectors="{self.label_vectors}", so pass its label_encoder.'
            )
        if label_encoder is not None and self.label_vectors == "table":
            raise ConfigError('to use a label_encoder, make the head with label_vectors="encoder" or "both".')

    def _start_sampler(self) -> None:
        vectors = self._weights().table
        if vectors is None:  # any will do until the first rebuild
            vectors = normal_rows(self._key(2), 1.0, (self.labels, self.width), jnp.float32, self.shards)
        self._tables = SamplerState(self._build(vectors, None), **split_over(self.shards))
        self._state_shapes = self._shapes(self._tables.get_value())

    def _build(self, vectors: jax.Array, before: Any) -> Any:
        sampler = ShardSampler(self.sampler, self.labels, self.shards)
        return _build(sampler, self._seed.get_value(), self.steps, vectors, self._queries.get_value(), before)

    def _sampler_state(self) -> Any:
        state = self._tables.get_value()
        if self._state_shapes not in (None, self._shapes(state)):
            raise ConfigError("the head's state is from a sampler of another size. Call rebuild() first.")
        return state

    def _shapes(self, state: Any) -> tuple[Any, ...]:
        return tuple(np.shape(leaf)[self.shards.axis is not None :] for leaf in jax.tree.leaves(state))

    def _key(self, use: int) -> jax.Array:
        return noise.stream(self._seed.get_value(), use, self.steps)

    def _excluded(self, exclude: jax.Array, hidden: jax.Array) -> jax.Array:
        if np.shape(exclude)[:-1] != (shape := np.shape(hidden)[:-1]) or not np.ndim(exclude):
            raise DataError(
                f"exclude must have the shape {shape} and one more axis; got {np.shape(exclude)}."
            )
        ids = as_ids(reshard(exclude, WHOLE), self.labels, "exclude")
        return jnp.where(ids < self.labels, ids, PAD).reshape(math.prod(shape), ids.shape[-1])

    def _flat(self, hidden: jax.Array, batch: Shards = ONE_SHARD) -> jax.Array:
        if (shape := np.shape(hidden))[-1:] != (self.width,):
            raise DataError(f"hidden must have the shape [..., {self.width}], the head's width; got {shape}.")
        return reshard(jnp.asarray(hidden, jnp.float32), batch.split).reshape(-1, self.width)


restoring.register_with_flax(SampledHead)


def _checked(sampler: Sampler, labels: int) -> Sampler:
    if (sampled := getattr(sampler, "labels", labels)) != labels:
        raise ConfigError(f"the head has {labels} labels, but its sampler has {sampled}.")
    return as_static(sampler)


@functools.partial(jax.jit, static_argnums=0)
def _build(sampler: ShardSampler, seed: jax.Array, step: Any, *vectors_queries_before: Any) -> Any:
    shards, given = sampler.shards, jax.lax.stop_gradient(vectors_queries_before)
    build = shards.map(sampler.build, (WHOLE, shards.split, WHOLE, shards.split), shards.split)
    return build(noise.stream(seed, 1, step), *given)
