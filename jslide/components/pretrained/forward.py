"""The forward pass of every architecture, written once. JAX trains it, and ONNX Runtime runs its graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

Tensor = TypeVar("Tensor")  # a vector for each token, in whatever layout the back end likes
Weights: TypeAlias = Mapping[str, Any]  # as `bert_weights` lays them out, in NumPy or JAX
# The residual stream if it is not the second, and the normalised input of the next layer.
State: TypeAlias = tuple[Tensor | None, Tensor]

MASKED = -1e9  # added to a score of attention
_EXACT_DISTANCES, _FARTHEST = 8, 128  # MPNet's


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The part of a `Pretrained`'s config that the forward pass reads."""

    vocabulary: int
    width: int
    inner_width: int  # of the feed-forward layers
    layers: int
    heads: int
    positions: int  # the rows of their table
    position_offset: int  # the row that a text's first token takes. The one before is the padding token's
    token_types: int  # the rows of their table, or 0. Every token takes the first
    activation: str  # "gelu", "gelu_tanh" or "relu"
    norm_eps: float
    pooling: str  # "mean", "cls" or "max"
    max_tokens: int
    distance_buckets: int = 0  # MPNet learns a bias of attention for each
    rope_thetas: tuple[float, ...] = ()  # ModernBERT's, for each layer
    windows: tuple[int, ...] = ()  # likewise: how far a token attends to each side, or 0 for no limit

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Architecture:
        given = {field.name: config[field.name] for field in dataclasses.fields(cls) if field.name in config}
        given |= {name: tuple(given[name]) for name in ("rope_thetas", "windows") if name in given}
        return cls(**given)

    @property
    def is_modern(self) -> bool:
        """Rotary positions, gated feed-forward layers, no biases, and a residual stream with no norm."""
        return bool(self.rope_thetas)

    def masks_windows(self, longest: int) -> bool:
        return any(0 < window < longest - 1 for window in self.windows)


class Layers(Protocol[Tensor]):
    """What a back end does to the tokens of a batch."""

    longest: int  # no row has more tokens

    def embed(self, positions: Any | None) -> Tensor:
        """Each token's word embedding, plus its row of any table of positions."""

    def dense(self, x: Tensor, weights: Weights, name: str) -> Tensor: ...

    def norm(self, x: Tensor, weights: Weights, name: str) -> Tensor: ...

    def add(self, residual: Tensor, x: Tensor) -> Tensor: ...

    def activate(self, x: Tensor, gated: bool) -> Tensor:
        """If `gated`, the first half is activated, and multiplied by the second."""

    def bias(self, table: Any) -> Tensor:
        """[heads or 1, queries, keys], from a column for each distance from -n to n. The ends repeat."""

    def attend(self, qkv: Tensor, bias: Tensor | None, frequencies: Any | None) -> Tensor:
        """`frequencies` [head width] turn each query and key x to x cos(fp) + roll(x, half) sin(fp)."""

    def scan(
        self, layer: Callable[[State[Tensor], Weights], State[Tensor]], state: State[Tensor], stacked: Weights
    ) -> State[Tensor]: ...

    def pool(self, x: Tensor) -> Tensor:
        """[rows, width]."""


def forward(ops: Layers[Tensor], shape: Architecture, embeddings: Weights, layers: Weights) -> Tensor:
    """A vector for each row, not normalised.

    ModernBERT has a norm before each block and after the last, and none before the first. So its norms lie
    where BERT's do, and only the residual stream passes them by.
    """
    positions = embeddings.get("positions")
    if shape.token_types:
        positions = positions + embeddings["token_types"][:1]
    x = ops.norm(ops.embed(positions), embeddings, "input_norm")
    shared_bias = ops.bias(embeddings["distances"][_buckets()].T) if shape.distance_buckets else None

    def joined(state: State[Tensor], update: Tensor, weights: Weights, norm: str) -> State[Tensor]:
        residual, x = state
        total = ops.add(x if residual is None else residual, update)
        return None if residual is None else total, ops.norm(total, weights, norm)

    def layer(state: State[Tensor], weights: Weights) -> State[Tensor]:
        bias = ops.bias(weights["window"]) if "window" in weights else shared_bias
        attended = ops.attend(ops.dense(state[1], weights, "qkv"), bias, weights.get("frequencies"))
        state = joined(state, ops.dense(attended, weights, "attention"), weights, "attention_norm")
        inner = ops.activate(ops.dense(state[1], weights, "up"), gated=shape.is_modern)
        return joined(state, ops.dense(inner, weights, "down"), weights, "output_norm")

    stacked = {**layers, **_layer_constants(shape, ops.longest)}
    return ops.pool(ops.scan(layer, (x if shape.is_modern else None, x), stacked)[1])


def _layer_constants(shape: Architecture, longest: int) -> dict[str, np.ndarray]:
    found = {}
    if shape.rope_thetas:
        half = shape.width // shape.heads // 2
        frequencies = np.array(shape.rope_thetas)[:, None] ** -(np.arange(half) / half)
        found["frequencies"] = np.hstack([-frequencies, frequencies]).astype(np.float32)
    if shape.masks_windows(longest):
        windows, reach = np.array(shape.windows)[:, None, None], max(shape.windows) + 1
        is_outside = (windows > 0) & (np.abs(np.arange(-reach, reach + 1)) > windows)
        found["window"] = np.float32(MASKED) * is_outside
    return found


def _buckets() -> np.ndarray:
    """Of each distance from a query to a key. A side has 16: one for each near distance, then ever wider."""
    distances = np.arange(-_FARTHEST, _FARTHEST + 1)
    sizes = np.abs(distances)
    octaves = np.log2(np.maximum(sizes, _EXACT_DISTANCES) / _EXACT_DISTANCES)
    buckets = np.where(sizes < _EXACT_DISTANCES, sizes, _EXACT_DISTANCES + (2 * octaves).astype(int))
    return np.minimum(buckets, 15) + 16 * (distances > 0)
