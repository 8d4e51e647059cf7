"""One transformer as the encoder of rows and of labels, for fine-tuning."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from scipy.sparse import csr_matrix

from jslide.components.pretrained.transformer import Transformer
from jslide.nn.row_table import RowTable
from jslide.nn.variables import TrainingState
from jslide.ops import noise
from jslide.ops.assemble import RowQueue, assemble
from jslide.ops.label_vectors import directions
from jslide.ops.sparse import SparseRows


class Sizes(NamedTuple):
    """Of a step's texts, in tokens."""

    longest_row: int
    longest_label: int  # 0 if the labels have no text
    label_capacity: int  # for all the active labels


class Mined(NamedTuple):
    """What an epoch trains with. A checkpoint keeps it, since the weights that found it are gone."""

    negatives: Any  # [rows, n] label ids, or -1
    groups: Any  # [groups, n] rows that share a batch, or -1; None if all are shuffled


class TextTowers(nnx.Module):
    """A label's vector is the direction of its text's, plus a per-label embedding if it has training rows.

    A batch of inputs is the rows' tokens and their numbers, by which their mined negatives are found.
    """

    def __init__(
        self,
        transformer: Transformer,
        free_rows: RowTable,
        label_tokens: csr_matrix,
        has_rows: np.ndarray,
        mined: Mined | None,
        sizes: Sizes,
        dropout: float,
        key: jax.Array,
    ) -> None:
        self.transformer, self.free_rows, put = transformer, free_rows, free_rows.shards.put
        self.sizes, self.dropout = nnx.static(sizes), dropout
        self._tokens = TrainingState((put(np.pad(label_tokens.indices, (0, 1))), put(label_tokens.indptr)))
        self._has_rows, self._seed = TrainingState(put(has_rows)), TrainingState(noise.bits(key, (2,)))
        self.mined = TrainingState(jax.tree.map(put, mined))

    def __call__(self, inputs: tuple[SparseRows, jax.Array]) -> jax.Array:
        key = noise.stream(self._seed.get_value(), 0, self.free_rows.steps)
        return noise.dropout(key, self.transformer(inputs[0], self.sizes.longest_row), self.dropout)

    def hard_negatives(self, inputs: tuple[SparseRows, jax.Array]) -> jax.Array | None:
        return None if (mined := self.mined.get_value()) is None else mined.negatives[inputs[1]]

    def encode_labels(self, ids: jax.Array, mask: jax.Array) -> jax.Array:
        free = self.free_rows(jnp.where(mask & self._has_rows.get_value()[ids], ids, -1))
        if not self.sizes.longest_label:
            return free
        return free + directions(self.transformer(self._texts(ids, mask), self.sizes.longest_label))

    def _texts(self, ids: jax.Array, mask: jax.Array) -> SparseRows:
        """Should they not all fit, the longest lose their ends for this step."""
        (tokens, offsets), (_, longest, capacity) = self._tokens.get_value(), self.sizes
        cut_offs = jnp.arange(1, longest + 1, dtype=jnp.int32)[:, None]
        choices = jnp.minimum(jnp.where(mask, offsets[ids + 1] - offsets[ids], 0)[None], cut_offs)
        lengths = choices[(choices.sum(axis=1) <= capacity).sum() - 1]
        totals = jnp.cumulative_sum(lengths, include_initial=True)
        queue = RowQueue(tokens, jnp.ones(len(tokens), jnp.float32), offsets[ids], totals)
        return assemble(queue, jnp.array([0, len(ids)], jnp.int32), len(ids), capacity)
