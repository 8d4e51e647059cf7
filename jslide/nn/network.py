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
from jslide.nn.transformer import Transformer
from jslide.saved.parts import Part


class Unchanged(nnx.Module):
    """The encoder for rows that are vectors already."""

    def __init__(self, **_: Any) -> None:
        pass

    def __call__(self, vectors: jax.Array) -> jax.Array:
        return vectors

    def load_part(self, part: Part) -> None:
        pass


# The module for each kind of saved part. A part's config is its arguments.
MODULES: dict[str, Any] = {
    "sparse_encoder": SparseEncoder,
    "transformer": Transformer,
    "unchanged": Unchanged,
    **dict.fromkeys(("head", "text_head", "text_rows"), SampledHead),
}


def module_of(part: Part, mesh: Mesh | None) -> Any:
    """For prediction: it has no optimizer."""
    make = functools.partial(MODULES[part.kind], **part.config, optimizer=None, mesh=mesh)
    module = jax.eval_shape(lambda: make(rngs=jax.random.key(0)))
    module.load_part(part)
    return module


class Network(nnx.Module):
    def __init__(self, encoder: Any, head: SampledHead) -> None:
        self.encoder, self.head = encoder, head

    @property
    def label_encoder(self) -> LabelEncoder | None:
        if self.head.label_vectors != "table" and not hasattr(self.encoder, "encode_labels"):
            raise ConfigError("the head needs a label encoder. Give the encoder a method encode_labels(ids).")
        return None if self.head.label_vectors == "table" else self.encoder.encode_labels

    def hard_negatives(self, inputs: Any) -> jax.Array | None:
        """Those that the encoder holds for these rows, if it has a method of this name."""
        return self.encoder.hard_negatives(inputs) if hasattr(self.encoder, "hard_negatives") else None

    def for_scoring(self) -> Network:
        """The same arrays, without dropout."""
        encoder = nnx.clone(self.encoder)
        encoder.eval()
        return Network(encoder, self.head)

    def to_parts(self) -> list[Part]:
        return [self.encoder.to_part(), self.head_part()]

    def head_part(self) -> Part:
        return self.head.to_part(self.for_scoring().compiled_label_encoder())

    def compiled_label_encoder(self) -> LabelEncoder | None:
        """`label_encoder`, for use outside `jax.jit`."""
        return self.label_encoder and functools.partial(_encode_labels, *nnx.split(self.encoder))

    def load_parts(self, parts: Sequence[Part]) -> None:
        self.encoder.load_part(parts[0])
        self.load_head(parts[1])

    def load_head(self, part: Part) -> None:
        """A head with no table of its own leaves its label vectors to the encoder."""
        self.head.load_part(part)
        if self.head.table is None:
            self.encoder.load_label_vectors(part.arrays["label_table"])

    def shard(self, mesh: Mesh | None) -> None:
        self.head.shard(mesh)
        for table in self.tables():
            table.shard(mesh)

    def tables(self) -> list[RowTable]:
        """Every table but the head's own two."""
        modules = (module for _, module in nnx.iter_modules(self) if isinstance(module, RowTable))
        return [table for table in modules if table is not self.head.table and table is not self.head.bias]


@functools.partial(jax.jit, static_argnums=0)
def _encode_labels(graph: Any, state: Any, ids: jax.Array) -> jax.Array:
    return nnx.merge(graph, state).encode_labels(ids)
