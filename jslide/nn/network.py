"""An encoder with its head: what training changes."""

from __future__ import annotations

import functools
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh

from jslide.errors import ConfigError
from jslide.nn.head import SampledHead
from jslide.nn.label_encoder import LabelEncoder, call_encoder
from jslide.nn.label_index import LabelIndex
from jslide.nn.near_labels import NearLabels
from jslide.nn.row_table import RowTable


class Network(nnx.Module):
    def __init__(self, encoder: Any, head: SampledHead, near_labels: NearLabels | None = None) -> None:
        self.encoder, self.head, self.near_labels = encoder, head, near_labels

    @property
    def label_encoder(self) -> LabelEncoder | None:
        if self.head.label_vectors != "table" and not hasattr(self.encoder, "encode_labels"):
            raise ConfigError("the head needs a label encoder. Give the encoder a method encode_labels(ids).")
        return None if self.head.label_vectors == "table" else self.encoder.encode_labels

    def hard_negatives(self, inputs: Any, targets: Any) -> jax.Array | None:
        """The labels near the true ones; or those that the encoder gives, by a method of this name."""
        if self.near_labels:
            return self.near_labels(targets, self.head.steps)
        return self.encoder.hard_negatives(inputs) if hasattr(self.encoder, "hard_negatives") else None

    def mine_near_labels(self) -> None:
        """Not before the first step, when the labels' vectors are random."""
        if self.near_labels and (steps := int(self.head.steps)):
            self.near_labels.mine(self.label_index(), jax.random.key(steps))

    def for_scoring(self) -> Network:
        """The same arrays, without dropout."""
        encoder = nnx.clone(self.encoder)
        encoder.eval()
        return Network(encoder, self.head)

    def label_index(self) -> LabelIndex:
        """Call it outside `jax.jit`."""
        return self.head.index(self.for_scoring().compiled_label_encoder())

    def compiled_label_encoder(self) -> LabelEncoder | None:
        """`label_encoder`, for use outside `jax.jit`."""
        return self.label_encoder and functools.partial(_encode_labels, *nnx.split(self.encoder))

    def shard(self, mesh: Mesh | None) -> None:
        self.head.shard(mesh)
        for table in self.tables():
            table.shard(mesh)

    def tables(self) -> list[RowTable]:
        """Every table but the head's own two."""
        modules = (module for _, module in nnx.iter_modules(self) if isinstance(module, RowTable))
        return [table for table in modules if table is not self.head.table and table is not self.head.bias]


@functools.partial(jax.jit, static_argnums=0)
def _encode_labels(graph: Any, state: Any, ids: jax.Array, mask: jax.Array) -> jax.Array:
    return call_encoder(nnx.merge(graph, state).encode_labels, ids, mask)
