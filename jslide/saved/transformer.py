"""A pretrained encoder as parts of a model.

transformer  its weights; the config has the arguments of `Transformer`
tokenizer    "json", the bytes of its tokenizer.json; the config is that of the `Pretrained` it began as
text_head    a head whose "label_table" has the labels' vectors, and the "label_counts" that it learnt from
text_rows    a head whose "label_table" has the training rows' vectors, and their "labels" and "offsets"
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from jslide.data.tokens import Tokenizer
from jslide.errors import ConfigError
from jslide.io.pretrained import Pretrained
from jslide.saved.parts import Part, Saved

# What `Transformer` takes from a pretrained model's config.
_ARGUMENTS = (
    *("vocabulary", "width", "inner_width", "layers", "heads", "positions", "position_offset"),
    *("token_types", "activation", "norm_eps", "pooling", "max_tokens"),
)


def with_cut_off(pretrained: Pretrained, max_tokens: int) -> Pretrained:
    config = pretrained.config
    if max_tokens > (room := config["positions"] - config["position_offset"]):
        raise ConfigError(f"max_tokens is {max_tokens}, but this encoder has room for {room}. Lower it.")
    return pretrained._replace(config=config | {"max_tokens": max_tokens})


def transformer_part(pretrained: Pretrained) -> Part:
    config = {name: pretrained.config[name] for name in _ARGUMENTS}
    return Part("transformer", config, dict(pretrained.weights), {"words": config["vocabulary"]})


def tokenizer_part(pretrained: Pretrained) -> Part:
    return Part(
        "tokenizer", pretrained.config, {"json": np.frombuffer(pretrained.tokenizer.encode(), np.uint8)}
    )


def vectors_part(kind: str, vectors: np.ndarray, scale: float, **more: np.ndarray) -> Part:
    """A head, whose logits are `scale` times the cosines with `vectors`."""
    config = {"labels": len(vectors), "width": vectors.shape[1], "scale": scale, "use_bias": False}
    return Part(kind, config, {"label_table": vectors, **more})


def pretrained_of(saved: Saved) -> Pretrained:
    tokenizer, weights = saved.needed("tokenizer"), saved.needed("transformer").arrays
    return Pretrained(tokenizer.config, weights, tokenizer.arrays["json"].tobytes().decode())


def tokenizer_of(pretrained: Pretrained, side: str = "query") -> Tokenizer:
    """`side` is "query" for rows, or "label"."""
    config = pretrained.config
    return Tokenizer(
        pretrained.tokenizer, config["max_tokens"], config[f"{side}_prefix"], config["lower_case"]
    )


def encoder_alone(saved: Saved) -> Saved:
    """The model whose network is the pretrained encoder, with no other signal."""
    head = saved.part("text_head") or saved.needed("head")
    others = (part for part in saved.parts if part.kind in ("tokenizer", "label_counts", "sources"))
    return saved._replace(parts=[saved.needed("transformer"), replace(head, kind="head"), *others])
