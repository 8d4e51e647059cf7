"""A large table that keeps its own row optimizer."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jslide.errors import ConfigError, DataError
from jslide.nn import restoring, updates
from jslide.nn.arithmetic import is_finite
from jslide.nn.derivatives import is_differentiating
from jslide.nn.lookups import on_lookup
from jslide.nn.row_grad import Origin, RowGrad, add_rows, by_row, sum_repeats, to_dense
from jslide.nn.row_optax import Optax
from jslide.nn.targets import as_ids
from jslide.nn.updates import RowOptimizer
from jslide.nn.variables import TrainingState, partition_specs, split_over
from jslide.ops import noise
from jslide.ops.embedding import embed, embed_gradient
from jslide.ops.meshes import reshard
from jslide.ops.shards import ONE_SHARD, WHOLE, Axes, Shards
from jslide.ops.sparse import PAD, SparseRows, take


class RowTable(nnx.Module):
    """An embedding table, of which a step reads and updates only a few rows.

    Its `weights` are no `nnx.Param`, so the encoder's optimizer leaves them alone. `train_model` trains every
    table in an encoder. In a loop of your own no gradient reaches them by itself: look up outside the loss,
    differentiate by the vectors, and pass that to `gradient`.

    Args:
        rows: The number of ids.
        width: Of each vector.
        optimizer: A `RowAdam`, a row-wise Optax optimizer, or None for a table that is not trained.
        rngs: An `nnx.Rngs`, or a random key.
        init_scale: The standard deviation of the first weights.
        dtype: float32 or bfloat16.
        mesh: Splits the rows over the devices of its `axis`. `weights` then ends in rows of padding.
        axis: A name of the mesh's, or a tuple of them; by default its last.

    Example:
        >>> words = jslide.RowTable(50_000, 64, jslide.RowAdam(1e-2), rngs=jax.random.key(0))
        >>> vectors_grad = jax.grad(lambda vectors: vectors.sum())(words(ids))
        >>> words.update(words.gradient(ids, vectors_grad))
    """

    shards, _rows, _init_scale = ONE_SHARD, 0, 0.01  # as a pickle of an earlier release may lack them

    def __init__(
        self,
        rows: int,
        width: int,
        optimizer: RowOptimizer | Optax | None,
        *,
        rngs: nnx.Rngs | jax.Array,
        init_scale: float = 0.01,
        dtype: jax.typing.DTypeLike = jnp.float32,
        mesh: Mesh | None = None,
        axis: Axes | None = None,
    ) -> None:
        if not 1 <= rows < PAD or width < 1:
            raise ConfigError(
                f"a table needs 1 to {PAD - 1} rows and a width above 0; got {rows} and {width}."
            )
        if jnp.dtype(dtype) not in (jnp.float32, jnp.bfloat16):
            raise ConfigError(f"a table's dtype must be float32 or bfloat16; got {jnp.dtype(dtype)}.")
        optimizer = updates.row_optimizer(optimizer)
        self.optimizer, self._rows, self._init_scale = nnx.static(optimizer), int(rows), float(init_scale)
        self.shards = shards = Shards.along(mesh, axis)
        weights = normal_rows(next_key(rngs), float(init_scale), (int(rows), int(width)), dtype, shards)
        self.weights, self.state = nnx.Variable(weights, **split_over(shards)), TrainingState(None)
        if optimizer is not None:
            self.state = TrainingState(jax.eval_shape(optimizer.init, weights), **split_over(shards))
            self.state.set_value(shards.map(optimizer.init, shards.split, self._state_specs())(weights))

    @property
    def rows(self) -> int:
        """The number of ids."""
        return self._rows or len(self.weights)

    @property
    def steps(self) -> jax.Array | int:
        """The number of updates so far."""
        return self.state.get_value().count if self.optimizer else 0

    def __call__(self, inputs: jax.Array | SparseRows) -> jax.Array:
        """Looks vectors up, in float32.

        A negative id gives zeros. One past the table cannot raise under `jax.jit`, so it gives NaN.

        Args:
            inputs: Ids [...], for vectors [..., width]; or `SparseRows`, for each row's weighted sum.
        """
        shards, note = self.shards, on_lookup.get()
        if self.optimizer and not note and is_differentiating():
            raise ConfigError(
                "no gradient reaches a RowTable that is looked up inside jax.grad. Look it up outside, "
                "differentiate by the vectors, and pass that to its gradient(). For a frozen table, give "
                "it no optimizer."
            )

        def look_up(weights: jax.Array, inputs: jax.Array | SparseRows) -> jax.Array:
            own = self._own(inputs)
            if isinstance(own, SparseRows):
                return shards.sum(embed(weights, own))
            vectors = shards.sum(take(weights, own).astype(jnp.float32))
            return jnp.where(jnp.equal(inputs, self.rows)[..., None], jnp.nan, vectors)  # type: ignore[arg-type]

        weights = jax.lax.stop_gradient(self.checked_weights())
        vectors = shards.map(look_up, (shards.split, WHOLE), WHOLE)(weights, self._checked(inputs))
        if isinstance(inputs, jax.Array):  # split as the ids are
            vectors = reshard(vectors, jax.typeof(inputs).sharding.spec)
        return note(self, inputs, vectors) if note and self.optimizer else vectors

    def gradient(self, inputs: jax.Array | SparseRows, of_vectors: jax.Array) -> RowGrad:
        """The table's gradient.

        Args:
            inputs: What was looked up.
            of_vectors: The gradient of the vectors that it gave.
        """
        shards, width = self.shards, self.weights.shape[1]
        shape = (inputs.row_count, width) if isinstance(inputs, SparseRows) else (*np.shape(inputs), width)
        if np.shape(of_vectors) != shape:
            raise DataError(f"these inputs give vectors of shape {shape}; got {np.shape(of_vectors)}.")

        def of_block(inputs: jax.Array | SparseRows, grad: jax.Array) -> RowGrad:
            own, block = self._own(inputs), shards.block(self.rows)
            if isinstance(own, SparseRows):
                ids, values, terms = embed_gradient(own, grad, block)
            else:
                (ids, values), terms = sum_repeats(own.ravel(), grad.reshape(-1, width), block), None
            origin = Origin(self.rows, len(ids), shards)
            return RowGrad(shards.global_ids(ids, block), values, terms=terms, origin=origin)

        return shards.map(of_block, WHOLE, shards.split)(self._checked(inputs), jnp.asarray(of_vectors))

    def zero_gradient(self) -> RowGrad:
        """A gradient that touches no row, to start a sum in a `scan`. It is as large as the table."""
        return by_row(
            jnp.zeros_like(self.checked_weights()), Origin(self.rows, 0, self.shards), touched=False
        )

    def update(
        self, gradient: RowGrad | jax.Array, *more: RowGrad | jax.Array, rate_scale: Any = 1.0
    ) -> None:
        """One step of the optimizer, in place. If a gradient is not finite, nothing changes.

        Args:
            gradient: A `RowGrad`, or an array shaped like `weights`.
            *more: Further gradients, which are added to it.
            rate_scale: Multiplies the learning rate of this step.
        """
        shape = self.checked_weights().shape
        parts = [updates.checked_gradient(part, self.rows, shape) for part in (gradient, *more)]
        self.step_if(is_finite((parts, rate_scale)), parts, rate_scale)

    def step_if(
        self, wanted: jax.Array | None, gradients: Sequence[RowGrad | jax.Array], rate_scale: Any
    ) -> None:
        """`update`, where the caller decides whether to skip it. With None, it is never skipped."""
        if (optimizer := self.optimizer) is None:
            raise ConfigError("this table has no optimizer, so it cannot be updated.")
        shards, block = self.shards, self.shards.block(self.rows)
        weights = self.checked_weights()
        parts = [updates.checked_gradient(part, self.rows, weights.shape) for part in gradients]
        sparse = [part for part in parts if isinstance(part, RowGrad)]
        dense = [part for part in parts if not isinstance(part, RowGrad)]
        rows = add_rows(*sparse, rows=self.rows) if len(sparse) > 1 else next(iter(sparse), None)

        def step(weights: jax.Array, state: Any, rows: Any, dense: list[jax.Array], scalars: Any) -> Any:
            rows = rows and rows.at(shards.local_ids(rows.ids, block))
            total: Any = sum(dense, 0 if rows is None else to_dense(block, rows)) if dense else rows
            return updates.step_if(scalars[0], optimizer, weights, state, total, scalars[1])

        held = shards.split, self._state_specs()
        specs = *held, WHOLE if rows is None else rows.spec, shards.split, WHOLE
        weights, state = shards.map(step, specs, held)(
            weights, self.state.get_value(), rows, dense, (wanted, jnp.float32(rate_scale))
        )
        self.weights.set_value(weights)
        self.state.set_value(state)

    def load(self, weights: Any) -> None:
        """Takes these [rows, width] weights, such as pretrained vectors. On one CPU they are not copied."""
        shards, shape = self.shards, self.weights.shape
        if isinstance(weights, jax.Array) and len(weights) == shape[0]:
            weights = jax.device_put(weights.reshape(shape), shards.sharding(shards.split))
        else:
            weights = shards.put(np.asarray(weights)[: self.rows].reshape(self.rows, shape[1]), shards.split)
        self.weights.set_value(weights)

    def shard(self, mesh: Mesh | None, axis: Axes | None = None) -> None:
        """Moves the weights and their moments onto another `mesh` and `axis`, or with None to one device."""
        self._rows, self.shards = self.rows, Shards.along(mesh, axis)
        self._place(self._on_host())

    def grow(self, rows: int, *, rngs: nnx.Rngs | jax.Array, init_scale: float | None = None) -> None:
        """Adds rows, in place and outside `jax.jit`. The old ones keep their weights and moments.

        Args:
            rows: Their new number.
            rngs: For the new weights.
            init_scale: Their standard deviation, by default the table's own.
        """
        if (added := rows - self.rows) < 0:
            raise ConfigError(f"the table has {self.rows} rows, and cannot shrink to {rows}.")
        scale = self._init_scale if init_scale is None else init_scale
        new = normal_rows(next_key(rngs), scale, (added, self.weights.shape[1]), self.weights.dtype)
        arrays = jax.tree.map(
            lambda old, new: np.concatenate([old, new]) if old.ndim else old,
            self._on_host(),
            (new, self.optimizer and self.optimizer.init(new)),
        )
        self._rows = int(rows)
        self._place(arrays)

    def restore(self, saved: restoring.Saved) -> None:
        """Takes the `nnx.state` of a table that was made with the same arguments, on any mesh or none.

        Args:
            saved: The folder in which Orbax saved it, or the state itself.
        """
        nnx.update(self, restoring.filled(nnx.state(self), restoring.read(saved), self.rows))

    def checked_weights(self) -> jax.Array:
        """The array of `weights`, or an error if it does not have this table's rows."""
        shards, weights = self.shards, self.weights.get_value()
        if len(weights) != (wanted := shards.block(self.rows) * (1 if shards.is_local else shards.count)):
            raise ConfigError(
                f"the table should have {wanted} rows here, but has {len(weights)}. Restore only the state "
                "of one of the same size, and pass it to shard_map with jslide.partition_specs."
            )
        return weights

    def _on_host(self) -> Any:
        """The weights and the optimizer's state, without padding."""
        held = self.weights.get_value(), self.state.get_value()
        return jax.tree.map(lambda x: np.asarray(x)[: self.rows] if x.ndim else np.asarray(x), held)

    def _place(self, arrays: Any) -> None:
        shards = self.shards
        weights, state = jax.tree.map(lambda x: shards.put(x, shards.split if x.ndim else WHOLE), arrays)
        self.weights = nnx.Variable(weights, **split_over(shards))
        self.state = TrainingState(state, **split_over(shards))

    def _state_specs(self) -> Any:
        return partition_specs(self.state).get_value()

    def _checked(self, inputs: jax.Array | SparseRows) -> jax.Array | SparseRows:
        inputs = jax.tree.map(lambda x: reshard(x, WHOLE), inputs)
        if not isinstance(inputs, SparseRows):
            return as_ids(inputs, self.rows, "inputs")
        ids = as_ids(inputs.ids, self.rows, "inputs")
        values = jnp.where(ids == self.rows, jnp.nan, jnp.asarray(inputs.values).astype(jnp.float32))
        return SparseRows(ids, values, *(jnp.asarray(x, jnp.int32) for x in (inputs.offsets, inputs.rows)))

    def _own(self, inputs: jax.Array | SparseRows) -> jax.Array | SparseRows:
        """With this shard's ids. One past the table goes to its last row, to spoil the result."""
        ids = inputs.ids if isinstance(inputs, SparseRows) else inputs
        ids = self.shards.local_ids(jnp.where(ids == self.rows, ids - 1, ids), self.shards.block(self.rows))
        return inputs._replace(ids=ids) if isinstance(inputs, SparseRows) else ids


restoring.register_with_flax(RowTable)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def normal_rows(
    key: jax.Array, scale: float, shape: tuple[int, int], dtype: Any = jnp.float32, shards: Shards = ONE_SHARD
) -> jax.Array:
    """Each weight depends only on the key and its position: not on the shards, nor on a temporary array."""

    def make_block(seed: jax.Array, scale: jax.Array) -> jax.Array:
        block = shards.block(shape[0])
        rows = shards.global_ids(jnp.arange(block, dtype=jnp.int32), block)[:, None]
        values = noise.as_normal(noise.cell_bits(seed, rows, jnp.arange(shape[1], dtype=jnp.int32)[None]))
        return jnp.where(rows < shape[0], values * scale, 0).astype(dtype)

    return shards.map(make_block, WHOLE, shards.split)(noise.bits(key), jnp.float32(scale))


def next_key(rngs: nnx.Rngs | jax.Array) -> jax.Array:
    if isinstance(rngs, nnx.Rngs):
        return rngs.params()
    if isinstance(rngs, int):
        raise ConfigError(f"rngs must be an nnx.Rngs or a random key. Pass jax.random.key({rngs}).")
    return rngs
