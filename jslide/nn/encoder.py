"""The encoder of sparse rows."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from jslide.nn.row_adam import RowAdam
from jslide.nn.row_table import RowTable, next_key, normal_rows
from jslide.nn.variables import TrainingState
from jslide.ops import noise
from jslide.ops.sparse import PAD, SparseRows


class SparseEncoder(nnx.Module):
    """The train command's encoder: a weighted sum of a `table`'s rows, plus a bias, and any dense layers.

    Args:
        features: The number of feature ids.
        hidden: The layers' widths.
        optimizer: A `RowAdam` for the table, or None. The biases and dense layers are `nnx.Param`s.
        rngs: An `nnx.Rngs`, or a random key.
        activation: "linear", or "relu" after each layer.
        dropout: The share of the last layer's units that training drops. `eval()` turns it off.
        input_dropout: The same for a row's features.
        init_scale: The standard deviation of the first weights.
        bias_init_scale: The same for the biases.
        dtype: Of the table: float32 or bfloat16.
        mesh: Splits the table's rows over the devices of its last axis.

    Example:
        >>> encoder = jslide.SparseEncoder(50_000, [128], jslide.RowAdam(3e-3), rngs=nnx.Rngs(0))
        >>> hidden = encoder(jslide.SparseRows.from_padded(ids, values))
    """

    def __init__(
        self,
        features: int,
        hidden: Sequence[int],
        optimizer: RowAdam | None,
        *,
        rngs: nnx.Rngs | jax.Array,
        activation: str = "linear",
        dropout: float = 0.0,
        input_dropout: float = 0.0,
        init_scale: float = 0.01,
        bias_init_scale: float = 0.0,
        dtype: jax.typing.DTypeLike = jnp.float32,
        mesh: Mesh | None = None,
    ) -> None:
        keys = map(noise.fold_in, itertools.repeat(next_key(rngs)), itertools.count(3))  # a head takes 0 to 2
        self.table = RowTable(
            features, hidden[0], optimizer, rngs=next(keys), init_scale=init_scale, dtype=dtype, mesh=mesh
        )
        self.kernels = nnx.List(
            nnx.Param(normal_rows(next(keys), init_scale, s)) for s in itertools.pairwise(hidden)
        )
        self.biases = nnx.List(nnx.Param(normal_rows(next(keys), bias_init_scale, (1, n))[0]) for n in hidden)
        self.activation, self.dropout, self.input_dropout = activation, dropout, input_dropout
        self.deterministic = False
        self._seed = TrainingState(noise.bits(next(keys), (2,)) if dropout or input_dropout else None)

    def __call__(self, rows: SparseRows) -> jax.Array:
        """[rows, hidden[-1]] float32."""
        return self.layers(self.table(self.drop_inputs(rows)))

    def drop_inputs(self, rows: SparseRows) -> SparseRows:
        """What `__call__` looks up in the table."""
        if self.deterministic or not (rate := self.input_dropout):
            return rows
        ids = jnp.where(noise.keeps(self._key(0), rows.ids.shape, rate), rows.ids, PAD)
        return rows._replace(ids=ids, values=rows.values / (1 - rate))

    def layers(self, x: jax.Array) -> jax.Array:
        """What `__call__` does with the table's sums."""
        for layer, bias in enumerate(self.biases):
            x = (jnp.dot(x, self.kernels[layer - 1][...]) if layer else x) + bias[...][None, :]
            x = jax.nn.relu(x) if self.activation == "relu" else x
        return x if self.deterministic or not self.dropout else noise.dropout(self._key(1), x, self.dropout)

    def _key(self, use: int) -> jax.Array:
        """New after each update of the table. `nnx.Dropout`'s generator would cost a step several kernels."""
        return noise.stream(self._seed.get_value(), use, self.table.steps)
