"""A head alone as a saved model, which takes hidden vectors for its rows."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np

from jslide.data.schema import Schema
from jslide.errors import DataError
from jslide.nn.label_index import LabelIndex
from jslide.ops.processes import to_host
from jslide.storage.trees import Saved, node


def as_model(index: LabelIndex, scale: float | None, label_names: Sequence[str] | None) -> Saved:
    """Its encoder is the identity, so whatever reads a model needs no case for it."""
    labels, width = index.labels, index.vectors.table.shape[1]
    names = None if label_names is None else list(map(str, label_names))
    if names is not None and not len(names) == len(set(names)) == labels:
        raise DataError(
            f"label_names must be {labels} distinct names; got {len(set(names))} in {len(names)}."
        )
    table, factors, bias = jax.tree.map(lambda array: to_host(array)[:labels], index.vectors)
    network = node(
        "SparseNetwork",
        labels=node(
            "LabelTable",
            vectors=node("Table", codes=table),
            factors=np.ones(labels, np.float32) if factors is None else factors,
            count=labels,
            bias=None if bias is None else bias.astype(np.float32),
            scale=scale,
        ),
        counts=np.zeros(labels, np.float32),
        inputs=node("Table", codes=np.eye(width, dtype=np.float32)),
        kernels=[],
        biases=[np.zeros(width, np.float32)],
        activation="linear",
        value_power=1.0,
        normalize=False,
    )
    model = {"components": {"network": network}, "label_counts": np.zeros(labels, np.int64)}
    return Saved(model, Schema(width, labels, names), {})
