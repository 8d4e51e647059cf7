"""The weights of a BERT-like model, between a checkpoint's names and ours.

Ours are float32. Kernels are [inputs, outputs], the layers' arrays are stacked on a first axis, and queries,
keys and values lie side by side.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jslide.components.pretrained.hub import ModelFiles, import_extra

_EMBEDDINGS = {
    "words": "embeddings.word_embeddings.weight",
    "positions": "embeddings.position_embeddings.weight",
    "token_types": "embeddings.token_type_embeddings.weight",
    "input_norm_scale": "embeddings.LayerNorm.weight",
    "input_norm_bias": "embeddings.LayerNorm.bias",
}
# The modules of a layer: ours, BERT's, and DistilBERT's.
_MODULES = {
    "qkv": (
        "attention.self.query attention.self.key attention.self.value",
        "attention.q_lin attention.k_lin attention.v_lin",
    ),
    "attention": ("attention.output.dense", "attention.out_lin"),
    "attention_norm": ("attention.output.LayerNorm", "sa_layer_norm"),
    "up": ("intermediate.dense", "ffn.lin1"),
    "down": ("output.dense", "ffn.lin2"),
    "output_norm": ("output.LayerNorm", "output_layer_norm"),
}
_TASK_PREFIX = re.compile(r"^(bert|distilbert|roberta)\.")


def embedding_shapes(width: int, positions: int, token_types: int) -> dict[str, tuple[int, ...]]:
    """Of the arrays before the first layer, but for the words'."""
    shapes = {"positions": (positions, width), "input_norm_scale": (width,), "input_norm_bias": (width,)}
    return shapes | ({"token_types": (token_types, width)} if token_types else {})


def layer_shapes(width: int, inner_width: int, layers: int) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for name, inputs, outputs in (
        ("qkv", width, 3 * width),
        ("attention", width, width),
        ("up", width, inner_width),
        ("down", inner_width, width),
    ):
        shapes |= {f"{name}_kernel": (layers, inputs, outputs), f"{name}_bias": (layers, outputs)}
    for name in ("attention_norm", "output_norm"):
        shapes |= {f"{name}_scale": (layers, width), f"{name}_bias": (layers, width)}
    return shapes


def weight_shapes(config: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return (
        {"words": (config["vocabulary"], config["width"])}
        | embedding_shapes(config["width"], config["positions"], config["token_types"])
        | layer_shapes(config["width"], config["inner_width"], config["layers"])
    )


def read_weights(files: ModelFiles, names: list[str], config: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """From these safetensors files. A task's head is left unread."""
    import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16)

    safetensors, paths = import_extra("safetensors"), [files.path(name) for name in names]
    weights = {name: np.empty(shape, np.float32) for name, shape in weight_shapes(config).items()}
    try:
        with contextlib.ExitStack() as stack:
            opened = [stack.enter_context(safetensors.safe_open(path, "numpy")) for path in paths]
            stored = {_plain_name(key): (file, key) for file in opened for key in file.keys()}  # noqa: SIM118
            for name, view in _views(weights, config):
                if name not in stored:
                    raise ValueError(f"{name} is missing")
                file, key = stored[name]
                array = file.get_tensor(key)
                if array.shape != view.shape or "float" not in array.dtype.name:
                    raise ValueError(f"{name} is {array.dtype} {array.shape}, not float {view.shape}")
                view[...] = array
    except (OSError, ValueError, TypeError, AttributeError, safetensors.SafetensorError) as error:
        raise files.damaged("the weights", error) from None
    return weights


def write_weights(path: Path, weights: Mapping[str, np.ndarray], config: Mapping[str, Any]) -> None:
    arrays = {name: np.ascontiguousarray(view) for name, view in _views(weights, config)}
    # The library's own writer would hide a full disk's OSError, and may make a file that others cannot read.
    path.write_bytes(import_extra("safetensors.numpy").save(arrays, {"format": "pt"}))


def _plain_name(key: str) -> str:
    return _TASK_PREFIX.sub("", key).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _views(weights: Mapping[str, np.ndarray], config: Mapping[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    """Each array of a checkpoint, as a view of ours."""
    distilled = config["architecture"] == "distilbert"
    for name, stacked in weights.items():
        if name in _EMBEDDINGS:
            yield _EMBEDDINGS[name], stacked
            continue
        module, _, role = name.rpartition("_")
        theirs, ending = _MODULES[module][distilled].split(), "bias" if role == "bias" else "weight"
        for layer, array in enumerate(stacked):
            for part, view in zip(theirs, np.split(array.T, len(theirs)), strict=True):
                yield f"{'transformer' if distilled else 'encoder'}.layer.{layer}.{part}.{ending}", view
