"""The shape of a network, and the names of its weights. This file imports no JAX."""

from __future__ import annotations

from dataclasses import dataclass

# The weights with a row for each feature or label. These are sharded, and updated row by row.
ROW_WEIGHTS = ("input_table", "label_table", "label_bias")


@dataclass(frozen=True)
class Architecture:
    """Sparse rows, then hidden layers with biases, then one vector a label.

    The size of each value of x is raised to `value_power`, and then x is scaled to length 1 if `normalize`.
    h = act(x @ input_table + bias_0), then for each further layer h = act(h @ kernel_i + bias_i). A label's
    logit is `scale` times the cosine of h and its row of label_table, or their dot product if `scale` is
    None; plus its label_bias if `output_bias`.
    """

    features: int
    labels: int
    hidden: tuple[int, ...]
    activation: str = "linear"  # or "relu"
    scale: float | None = 12.0
    output_bias: bool = False
    normalize: bool = True
    value_power: float = 1.0

    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {"input_table": (self.features, self.hidden[0])}
        for layer, width in enumerate(self.hidden):
            if layer:
                shapes[f"kernel_{layer}"] = (self.hidden[layer - 1], width)
            shapes[f"bias_{layer}"] = (width,)
        shapes["label_table"] = (self.labels, self.hidden[-1])
        if self.output_bias:
            shapes["label_bias"] = (self.labels,)
        return shapes
