"""The encoder of sparse rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jslide.nn.architecture import Architecture
from jslide.ops import shards
from jslide.ops.embedding import embed, embed_gradient
from jslide.ops.sparse import RowGrad, SparseRows


class HiddenLayers(nnx.Module):
    """Everything after the embedding bag: its bias, and any dense layers."""

    def __init__(self, architecture: Architecture, weights: Mapping[str, Any]) -> None:
        depth = len(architecture.hidden)
        self.relu = architecture.activation == "relu"
        self.kernels = nnx.List([nnx.Param(weights[f"kernel_{layer}"]) for layer in range(1, depth)])
        self.biases = nnx.List([nnx.Param(weights[f"bias_{layer}"]) for layer in range(depth)])

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer, bias in enumerate(self.biases):
            if layer:
                x = jnp.dot(x, self.kernels[layer - 1][...])
            x += bias[...][None, :]
            if self.relu:
                x = jax.nn.relu(x)
        return x


class SparseEncoder(nnx.Module):
    """Sparse rows to hidden vectors. Under `jax.shard_map` with an `axis`, `table` is one shard's block."""

    def __init__(self, table: jax.Array, layers: HiddenLayers) -> None:
        self.table = nnx.Param(table)
        self.layers = layers

    @classmethod
    def from_weights(cls, architecture: Architecture, weights: Mapping[str, Any]) -> SparseEncoder:
        return cls(weights["input_table"], HiddenLayers(architecture, weights))

    def __call__(self, rows: SparseRows, axis: str | None = None) -> jax.Array:
        return self.layers(self.embed(rows, axis))

    def embed(self, rows: SparseRows, axis: str | None = None) -> jax.Array:
        return shards.total(embed(self.table[...], self._own(rows, axis)), axis)

    def table_gradient(self, rows: SparseRows, gradient: jax.Array, axis: str | None = None) -> RowGrad:
        """From the gradient of what `embed` gave."""
        return embed_gradient(self._own(rows, axis), gradient, self.table.shape[0])

    def _own(self, rows: SparseRows, axis: str | None) -> SparseRows:
        return rows._replace(ids=shards.local_ids(rows.ids, self.table.shape[0], axis))
