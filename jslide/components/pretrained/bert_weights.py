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

from jslide.components.pretrained.forward import Architecture
from jslide.components.pretrained.hub import ModelFiles, import_extra

KERNEL_SCALES = "_kernel_scales"  # ends the name of the [layers, outputs] factors of a kernel in 8 bits

# A checkpoint's name for each of our modules. {n} is the layer's number.
_BERT = {
    "words": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "input_norm": "embeddings.LayerNorm",
    "qkv": " ".join(f"encoder.layer.{{n}}.attention.self.{part}" for part in ("query", "key", "value")),
    "attention": "encoder.layer.{n}.attention.output.dense",
    "attention_norm": "encoder.layer.{n}.attention.output.LayerNorm",
    "up": "encoder.layer.{n}.intermediate.dense",
    "down": "encoder.layer.{n}.output.dense",
    "output_norm": "encoder.layer.{n}.output.LayerNorm",
}
_UNLIKE_BERT = {
    "distilbert": {
        "qkv": " ".join(f"transformer.layer.{{n}}.attention.{part}_lin" for part in "qkv"),
        "attention": "transformer.layer.{n}.attention.out_lin",
        "attention_norm": "transformer.layer.{n}.sa_layer_norm",
        "up": "transformer.layer.{n}.ffn.lin1",
        "down": "transformer.layer.{n}.ffn.lin2",
        "output_norm": "transformer.layer.{n}.output_layer_norm",
    },
    "mpnet": {
        "distances": "encoder.relative_attention_bias",
        "qkv": " ".join(f"encoder.layer.{{n}}.attention.attn.{part}" for part in "qkv"),
        "attention": "encoder.layer.{n}.attention.attn.o",
        "attention_norm": "encoder.layer.{n}.attention.LayerNorm",
    },
    "modernbert": {
        "words": "embeddings.tok_embeddings",
        "input_norm": "embeddings.norm",
        "qkv": "layers.{n}.attn.Wqkv",
        "attention": "layers.{n}.attn.Wo",
        "attention_norm": "layers.{n}.mlp_norm",
        "up": "layers.{n}.mlp.Wi",
        "down": "layers.{n}.mlp.Wo",
        "output_norm": "{next_norm}",
    },
}
_TASK_PREFIX = re.compile(r"^(bert|distilbert|roberta|mpnet|model)\.")

Shapes = dict[str, tuple[int, ...]]


def embedding_shapes(shape: Architecture) -> Shapes:
    """Of the arrays before the first layer, but for the words'."""
    width = shape.width
    if shape.is_modern:
        return {"input_norm_scale": (width,)}
    shapes: Shapes = {
        "positions": (shape.positions, width),
        "input_norm_scale": (width,),
        "input_norm_bias": (width,),
        "token_types": (shape.token_types, width),
        "distances": (shape.distance_buckets, shape.heads),
    }
    return {name: sizes for name, sizes in shapes.items() if all(sizes)}


def layer_shapes(shape: Architecture) -> Shapes:
    width, layers, shapes = shape.width, shape.layers, Shapes()
    for name, inputs, outputs in (
        ("qkv", width, 3 * width),
        ("attention", width, width),
        ("up", width, shape.inner_width * (2 if shape.is_modern else 1)),
        ("down", shape.inner_width, width),
    ):
        shapes |= {f"{name}_kernel": (layers, inputs, outputs), f"{name}_bias": (layers, outputs)}
    for name in ("attention_norm", "output_norm"):
        shapes |= {f"{name}_scale": (layers, width), f"{name}_bias": (layers, width)}
    return {name: sizes for name, sizes in shapes.items() if not (shape.is_modern and name.endswith("_bias"))}


def weight_shapes(config: Mapping[str, Any]) -> Shapes:
    shape = Architecture.of(config)
    return {"words": (shape.vocabulary, shape.width)} | embedding_shapes(shape) | layer_shapes(shape)


def in_8_bits(weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """With each kernel rounded, by a scale for each of its outputs."""
    result = dict(weights)
    for name, kernel in weights.items():
        if name.endswith("_kernel") and kernel.dtype != np.int8:
            scales = np.abs(kernel).max(axis=1) / 127
            result[name] = np.rint(kernel / np.where(scales > 0, scales, 1)[:, None]).astype(np.int8)
            result[name.removesuffix("_kernel") + KERNEL_SCALES] = scales
    return result


def in_floats(weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    result = dict(weights)
    for name in weights:
        if name.endswith(KERNEL_SCALES):
            kernel = name.removesuffix(KERNEL_SCALES) + "_kernel"
            result[kernel] = weights[kernel] * result.pop(name)[:, None]
    return result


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
    names = _BERT | _UNLIKE_BERT.get(config["architecture"], {})
    for name, stacked in weights.items():
        module = re.sub("_(kernel|scale|bias)$", "", name)
        theirs, ending = names[module].split(), "bias" if name.endswith("_bias") else "weight"
        if "{" not in theirs[0]:
            yield f"{theirs[0]}.{ending}", stacked
            continue
        for n, array in enumerate(stacked):
            next_norm = f"layers.{n + 1}.attn_norm" if n + 1 < len(stacked) else "final_norm"
            for part, view in zip(theirs, np.split(array.T, len(theirs)), strict=True):
                yield f"{part.format(n=n, next_norm=next_norm)}.{ending}", view
