"""Runs a transformer over texts in JAX, in batches of like length and of few shapes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx
from scipy.sparse import csr_matrix

from jslide.components.pretrained.files import Pretrained
from jslide.components.pretrained.transformer import Transformer
from jslide.data.batches import cut_batches
from jslide.io.matrices import offsets_of
from jslide.ops.backend import NO_TUNING
from jslide.ops.label_vectors import directions
from jslide.ops.packing import constrain
from jslide.ops.sparse import SparseRows
from jslide.scoring.batching import as_sparse_rows, rounded
from jslide.scoring.jax_ops import JaxOps

# The shortest padded row, the step to the next, a batch's padded tokens, and its real ones. A GPU is slow to
# compile, and its attention skips padding.
_CPU_SHAPES, _GPU_SHAPES = (16, 2, 1 << 11, 1 << 11), (32, 4, 1 << 17, 1 << 16)
_LONG_ROW = 512  # beyond it a batch has fewer slots, as padded attention takes memory by a row's square


def embed_with(
    pretrained: Callable[[], Pretrained], placed: dict[Any, Transformer], ops: JaxOps, tokens: csr_matrix
) -> np.ndarray:
    """`embed`, on the devices of `ops`. `placed` keeps the transformer for the next call."""
    with ops.running():
        if (mesh := ops.shards.mesh) not in placed:
            placed[mesh] = Transformer.of(*pretrained()[:2], mesh)
        return embed(placed[mesh], tokens)


def embed(transformer: Transformer, tokens: csr_matrix) -> np.ndarray:
    """[rows, width] float32 of length 1, or zeros for a row with no token."""
    length, factor, slots, budget = _CPU_SHAPES if jax.default_backend() == "cpu" else _GPU_SHAPES
    lengths, (graph, state) = np.diff(tokens.indptr), nnx.split(transformer)
    result, left = np.zeros((len(lengths), transformer.table.weights.shape[1]), np.float32), lengths > 0
    pending: list[tuple[np.ndarray, jax.Array]] = []

    def collect(keep: int) -> None:
        while len(pending) > keep:
            rows, vectors = pending.pop(0)
            result[rows] = np.asarray(vectors)[: len(rows)]

    while left.any():
        longest, group = min(length, transformer.shape.max_tokens), np.flatnonzero(left & (lengths <= length))
        size = min(rounded(len(lengths), 1), max(slots * min(longest, _LONG_ROW) // longest**2, 1))
        capacity = max(min(size * longest, budget), longest)
        for start, stop in itertools.pairwise(cut_batches([offsets_of(lengths[group])], [capacity], size)):
            rows = group[start:stop]
            vectors = _embed(graph, state, as_sparse_rows(tokens[rows], size, longest, capacity), longest)
            pending.append((rows, jax.copy_to_host_async(vectors)))
            collect(2 * transformer.table.shards.can_queue)
        left[group], length = False, factor * length
    collect(0)
    return result


@functools.partial(jax.jit, static_argnums=(0, 3), compiler_options=NO_TUNING)
def _embed(graph: Any, state: Any, tokens: SparseRows, longest: int) -> jax.Array:
    transformer = nnx.merge(graph, state)
    return constrain(directions(transformer(tokens, longest)), transformer.table.shards, split=False)
