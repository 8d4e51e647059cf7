"""Models of release 0.1, as parts of format 2.

Their model.json has an "architecture" and "training_rows". Their arrays are the network's, "label_counts",
and those of any neighbours, each in NAME.npy.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from jslide.storage.migrations.format_2 import Part


def to_parts(
    architecture: Mapping[str, Any], arrays: Mapping[str, np.ndarray], training_rows: int
) -> list[Part]:
    others = dict(arrays)
    network = {name: others.pop(name) for name in arrays if name.startswith(("input_", "bias_", "kernel_"))}
    head: dict[str, Any] = {
        name: others.pop(name) for name in ("label_table", "label_bias") if name in others
    }
    counts = {"label_counts": others.pop("label_counts")}
    scaling = {"power": architecture.get("value_power", 1.0), "normalize": architecture["normalize"]}
    parts = [
        Part("sparse_encoder", dict(architecture), network),
        Part("head", dict(architecture), head),
        Part("input_scaling", scaling, {}),
        Part("label_counts", {"training_rows": training_rows}, counts),
    ]
    return [*parts, Part("vote", {}, others)] if "vote_rule" in others else parts
