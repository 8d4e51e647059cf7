"""The sparse encoder, with a label encoder that reads the same table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csr_matrix

from jslide.nn.encoder import SparseEncoder
from jslide.nn.label_encoder import encode_all
from jslide.nn.row_adam import RowAdam
from jslide.nn.row_table import RowTable
from jslide.nn.variables import TrainingState
from jslide.ops import noise
from jslide.ops.assemble import RowQueue, assemble

_SIZES = 128
_FREE_SHARE = 0.1  # of the table's first weights, so that a label starts out as its text


def text_sizes(label_features: csr_matrix) -> tuple[int, ...]:
    """All that the module's shapes depend on: the values that the longest n texts store, for several n."""
    totals = np.sort(np.diff(label_features.indptr))[::-1].cumsum()
    return tuple(np.maximum(totals[_counts(len(totals)) - 1], 1).tolist())


def _counts(labels: int) -> np.ndarray:
    return np.geomspace(1, labels, _SIZES).round().astype(np.int64)


class DualEncoder(SparseEncoder):
    """A label's vector is its features, through the rows' table and dense layers, plus a per-label embedding.

    A label that has text but no training row has no per-label embedding, which training could only push away.
    """

    def __init__(
        self,
        features: int,
        hidden: Sequence[int],
        optimizer: RowAdam | None,
        *,
        labels: int,
        sizes: tuple[int, ...],
        rngs: jax.Array,
        **options: Any,
    ) -> None:
        super().__init__(features, hidden, optimizer, rngs=rngs, **options)
        like = {
            "dtype": options["dtype"],
            "mesh": options["mesh"],
            "init_scale": options["init_scale"] * _FREE_SHARE,
        }
        self.free_rows = RowTable(labels, hidden[-1], optimizer, rngs=noise.fold_in(rngs, 0), **like)
        self._sizes = sizes
        texts = (
            jnp.zeros(sizes[-1], jnp.int32),
            jnp.zeros(sizes[-1], jnp.float32),
            jnp.zeros(labels + 1, jnp.int32),
        )
        self._texts, self._is_free = TrainingState(texts), TrainingState(jnp.ones(labels, bool))

    def load_texts(self, label_features: csr_matrix, has_rows: np.ndarray) -> None:
        put, spare = self.table.shards.put, (0, int(not label_features.nnz))
        texts = (
            np.pad(label_features.indices, spare),
            np.pad(label_features.data, spare),
            label_features.indptr,
        )
        self._texts.set_value(tuple(map(put, texts)))
        self._is_free.set_value(put(has_rows | (np.diff(label_features.indptr) == 0)))

    def encode_labels(self, ids: jax.Array, mask: jax.Array) -> jax.Array:
        is_free = mask & self._is_free.get_value()[ids]
        return self._of_text(ids, mask) + self.free_rows(jnp.where(is_free, ids, -1))

    def load_label_vectors(self, vectors: jax.Array) -> None:
        """Sets the per-label embeddings so that `encode_labels` gives these, which may end in padding."""

        @jax.jit
        def free_rows(encoder: DualEncoder, vectors: jax.Array) -> jax.Array:
            texts = encode_all(encoder._of_text, encoder.free_rows.rows, *vectors.shape)
            return (vectors.astype(jnp.float32) - texts).astype(encoder.free_rows.weights.dtype)

        self.free_rows.load(free_rows(self, vectors))

    def _of_text(self, ids: jax.Array, mask: jax.Array) -> jax.Array:
        features, values, offsets = self._texts.get_value()
        totals = jnp.cumulative_sum(jnp.where(mask, offsets[ids + 1] - offsets[ids], 0), include_initial=True)
        window, queue = jnp.array([0, len(ids)], jnp.int32), RowQueue(features, values, offsets[ids], totals)
        x = self.table(assemble(queue, window, len(ids), self.capacity(len(ids))))
        for kernel in self.kernels:
            x = jnp.dot(x, kernel[...])
        return x

    def capacity(self, slots: int) -> int:
        """Room for the texts of any active set."""
        counts = _counts(self.free_rows.rows)
        return -(-self._sizes[np.searchsorted(counts, min(slots, counts[-1]))] // 64) * 64
