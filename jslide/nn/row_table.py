"""A large table that keeps its own row optimizer."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jslide.errors import ConfigError, DataError
from jslide.nn.row_adam import RowAdam, to_dense
from jslide.nn.targets import as_ids
from jslide.nn.updates import apply_rows, check_optimizer, merge_rows
from jslide.ops.embedding import embed, embed_gradient
from jslide.ops.sparse import PAD, RowGrad, SparseRows, take


class RowTable(nnx.Module):
    """An embedding table, of which a step reads and updates only a few rows.

    Its `weights` are no `nnx.Param`, so the encoder's optimizer leaves them alone, and no gradient reaches
    them by itself: look up outside the loss, differentiate by the vectors, and pass that to `gradient`.
    """

    def __init__(
        self,
        rows: int,
        width: int,
        optimizer: RowAdam,
        *,
        rngs: nnx.Rngs | jax.Array,
        init_scale: float = 0.01,
        dtype: jax.typing.DTypeLike = jnp.float32,
    ) -> None:
        if not 1 <= rows < PAD or width < 1:
            raise ConfigError(
                f"a table needs 1 to {PAD - 1} rows and a width above 0; got {rows} and {width}."
            )
        check_optimizer(optimizer)
        if jnp.dtype(dtype) not in (jnp.float32, jnp.bfloat16):
            raise ConfigError(f"a table's dtype must be float32 or bfloat16; got {jnp.dtype(dtype)}.")
        weights = jax.nn.initializers.normal(float(init_scale))(next_key(rngs), (rows, width), dtype)
        self.optimizer = nnx.static(optimizer)
        self.weights = nnx.Variable(weights)
        self.state = nnx.Variable(optimizer.init(weights))

    def __call__(self, inputs: jax.Array | SparseRows) -> jax.Array:
        """Float32 vectors: [..., width] for ids [...], or each sparse row's weighted sum, [rows, width].

        A negative id gives zeros. One past the table cannot raise under `jax.jit`, so it gives NaN.
        """
        weights = jax.lax.stop_gradient(self.weights.get_value())
        if isinstance(inputs, SparseRows):
            return embed(weights, self._checked(inputs))
        ids = as_ids(inputs, len(weights), "inputs")
        return jnp.where((ids == PAD)[..., None], 0, take(weights, ids, jnp.nan).astype(jnp.float32))

    def gradient(self, inputs: jax.Array | SparseRows, of_vectors: jax.Array) -> RowGrad:
        """The table's gradient, from that of the vectors that `inputs` gave."""
        rows, width = self.weights.shape
        shape = (inputs.row_count, width) if isinstance(inputs, SparseRows) else (*np.shape(inputs), width)
        if np.shape(of_vectors) != shape:
            raise DataError(f"these inputs give vectors of shape {shape}; got {np.shape(of_vectors)}.")
        if isinstance(inputs, SparseRows):
            return embed_gradient(self._checked(inputs), jnp.asarray(of_vectors), rows)
        return merge_rows(rows, RowGrad(inputs, of_vectors))

    def update(self, gradient: RowGrad | jax.Array, *more: RowGrad | jax.Array) -> None:
        """One step of the optimizer on the sum of the gradients."""
        weights, parts = self.weights.get_value(), (gradient, *more)
        sparse = [part for part in parts if isinstance(part, RowGrad)]
        dense = [part for part in parts if not isinstance(part, RowGrad)]
        if more and dense:
            gradient = jnp.asarray(sum(dense + [to_dense(len(weights), part) for part in sparse]))
        elif more:
            gradient = merge_rows(len(weights), *sparse)
        weights, state = apply_rows(self.optimizer, weights, self.state.get_value(), gradient)
        self.weights.set_value(weights)
        self.state.set_value(state)

    def _checked(self, inputs: SparseRows) -> SparseRows:
        rows = self.weights.shape[0]
        ids = as_ids(inputs.ids, rows, "inputs")
        values = jnp.where(ids == rows, jnp.nan, jnp.asarray(inputs.values).astype(jnp.float32))
        return SparseRows(ids, values, *(jnp.asarray(x, jnp.int32) for x in (inputs.offsets, inputs.rows)))


def next_key(rngs: nnx.Rngs | jax.Array) -> jax.Array:
    if isinstance(rngs, nnx.Rngs):
        return rngs.params()
    if isinstance(rngs, int):
        raise ConfigError(f"rngs must be an nnx.Rngs or a random key. Pass jax.random.key({rngs}).")
    return rngs
