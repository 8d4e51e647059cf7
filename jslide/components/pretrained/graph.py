"""The forward pass as an ONNX graph, from `input_ids` and `attention_mask` to vectors of length 1."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jslide.components.pretrained.bert_weights import KERNEL_SCALES, layer_shapes
from jslide.components.pretrained.forward import MASKED, Architecture, State, Weights, forward
from jslide.components.pretrained.hub import import_extra
from jslide.scoring.arrays import Table

IDS, MASK, OUTPUT = "input_ids", "attention_mask", "sentence_embedding"
WORDS = "word_embeddings"  # a third input, for a graph that is given no table of them

_OPSET, _IR_VERSION = 20, 9
_RUNTIME_OPS = "com.microsoft"
_BLOCK, _INT8 = 128, 4  # of its MatMulNBits: the inputs that share a scale, and the accuracy level


def build_graph(shape: Architecture, weights: Weights, words: Table | None = None) -> Any:
    """An `onnx.ModelProto`. Kernels in 8 bits use an op of ONNX Runtime's own; all else is standard."""
    onnx = import_extra("onnx")
    opsets = [onnx.helper.make_opsetid("", _OPSET)]
    if any(name.endswith(KERNEL_SCALES) for name in weights):
        opsets.append(onnx.helper.make_opsetid(_RUNTIME_OPS, 1))
    model = onnx.ModelProto(ir_version=_IR_VERSION, opset_import=opsets, producer_name="jslide")
    model.graph.name = "encoder"
    ops, starts = _Nodes(shape, words, model.graph), tuple(layer_shapes(shape))
    layers = {name: array for name, array in weights.items() if name.startswith(starts)}
    ops.node("LpNormalization", forward(ops, shape, weights, layers), output=OUTPUT)
    described, rows = onnx.helper.make_tensor_value_info, ["batch", "sequence"]
    model.graph.input.extend(described(name, onnx.TensorProto.INT64, rows) for name in (IDS, MASK))
    if words is None:
        model.graph.input.append(described(WORDS, onnx.TensorProto.FLOAT, [*rows, shape.width]))
    model.graph.output.append(described(OUTPUT, onnx.TensorProto.FLOAT, ["batch", shape.width]))
    return model


class _Nodes:
    """`Layers` that add nodes to a graph. A tensor is the name of a [rows, tokens, width] value."""

    def __init__(self, shape: Architecture, words: Table | None, graph: Any) -> None:
        self._shape, self._words, self._graph, self._onnx = shape, words, graph, import_extra("onnx")
        self.longest = shape.positions
        length = self.node("Gather", self.node("Shape", IDS), 1)
        self._steps = self.node("Range", 0, length, 1)  # [tokens]
        self._mask = self._as_float(MASK)
        self._masked = self.node("Mul", self.node("Sub", 1.0, self._mask), MASKED)  # [rows, tokens]

    def node(self, kind: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """An input is a name, or a constant."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = output or f"{kind}_{len(self._graph.node)}"
        self._graph.node.append(self._onnx.helper.make_node(kind, names, [output], **attributes))
        return output

    def embed(self, positions: np.ndarray | None) -> str:
        x, offset = WORDS if self._words is None else self._look_up(self._words), self._shape.position_offset
        if positions is None:
            return x
        rows = self._steps
        if offset:  # the padding token has a position of its own, and does not count
            counts = self.node("Where", self.node("Equal", IDS, offset - 1), 0, 1)
            rows = self.node("Add", self.node("Mul", self.node("CumSum", counts, 1), counts), offset - 1)
        return self.add(x, self.node("Gather", positions, rows))

    def dense(self, x: str, weights: Weights, name: str) -> str:
        kernel, bias = weights[f"{name}_kernel"], _bias(weights, name)
        if (scales := weights.get(name + KERNEL_SCALES)) is not None:
            return self._rounded_product(x, kernel, scales, bias)
        product = self.node("MatMul", x, kernel)
        return self.node("Add", product, *bias) if bias else product

    def norm(self, x: str, weights: Weights, name: str) -> str:
        scale, bias = weights[f"{name}_scale"], _bias(weights, name)
        return self.node("LayerNormalization", x, scale, *bias, epsilon=float(self._shape.norm_eps))

    def add(self, residual: str, x: str) -> str:
        return self.node("Add", residual, x)

    def activate(self, x: str, gated: bool) -> str:
        if gated:
            first, second = self._split(x, 2)
            return self.node("Mul", self.activate(first, False), second)
        if self._shape.activation == "relu":
            return self.node("Relu", x)
        return self.node("Gelu", x, approximate="tanh" if self._shape.activation == "gelu_tanh" else "none")

    def bias(self, table: np.ndarray) -> str:
        reach, distances = table.shape[1] // 2, self.node("Sub", self._steps, self._column(self._steps))
        columns = self.node("Add", self.node("Clip", distances, -reach, reach), reach)
        return self.node("Gather", table, columns, axis=1)

    def attend(self, qkv: str, bias: str | None, frequencies: np.ndarray | None) -> str:
        width, heads = self._shape.width, self._shape.heads
        by_head = self.node("Reshape", qkv, [0, 0, 3 * heads, width // heads])
        queries, keys, values = self._split(self.node("Transpose", by_head, perm=[0, 2, 1, 3]), 3, axis=1)
        if frequencies is not None:
            angles = self.node("Mul", self._column(self._as_float(self._steps)), frequencies)
            cos, sin = self.node("Cos", angles), self.node("Sin", angles)
            queries, keys = self._rotated(queries, cos, sin), self._rotated(keys, cos, sin)
        scores = self.node("MatMul", queries, self.node("Transpose", keys, perm=[0, 1, 3, 2]))
        scores = self.node("Mul", scores, (width // heads) ** -0.5)
        scores = self.add(scores, self.node("Unsqueeze", self._masked, [1, 2]))
        shares = self.node("Softmax", scores if bias is None else self.add(scores, bias))
        attended = self.node("Transpose", self.node("MatMul", shares, values), perm=[0, 2, 1, 3])
        return self.node("Reshape", attended, [0, 0, width])

    def scan(
        self, layer: Callable[[State[str], Weights], State[str]], state: State[str], stacked: Weights
    ) -> State[str]:
        for number in range(self._shape.layers):
            state = layer(state, {name: array[number] for name, array in stacked.items()})
        return state

    def pool(self, x: str) -> str:
        """A sum serves for the mean, since only its direction is kept."""
        if self._shape.pooling == "cls":
            return self.node("Gather", x, 0, axis=1)
        if self._shape.pooling == "max":
            return self.node("ReduceMax", self.add(x, self._column(self._masked)), [1], keepdims=0)
        return self.node("ReduceSum", self.node("Mul", x, self._column(self._mask)), [1], keepdims=0)

    def _rounded_product(self, x: str, kernel: np.ndarray, scales: np.ndarray, bias: list[np.ndarray]) -> str:
        """It rounds `x` too, with a scale for each block of each token.

        One scale for all of `x` is faster, but the outliers of MPNet and ModernBERT then drown the rest.
        """
        inputs, outputs = kernel.shape
        unsigned = np.pad(kernel.T, ((0, 0), (0, -inputs % _BLOCK))).view(np.uint8) ^ 128
        blocks = unsigned.reshape(outputs, -1, _BLOCK)
        more = scales[:, None].repeat(blocks.shape[1], axis=1), *(["", "", *bias] if bias else [])
        sizes: dict[str, Any] = {"K": inputs, "N": outputs, "bits": 8, "block_size": _BLOCK}
        return self.node("MatMulNBits", x, blocks, *more, **sizes, accuracy_level=_INT8, domain=_RUNTIME_OPS)

    def _look_up(self, table: Table) -> str:
        slots = IDS if table.slots is None else self.node("Gather", table.slots, IDS)
        vectors = self._as_float(self.node("Gather", table.codes, slots))
        if table.scales is None:
            return vectors
        return self.node("Mul", vectors, self.node("Gather", table.scales[:, None], slots))

    def _rotated(self, x: str, cos: str, sin: str) -> str:
        rolled = self.node("Concat", *reversed(self._split(x, 2)), axis=-1)
        return self.add(self.node("Mul", x, cos), self.node("Mul", rolled, sin))

    def _split(self, x: str, count: int, axis: int = -1) -> list[str]:
        first = self.node("Split", x, axis=axis, num_outputs=count)
        self._graph.node[-1].output.extend(f"{first}_{number}" for number in range(1, count))
        return list(self._graph.node[-1].output)

    def _column(self, x: str) -> str:
        return self.node("Unsqueeze", x, [-1])

    def _as_float(self, x: str) -> str:
        return self.node("Cast", x, to=self._onnx.TensorProto.FLOAT)

    def _constant(self, value: Any) -> str:
        array, name = np.asarray(value), f"constant_{len(self._graph.initializer)}"
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self._graph.initializer.append(self._onnx.numpy_helper.from_array(array, name))
        return name


def _bias(weights: Weights, name: str) -> list[np.ndarray]:
    return [weights[f"{name}_bias"]] if f"{name}_bias" in weights else []
