"""What release 0.1 saved, in today's terms. It knew arrays by their names, so this file alone does too.

A model of format 1 has an "architecture" and "training_rows" in its model.json, in place of "parts". Its
arrays are those of `Architecture.shapes`, "label_counts", and any extras, each in NAME.npy.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jslide.saved.parts import Part, Saved, counts_part, scaling_part

# From the name of an array in a checkpoint of today, to its name in one of format 1.
_CHECKPOINT_NAMES = (
    (r"\bencoder\.table\b", "input_table"),
    (r"\bhead\.table\b", "label_table"),
    (r"\bhead\.bias\b", "label_bias"),
    (r"\bencoder\.biases\.(\d+)", r"bias_\1"),
    (r"\bencoder\.kernels\.(\d+)", lambda found: f"kernel_{int(found[1]) + 1}"),
    (r".*\.count$", "state.step"),
    (r"^state\.network\.(\w+)\.state\.moments", r"state.moments.\1"),
    (r"^state\.optimizer\.0\.nu\.(\w+)", r"state.moments.\1.0"),
    (r"^state\.optimizer\.0\.mu\.(\w+)", r"state.moments.\1.1"),
    (r"\.weights$", ""),
    (r"^state\.network", "state.weights"),
    (r"^totals", "state"),
)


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


def to_parts(
    architecture: Architecture,
    weights: Mapping[str, Any],
    label_counts: np.ndarray,
    training_rows: int,
    extras: Mapping[str, Any],
) -> list[Part]:
    """The tables of `weights` may end in padding."""
    net, shapes = architecture, architecture.shapes()
    if weights.keys() != shapes.keys():
        raise ValueError(f"the weights are {sorted(weights)}, but must be {sorted(shapes)}")
    of_head = {name: weights[name] for name in ("label_table", "label_bias") if name in weights}
    encoder = {"features": net.features, "hidden": list(net.hidden), "activation": net.activation}
    head = {"labels": net.labels, "width": net.hidden[-1], "scale": net.scale, "use_bias": net.output_bias}
    parts = [
        Part(
            "sparse_encoder",
            encoder,
            {n: weights[n] for n in shapes if n not in of_head},
            {"input_table": net.features},
        ),
        Part("head", head, of_head, dict.fromkeys(of_head, net.labels)),
    ]
    for part in parts:
        for name, array in part.arrays.items():
            if part.shape(name) != shapes[name] or len(array) < shapes[name][0]:
                raise ValueError(f"{name} has the shape {array.shape}, but must have {shapes[name]}")
    parts += [scaling_part(net.value_power, net.normalize), counts_part(label_counts, training_rows)]
    return parts + [Part("vote" if "vote_rule" in extras else "extras", {}, dict(extras))] * bool(extras)


def architecture_of(saved: Saved) -> Architecture:
    encoder, head, scaling = (
        saved.needed(kind).config for kind in ("sparse_encoder", "head", "input_scaling")
    )
    network = encoder["features"], head["labels"], tuple(encoder["hidden"]), encoder["activation"]
    return Architecture(*network, head["scale"], head["use_bias"], scaling["normalize"], scaling["power"])


def checkpoint_name(name: str) -> str:
    for pattern, replacement in _CHECKPOINT_NAMES:
        name = re.sub(pattern, replacement, name)  # type: ignore[call-overload]
    return name
