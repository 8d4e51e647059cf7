"""An encoder with its head: what training changes, and what a device predicts with."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh

from jslide.errors import ConfigError
from jslide.nn.encoder import SparseEncoder
from jslide.nn.head import SampledHead
from jslide.nn.label_encoder import LabelEncoder
from jslide.nn.row_table import RowTable
from jslide.saved.parts import Part

# The module for each kind of saved part. A part's config is its arguments.
MODULES: dict[str, Any] = {"sparse_encoder": SparseEncoder, "head": SampledHead}


class Network(nnx.Module):
    def __init__(self, encoder: Any, head: SampledHead) -> None:
        self.encoder, self.head = encoder, head

    @classmethod
    def from_parts(cls, encoder: Part, head: Part, mesh: Mesh | None) -> Network:
        """For prediction: it has no optimizers."""

        def make(part: Part, key: jax.Array) -> Any:
            return MODULES[part.kind](**part.config, optimizer=None, rngs=key, mesh=mesh)

        key = jax.eval_shape(jax.random.key, 0)
        network = cls(*(jax.eval_shape(functools.partial(make, part), key) for part in (encoder, head)))
        network.load_parts([encoder, head])
        return network

    @property
    def label_encoder(self) -> LabelEncoder | None:
        if self.head.label_vectors != "table" and not hasattr(self.encoder, "encode_labels"):
            raise ConfigError("the head needs a label encoder. Give the encoder a method encode_labels(ids).")
        return None if self.head.label_vectors == "table" else self.encoder.encode_labels

    def for_scoring(self) -> Network:
        """The same arrays, without dropout."""
        encoder = nnx.clone(self.encoder)
        encoder.eval()
        return Network(encoder, self.head)

    def to_parts(self) -> list[Part]:
        return [self.encoder.to_part(), self.head.to_part(self.for_scoring().label_encoder)]

    def load_parts(self, parts: Sequence[Part]) -> None:
        for module, part in zip((self.encoder, self.head), parts, strict=True):
            module.load_part(part)

    def shard(self, mesh: Mesh | None) -> None:
        self.head.shard(mesh)
        for table in self.tables():
            table.shard(mesh)

    def tables(self) -> list[RowTable]:
        """Every table but the head's own two."""
        modules = (module for _, module in nnx.iter_modules(self) if isinstance(module, RowTable))
        return [table for table in modules if table is not self.head.table and table is not self.head.bias]
