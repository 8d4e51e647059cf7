"""A head alone as a saved model, which takes hidden vectors for its rows."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np

from jslide.data.schema import Schema
from jslide.errors import DataError
from jslide.ops.processes import to_host
from jslide.saved.parts import Part, Saved, counts_part, scaling_part


def as_model(head: Part, label_names: Sequence[str] | None) -> Saved:
    """Its encoder is the identity, so whatever reads a model needs no case for it."""
    labels, width = head.config["labels"], head.config["width"]
    names = None if label_names is None else list(map(str, label_names))
    if names is not None and not len(names) == len(set(names)) == labels:
        raise DataError(
            f"label_names must be {labels} distinct names; got {len(set(names))} in {len(names)}."
        )
    config = {"features": width, "hidden": [width], "activation": "linear"}
    arrays = {"input_table": np.eye(width, dtype=np.float32), "bias_0": np.zeros(width, np.float32)}
    weights = jax.tree.map(lambda array: to_host(array)[:labels], head.arrays)
    parts = [Part("sparse_encoder", config, arrays), Part(head.kind, head.config, weights)]
    parts += [scaling_part(1.0, normalize=False), counts_part(np.zeros(labels), 0)]
    return Saved(parts, Schema(width, labels, names), {})
