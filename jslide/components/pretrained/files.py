"""Pretrained text encoders, read from Hugging Face's format and written back. No code or pickle is loaded."""

from __future__ import annotations

import json
import os
import posixpath
import re
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jslide.components.pretrained.bert_weights import read_weights, write_weights
from jslide.components.pretrained.hub import ModelFiles, find_files, import_extra, load_tokenizer
from jslide.errors import ConfigError, InputError, ModelError
from jslide.io.atomic import claimed, replacing

_CLASSES = {
    "bert": "BertModel",
    "distilbert": "DistilBertModel",
    "roberta": "RobertaModel",
    "xlm-roberta": "XLMRobertaModel",
    "mpnet": "MPNetModel",
    "modernbert": "ModernBertModel",
}
# Ours, BERT's, and DistilBERT's.
_SIZES = {
    "vocabulary": ("vocab_size", "vocab_size"),
    "width": ("hidden_size", "dim"),
    "inner_width": ("intermediate_size", "hidden_dim"),
    "layers": ("num_hidden_layers", "n_layers"),
    "heads": ("num_attention_heads", "n_heads"),
    "positions": ("max_position_embeddings", "max_position_embeddings"),
}
_ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "relu": "relu"}
_POOLING_FLAGS = {
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
}
_KEPT_FILES = ("config.json", "tokenizer_config.json", "special_tokens_map.json")
_MOST_ONNX_BYTES = 2e9  # in one file
_MPNET_BUCKETS = 32  # transformers uses so many, whatever the config says


class Pretrained(NamedTuple):
    """A text encoder, on the host.

    Attributes:
        config: What JSON holds. The network: the name of its architecture, the fields of `Architecture`, and
            normalize. Its texts: query_prefix, label_prefix and lower_case. And files: the original JSON that
            an export needs.
        weights: As `jslide.components.pretrained.bert_weights` lays them out.
        tokenizer: The text of its tokenizer.json.
    """

    config: dict[str, Any]
    weights: dict[str, np.ndarray]
    tokenizer: str


def check_pretrained(name_or_folder: str | os.PathLike[str]) -> dict[str, Any]:
    """The `config` that `read_pretrained` would give, or its error, from the small files alone."""
    return _inspect(name_or_folder).config


def read_pretrained(name_or_folder: str | os.PathLike[str]) -> Pretrained:
    """Reads a model from a folder or by its name on Hugging Face."""
    files, config, tokenizer_file, weight_files = _inspect(name_or_folder)
    path = files.path(tokenizer_file)
    try:
        tokenizer = path.read_text(encoding="utf-8")
        tokens = max(load_tokenizer(tokenizer).get_vocab().values()) + 1  # its own count may have repeats
    except Exception as error:  # before release 1.0, `tokenizers` raises a bare Exception
        raise files.damaged(tokenizer_file, error) from None
    if tokens > config["vocabulary"]:
        raise files.damaged(tokenizer_file, f"it has {tokens} tokens, and the model {config['vocabulary']}")
    return Pretrained(config, read_weights(files, weight_files, config), tokenizer)


def write_sentence_transformer(
    folder: str | os.PathLike[str], pretrained: Pretrained, graph: Any = None
) -> None:
    """Writes a model that sentence-transformers loads, whole or not at all, into a new or empty folder.

    An ONNX `graph` goes beside it.
    """
    target = Path(folder).resolve()
    try:
        if target.exists() and (target.is_file() or any(target.iterdir())):
            raise ModelError(f"{folder} exists, and is no empty folder. Remove it, or choose another.")
        with claimed(target, is_folder=False), replacing(target) as partial:
            (partial / "1_Pooling").mkdir(parents=True)
            for name, content in _exported_json(pretrained.config).items():
                (partial / name).write_text(json.dumps(content, indent=2) + "\n")
            (partial / "tokenizer.json").write_text(pretrained.tokenizer, encoding="utf-8")
            write_weights(partial / "model.safetensors", pretrained.weights, pretrained.config)
            if graph is not None:
                is_large = sum(array.nbytes for array in pretrained.weights.values()) > _MOST_ONNX_BYTES
                import_extra("onnx").save(
                    graph, partial / "model.onnx", save_as_external_data=is_large, location="model.onnx.data"
                )
    except OSError as error:
        raise ModelError(
            f"cannot write the encoder to {folder} ({error.strerror}). Make room, or choose another folder."
        ) from None


class _Inspected(NamedTuple):
    files: ModelFiles
    config: dict[str, Any]
    tokenizer_file: str
    weight_files: list[str]


def _inspect(name_or_folder: str | os.PathLike[str]) -> _Inspected:
    for package in ("tokenizers", "safetensors"):  # before anything is downloaded
        import_extra(package)
    files = find_files(name_or_folder)
    try:
        home, pooling_home, normalize = _modules(files)
        config: dict[str, Any] = _network(files, files.read_json(f"{home}config.json")) | _prefixes(files)
        options = files.read_json(f"{home}sentence_bert_config.json", {})
        kept = {name: files.read_json(home + name) for name in _KEPT_FILES if files.has(home + name)}
        room = config["positions"] - config["position_offset"]
        own = options.get("max_seq_length") or kept.get("tokenizer_config.json", {}).get("model_max_length")
        config |= {
            "pooling": "mean" if pooling_home is None else _pooling(files, pooling_home, config),
            "normalize": normalize,
            "max_tokens": int(min(own or room, room)),
            "lower_case": bool(options.get("do_lower_case")),
            "files": kept,
        }
        return _Inspected(files, config, _tokenizer_file(files, home), _weight_files(files, home))
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise files.damaged("the settings", repr(error)) from None


def _refuse(files: ModelFiles, cause: str, supported: str) -> NoReturn:
    raise ConfigError(
        f"the encoder {files.model} {cause}, but jslide runs only {supported}. "
        "Choose another, such as sentence-transformers/all-MiniLM-L6-v2."
    )


def _modules(files: ModelFiles) -> tuple[str, str | None, bool]:
    """The subfolders of the network and of any pooling, and whether the vectors are then normalised."""
    if not (modules := files.read_json("modules.json", [])):
        return "", None, False
    types = [module["type"] for module in modules]
    kinds = [name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name for name in types]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        _refuse(files, f"has the modules {', '.join(kinds)}", "Transformer, Pooling and Normalize")
    return posixpath.join(modules[0]["path"], ""), posixpath.join(modules[1]["path"], ""), len(kinds) == 3


def _network(files: ModelFiles, given: dict[str, Any]) -> dict[str, Any]:
    if (architecture := given.get("model_type")) not in _CLASSES:
        supported = "BERT, DistilBERT, RoBERTa, XLM-R, MPNet and ModernBERT"
        _refuse(files, f"has the architecture {architecture}", supported)
    if given.get("is_decoder"):
        _refuse(files, "is set up as a decoder", "encoders")
    key = {"distilbert": "activation", "modernbert": "hidden_activation"}.get(architecture, "hidden_act")
    if (activation := given.get(key, "gelu")) not in _ACTIVATIONS:
        _refuse(files, f"has the activation {activation}", ", ".join(_ACTIVATIONS))
    distilled = architecture == "distilbert"
    network = {
        "architecture": architecture,
        **{name: int(given[keys[distilled]]) for name, keys in _SIZES.items()},
        "position_offset": given.get("pad_token_id", 1) + 1 if "roberta" in architecture else 0,
        "token_types": 0 if distilled else given.get("type_vocab_size", 2),
        "activation": _ACTIVATIONS[activation],
        "norm_eps": given.get("layer_norm_eps", 1e-12),
    }
    if architecture == "modernbert":
        return network | _modernbert(files, given)
    if (positions := given.get("position_embedding_type", "absolute")) != "absolute":
        _refuse(files, f"has {positions} positions", "absolute ones")
    if architecture == "mpnet":
        return network | {"position_offset": 2, "token_types": 0, "distance_buckets": _MPNET_BUCKETS}
    return network


def _modernbert(files: ModelFiles, given: dict[str, Any]) -> dict[str, Any]:
    """Release 5 of transformers writes layer_types and rope_parameters in place of the other keys."""
    if biases := [key for key in ("attention_bias", "mlp_bias", "norm_bias") if given.get(key)]:
        _refuse(files, f"has {biases[0]}", "a ModernBERT with no biases")
    ropes = {
        "full_attention": {"rope_theta": given.get("global_rope_theta", 160_000)},
        "sliding_attention": {"rope_theta": given.get("local_rope_theta", 10_000)},
    } | (given.get("rope_parameters") or {})
    is_scaled = any(rope.get("rope_type", "default") != "default" for rope in ropes.values())
    if is_scaled or given.get("rope_scaling"):
        _refuse(files, "scales its rotary positions", "plain ones")
    period, window = given.get("global_attn_every_n_layers", 3), given.get("local_attention", 128) // 2
    kinds = given.get("layer_types") or [
        "sliding_attention" if n % period else "full_attention" for n in range(given["num_hidden_layers"])
    ]
    return {
        "token_types": 0,
        "norm_eps": given.get("norm_eps", 1e-5),
        "rope_thetas": [float(ropes[kind]["rope_theta"]) for kind in kinds],
        "windows": [window if kind == "sliding_attention" else 0 for kind in kinds],
    }


def _prefixes(files: ModelFiles) -> dict[str, str]:
    given = files.read_json("config_sentence_transformers.json", {})
    prompts = given.get("prompts") or {}

    def first(*names: str) -> str:
        return next(filter(None, map(prompts.get, (*names, given.get("default_prompt_name")))), "")

    query, label = first("query"), first("document", "passage", "corpus")
    if not (query or label) and is_e5(files.model):
        query, label = "query: ", "passage: "
    return {"query_prefix": query, "label_prefix": label}


def is_e5(name_or_folder: str) -> bool:
    """That family was trained with prefixes which only its model cards state. Instruct models differ."""
    return bool(re.search(r"(?i)(?<![a-z0-9])e5[-_](small|base|large)(?![-_]instruct)", name_or_folder))


def _pooling(files: ModelFiles, home: str, config: dict[str, Any]) -> str:
    given = files.read_json(f"{home}config.json")
    flags = [_POOLING_FLAGS.get(key, key) for key in given if key.startswith("pooling_mode_") and given[key]]
    modes = given.get("pooling_mode") or flags or "mean"  # older releases write a flag for each mode
    if (mode := modes if isinstance(modes, str) else " and ".join(modes)) not in _POOLING_FLAGS.values():
        _refuse(files, f"pools by {mode}", "one of mean, cls and max")
    if not given.get("include_prompt", True) and (config["query_prefix"] or config["label_prefix"]):
        _refuse(files, "leaves its prompt out of the pooling", "pooling over all tokens")
    return mode


def _tokenizer_file(files: ModelFiles, home: str) -> str:
    if not files.has(name := f"{home}tokenizer.json"):
        raise ModelError(
            f"the encoder {files.model} has no tokenizer.json. Save its tokenizer again with transformers' "
            "AutoTokenizer, which writes one, and give that folder."
        )
    return name


def _weight_files(files: ModelFiles, home: str) -> list[str]:
    if files.has(whole := f"{home}model.safetensors"):
        return [whole]
    if files.has(index := f"{whole}.index.json"):
        return sorted({home + name for name in files.read_json(index)["weight_map"].values()})
    raise ModelError(
        f"the encoder {files.model} has no model.safetensors, and jslide reads no pickle, as one can run "
        "code. If you trust the model, save it again with transformers' save_pretrained and give that folder."
    )


def _exported_json(config: dict[str, Any]) -> dict[str, Any]:
    """In the older spelling of sentence-transformers, which its new releases read too."""
    kept = {name: config["files"][name] for name in _KEPT_FILES if name in config["files"]}
    network = {
        "architectures": [_CLASSES[config["architecture"]]],
        "dtype": "float32",
        "torch_dtype": "float32",
    }
    options = {"max_seq_length": config["max_tokens"], "do_lower_case": config["lower_case"]}
    if config["architecture"] not in ("distilbert", "modernbert"):  # or loading warns of an unused layer
        options["model_args"] = {"add_pooling_layer": False}
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    return kept | {
        "config.json": kept["config.json"] | network,
        "sentence_bert_config.json": options,
        "config_sentence_transformers.json": {
            "prompts": {"query": config["query_prefix"], "document": config["label_prefix"]}
        },
        "modules.json": [
            {"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for place, (kind, path) in enumerate(modules if config["normalize"] else modules[:2])
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": config["width"]}
        | {flag: mode == config["pooling"] for flag, mode in _POOLING_FLAGS.items()},
    }
