"""`SparseEncoder`, in NumPy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from jslide.inference.host.labels import float_rows, is_plain
from jslide.io.matrices import make_csr, rows_between, with_width

_BLOCK_ROWS = 64


class HostEncoder:
    def __init__(self, config: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
        layers = range(len(config["hidden"]))
        self.table, self._is_relu = arrays["input_table"], config["activation"] == "relu"
        self._biases = [np.asarray(arrays[f"bias_{layer}"], np.float32) for layer in layers]
        self._kernels = [np.asarray(arrays[f"kernel_{layer}"], np.float32) for layer in layers[1:]]

    def __call__(self, inputs: csr_matrix) -> np.ndarray:
        return self._layers(inputs)[-1]

    def of_labels(self, inputs: csr_matrix) -> np.ndarray:
        """As `DualEncoder` reads a label's text: with no bias and no activation."""
        vectors = self._sums(inputs)
        for kernel in self._kernels:
            vectors = vectors @ kernel
        return vectors

    def contributions(self, row: csr_matrix, directions: np.ndarray) -> np.ndarray:
        """[n, stored values]: what each adds to the product of the row's vector with `directions` [n, width].

        For one row's active units the network is linear, so these add up to all but the biases' part.
        """
        for layer, outputs in reversed(list(enumerate(self._layers(row)))):
            directions = directions * (outputs > 0) if self._is_relu else directions
            directions = directions @ self._kernels[layer - 1].T if layer else directions
        return directions @ float_rows(self.table, row.indices).T * row.data

    def _layers(self, inputs: csr_matrix) -> list[np.ndarray]:
        outputs: list[np.ndarray] = []
        for layer, bias in enumerate(self._biases):
            x = (outputs[-1] @ self._kernels[layer - 1] if layer else self._sums(inputs)) + bias
            outputs.append(np.maximum(x, 0) if self._is_relu else x)
        return outputs

    def _sums(self, inputs: csr_matrix) -> np.ndarray:
        if is_plain(self.table):
            return with_width(inputs, len(self.table)) @ self.table
        # SciPy would convert the whole table, so it gets only the rows that it needs.
        sums = np.empty((inputs.shape[0], self.table.shape[1]), np.float32)
        for start in range(0, len(sums), _BLOCK_ROWS):
            part = rows_between(inputs, start, start + _BLOCK_ROWS)
            used, places = np.unique(part.indices, return_inverse=True)
            part = make_csr(part.data, places, part.indptr, len(used))
            sums[start : start + _BLOCK_ROWS] = part @ float_rows(self.table, used)
        return sums
