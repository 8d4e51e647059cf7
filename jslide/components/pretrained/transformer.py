"""A BERT-like text encoder, over packed tokens."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from jslide.components.pretrained.bert_weights import embedding_shapes, layer_shapes
from jslide.nn.row_adam import RowAdam
from jslide.nn.row_table import RowTable
from jslide.ops.attention import attend
from jslide.ops.backend import current_backend, matmul_dtype
from jslide.ops.norm import standardise
from jslide.ops.packing import KEPT, Packing, constrain
from jslide.ops.sparse import PAD, SparseRows

Weights = Mapping[str, jax.Array]

# Left alone, a scan would keep every elementwise result, and the padded rows, of every layer.
_KEPT_FOR_GRADIENTS = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    jax.checkpoint_policies.save_only_these_names(KEPT),
)
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),  # JAX's uses erfc, which a GPU fuses worse
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
}


class Transformer(nnx.Module):
    """BERT, DistilBERT, RoBERTa or XLM-R, and its pooling.

    The layers run on the flat stream of tokens. Only the XLA back end's attention pads it into rows.

    Args:
        vocabulary: The number of token ids.
        width: Of each token's vector, and of the result.
        inner_width: Of the feed-forward layers.
        layers: Their number.
        heads: Of attention.
        positions: The rows of the table of positions.
        position_offset: The row that a text's first token takes.
        token_types: The rows of the table of token types, or 0. Every token takes the first.
        activation: "gelu", "gelu_tanh" or "relu".
        norm_eps: Added to the variance in each layer norm.
        pooling: "mean", "cls" or "max".
        max_tokens: The most of a row.
        optimizer: A `RowAdam` for the words' `table`, or None. All other weights are `nnx.Param`s.
        rngs: An `nnx.Rngs`, or a random key.
        mesh: Splits the table's rows, and each batch, over the devices of its last axis.
    """

    def __init__(
        self,
        *,
        vocabulary: int,
        width: int,
        inner_width: int,
        layers: int,
        heads: int,
        positions: int,
        position_offset: int,
        token_types: int,
        activation: str,
        norm_eps: float,
        pooling: str,
        max_tokens: int,
        optimizer: RowAdam | None,
        rngs: nnx.Rngs | jax.Array,
        mesh: Mesh | None = None,
    ) -> None:
        self.table = RowTable(vocabulary, width, optimizer, rngs=rngs, init_scale=0, mesh=mesh)

        def zeros(shapes: dict[str, tuple[int, ...]]) -> nnx.Dict:
            put = self.table.shards.put
            return nnx.Dict({name: nnx.Param(put(jnp.zeros(s, jnp.float32))) for name, s in shapes.items()})

        self.embeddings = zeros(embedding_shapes(width, positions, token_types))
        self.layers = zeros(layer_shapes(width, inner_width, layers))
        self.heads, self.position_offset, self.max_tokens = heads, position_offset, max_tokens
        self.activation, self.norm_eps, self.pooling = activation, norm_eps, pooling

    def __call__(self, tokens: SparseRows, longest: int | None = None) -> jax.Array:
        """[rows, width] float32, not normalised. An empty row gives zeros.

        Args:
            tokens: Each row's ids in order. The values are ignored.
            longest: What attention pads rows to, at most `max_tokens`. Tokens past it are left out.
        """
        packing = Packing.of(tokens, min(longest or self.max_tokens, self.max_tokens), self.table.shards)

        def layer(x: jax.Array, weights: Weights) -> tuple[jax.Array, None]:
            return self._layer(x, packing, weights), None

        layer = jax.checkpoint(layer, policy=_KEPT_FOR_GRADIENTS, prevent_cse=False)
        # A loop copies what each layer keeps for the gradients, which is a quarter of a GPU's step.
        unroll = self.table.optimizer is not None and jax.default_backend() != "cpu"
        x, _ = jax.lax.scan(layer, self._embed(packing), _values(self.layers), unroll=unroll)
        return self._pool(x, packing)[: tokens.row_count]

    @classmethod
    def of(
        cls,
        config: Mapping[str, Any],
        weights: Mapping[str, Any],
        mesh: Mesh | None,
        optimizer: RowAdam | None = None,
    ) -> Transformer:
        """`config` and `weights` are those of a `Pretrained`."""
        arguments = {
            name: config[name] for name in inspect.signature(cls.__init__).parameters if name in config
        }
        make = functools.partial(cls, **arguments, optimizer=optimizer, rngs=jax.random.key(0), mesh=mesh)
        transformer = make() if optimizer else jax.eval_shape(make)  # only an optimizer has state to start
        transformer.table.load(weights["words"])
        for name, param in (*transformer.embeddings.items(), *transformer.layers.items()):
            param.set_value(transformer.table.shards.put(weights[name]))
        return transformer

    def weights(self) -> dict[str, jax.Array]:
        """The words' table may end in padding."""
        return {"words": self.table.weights.get_value()} | _values(self.embeddings) | _values(self.layers)

    def _embed(self, packing: Packing) -> jax.Array:
        weights, (rows, length) = _values(self.embeddings), packing.indices.shape
        added = weights["positions"][self.position_offset :][:length]
        # By way of the rows, the positions' gradient is a plain sum, not a scatter-add into a few hot rows.
        added = jnp.broadcast_to(added, (rows, *added.shape))
        if self.position_offset:  # RoBERTa's padding token has a position of its own, and does not count
            padding = self.position_offset - 1
            counts = packing.to_rows((packing.ids != padding).astype(jnp.float32)[:, None]) > 0
            positions = jnp.maximum(jnp.cumsum(counts.astype(jnp.int32), axis=1) - 1, 0)
            added = jnp.take_along_axis(added, positions, axis=1)
            added = jnp.where(counts, added, weights["positions"][None, None, padding])
        if "token_types" in weights:
            added += weights["token_types"][None, :1]
        x = self.table(packing.ids) + packing.to_stream(added)
        return self._norm(constrain(x, packing.shards, split=True), weights, "input_norm")

    def _layer(self, x: jax.Array, packing: Packing, weights: Weights) -> jax.Array:
        attended = attend(_dense(x, weights, "qkv").astype(matmul_dtype()), packing, self.heads)
        x = self._norm(
            x.astype(jnp.float32) + _dense(attended, weights, "attention"), weights, "attention_norm"
        )
        inner = _ACTIVATIONS[self.activation](_dense(x, weights, "up"))
        x = self._norm(x.astype(jnp.float32) + _dense(inner, weights, "down"), weights, "output_norm")
        return constrain(x, packing.shards, split=True)

    def _pool(self, x: jax.Array, packing: Packing) -> jax.Array:
        rows, lengths = packing.to_rows(x).astype(jnp.float32), packing.lengths[:, None]
        if self.pooling == "cls":
            return rows[:, 0]
        if self.pooling == "max":
            largest = jnp.where(packing.indices[..., None] == PAD, -jnp.inf, rows).max(axis=1)
            return jnp.where(lengths > 0, largest, 0)
        return rows.sum(axis=1) / jnp.maximum(lengths, 1).astype(jnp.float32)

    def _norm(self, x: jax.Array, weights: Weights, name: str) -> jax.Array:
        """From float32 to the products' type: most of a layer's time goes in moving its results."""
        scaled = standardise(x, self.norm_eps, matmul_dtype()).astype(jnp.float32)
        return (scaled * weights[f"{name}_scale"][None] + weights[f"{name}_bias"][None]).astype(
            matmul_dtype()
        )


def _values(params: nnx.Dict) -> dict[str, jax.Array]:
    return {name: param.get_value() for name, param in params.items()}


def _dense(x: jax.Array, weights: Weights, name: str) -> jax.Array:
    """Gives float32. The product itself stays narrow, as it is what the backward pass keeps."""
    dtype = matmul_dtype()
    product = jnp.dot(x.astype(dtype), weights[f"{name}_kernel"].astype(dtype))
    return product.astype(jnp.float32) + weights[f"{name}_bias"][None]


def activation_bytes(config: Mapping[str, Any], longest: int, padding: float) -> int:
    """About what a training step needs for each position in its stream, besides weights and their gradients.

    Args:
        config: That of a `Pretrained`.
        longest: As the transformer is called with.
        padding: The rows times `longest`, over the stream's capacity.
    """
    width, inner, heads, dtype = config["width"], config["inner_width"], config["heads"], matmul_dtype()
    products = (6 * width + inner) * dtype.itemsize
    kept = config["layers"] * (width * dtype.itemsize + products)
    one_layer = 2 * products + 4 * (6 * width + 2 * inner)
    scores = 3 * 4 * heads * longest if current_backend() == "xla" else 0
    return int(kept + one_layer + padding * (8 * width * dtype.itemsize + scores))
