"""Runs a transformer over texts on a CPU, in ONNX Runtime."""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_matrix

from jslide.components.pretrained.forward import Architecture, Weights
from jslide.components.pretrained.graph import IDS, MASK, WORDS, build_graph
from jslide.components.pretrained.hub import import_extra
from jslide.io.matrices import row_sizes
from jslide.io.parallel import map_blocks
from jslide.scoring.arrays import Table

_BLOCK_TOKENS = 512  # about, for one thread's task


class Session:
    """It keeps no thread, so a process that holds one may fork. The words' table stays in its mapped file."""

    def __init__(self, shape: Architecture, words: Table, weights: Weights) -> None:
        runtime = import_extra("onnxruntime")
        runtime.disable_telemetry_events()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = 1
        options.enable_mem_pattern = False  # which would be planned, and kept, for each length
        graph = build_graph(shape, weights).SerializeToString()
        self._session = runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._session.disable_fallback()
        self._session._model_bytes = None  # a copy of the weights, kept only to fall back to another provider
        self._words, self._width = words, shape.width

    def embed(self, tokens: csr_matrix) -> np.ndarray:
        """[rows, width] float32 of length 1, or zeros for a row with no token.

        Each row runs alone, so that it is rounded alike in any batch. Padded batches are hardly faster.
        """
        result, rows = np.zeros((tokens.shape[0], self._width), np.float32), row_sizes(tokens).nonzero()[0]

        def embed_block(block: np.ndarray) -> None:
            for row in block:
                ids = tokens.indices[None, tokens.indptr[row] : tokens.indptr[row + 1]].astype(np.int64)
                inputs = {IDS: ids, MASK: np.ones_like(ids), WORDS: self._words.rows(ids)}
                result[row] = self._session.run(None, inputs)[0][0]

        map_blocks(embed_block, np.array_split(rows, 1 + tokens.nnz // _BLOCK_TOKENS))
        return result
