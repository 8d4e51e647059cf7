"""Models of release 0.2, as trees of format 3 that give the same scores.

Their model.json has a list of "parts", each with a kind, a config and arrays, which are in KIND_NAME.npy.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jslide.data.schema import Schema
from jslide.io.matrices import column_lengths, in_blocks, make_csr, row_sizes
from jslide.storage.trees import Saved, Tree, node

_INDEX = ("weights", "order", "lengths", "offsets", "shares")
_NETWORK_LABELS = 32


@dataclass
class Part:
    kind: str
    config: dict[str, Any]
    arrays: dict[str, Any]


@dataclass
class ByteTable:
    """A table of a compact model. Row 0 of `codes` is zeros."""

    codes: np.ndarray
    scales: np.ndarray
    places: np.ndarray  # as stored pickles name it


@dataclass
class Deflated:
    """A vector of a compact model: the first bytes of all values, then the second, and so on, compressed."""

    data: np.ndarray
    type: str
    size: int
    is_steps: bool  # it holds each integer less the one before

    def expanded(self) -> np.ndarray:
        dtype = np.dtype(self.type).newbyteorder("<")
        planes = np.frombuffer(zlib.decompress(self.data.data), np.uint8).reshape(dtype.itemsize, self.size)
        values = np.ascontiguousarray(planes.T).view(dtype)[:, 0]
        return values.cumsum(dtype=dtype) if self.is_steps else values


def read_parts(described: Sequence[Mapping[str, Any]], files: Mapping[str, np.ndarray]) -> list[Part]:
    parts = []
    for each in described:
        arrays: dict[str, Any] = {name: files[f"{each['kind']}_{name}"] for name in each["arrays"]}
        for name, facts in each["config"].get("packed", {}).items():
            if facts["kind"] == "byte_table":
                arrays[name] = ByteTable(
                    *(arrays.pop(f"{name}_{key}") for key in ("codes", "scales", "places"))
                )
            else:
                arrays[name] = Deflated(
                    arrays.pop(f"{name}_data"), facts["type"], facts["size"], facts["is_steps"]
                )
        parts.append(Part(each["kind"], each["config"], arrays))
    return parts


def to_saved(listed: Sequence[Part], schema: Schema, settings: Mapping[str, Any]) -> Saved:
    parts = {
        part.kind: Part(
            part.kind,
            part.config,
            {name: a.expanded() if isinstance(a, Deflated) else a for name, a in part.arrays.items()},
        )
        for part in listed
    }
    counts, components = parts["label_counts"], {}
    if "sparse_encoder" in parts:
        components["network"] = _network(parts)
    if "transformer" in parts:
        components["pretrained"] = _pretrained(parts)
    if "label_text" in parts:
        components["label_text"], components["text_neighbours"] = _label_text(parts["label_text"], schema)
    if "vote" in parts:
        components["neighbours"] = _neighbours(parts["vote"].arrays, parts.get("row_vectors"))
    if rows := parts.get("text_rows"):
        labels = _lists(rows.arrays["offsets"], rows.arrays["labels"])
        components["encoder_neighbours"] = node("EncoderNeighbours", rows=_label_table(rows), labels=labels)
    has_subwords = bool(schema.featurizer and schema.featurizer.subwords)
    kinds = (kind for kind in ("ranker", "ranker_without_neighbours") if kind in parts)
    model = {
        "components": components,
        "rerankers": [_reranker(parts[kind], has_subwords) for kind in kinds],
        "label_counts": counts.arrays["label_counts"],
        "training_rows": counts.config["training_rows"],
        "most_labels": counts.config.get("most_labels", 0),
        "sources": parts["sources"].config if "sources" in parts else {},
    }
    return Saved(model, schema, dict(settings))


def signal_names(groups: Sequence[str], has_subwords: bool) -> list[str]:
    """Of the columns that a reranker of this format reads, in their order."""
    matches = ["size", "cosine", "share", *["subword_cosine", "subword_share"] * has_subwords]
    columns = {
        "label_counts": ("network", ["rows", "unseen"]),
        "neighbours": ("neighbours", ["by_rank", "by_network", "nearest", "cue", "closeness", "labels"]),
        "label_text": ("label_text", matches),
        "encoder": ("pretrained", ["logit", "log_softmax", "rows"]),
        "encoder_neighbours": ("encoder_neighbours", ["by_rank", "by_cosine", "nearest", "closeness"]),
    }
    return ["logit", *(f"{columns[group][0]}.{name}" for group in groups for name in columns[group][1])]


def _lists(offsets: np.ndarray, ids: np.ndarray, values: np.ndarray | None = None) -> Tree:
    return node(
        "Lists", offsets=offsets, ids=ids, values=values, capacity=int(np.diff(offsets).max(initial=1))
    )


def _table(array: np.ndarray | ByteTable) -> Tree:
    if isinstance(array, ByteTable):
        return node("Table", codes=array.codes, scales=array.scales, slots=array.places)
    return node("Table", codes=array)


def _label_table(head: Part) -> Tree:
    codes, scales, scale = head.arrays["label_table"], None, head.config["scale"]
    if isinstance(table := codes, ByteTable):
        # A slice stays mapped.
        rows = slice(1, None) if len(table.codes) > len(table.places) else table.places
        codes, scales = table.codes[rows], table.scales[rows]
    factors = np.ones(len(codes), np.float32) if scales is None else scales
    if scale is not None:
        squares = np.einsum("nd,nd->n", codes, codes, dtype=np.float32, casting="unsafe")
        factors = factors * np.float32(scale) / np.sqrt(squares * np.square(factors) + np.float32(1e-12))
    bias = head.arrays["label_bias"].astype(np.float32) if "label_bias" in head.arrays else None
    return node(
        "LabelTable",
        vectors=node("Table", codes=codes, scales=scales),
        factors=factors,
        count=len(codes),
        bias=bias,
        scale=scale,
    )


def _network(parts: Mapping[str, Part]) -> Tree:
    encoder, scaling, index = parts["sparse_encoder"], parts["input_scaling"].config, None
    layers = range(len(encoder.config["hidden"]))
    if buckets := parts.get("label_buckets"):
        members, origins = in_blocks(buckets.arrays["labels"], buckets.arrays["offsets"], 64)
        means, shifts = buckets.arrays["means"][origins], buckets.arrays["shifts"][origins]
        index = node("Index", means=means, shifts=shifts, members=members)
    return node(
        "SparseNetwork",
        labels=_label_table(parts["head"]),
        counts=parts["label_counts"].arrays["label_counts"].astype(np.float32),
        index=index,
        proposals=_NETWORK_LABELS,
        inputs=_table(encoder.arrays["input_table"]),
        kernels=[np.asarray(encoder.arrays[f"kernel_{layer}"], np.float32) for layer in layers[1:]],
        biases=[np.asarray(encoder.arrays[f"bias_{layer}"], np.float32) for layer in layers],
        activation=encoder.config["activation"],
        value_power=scaling["power"],
        normalize=scaling["normalize"],
    )


def _pretrained(parts: Mapping[str, Part]) -> Tree:
    head, weights = parts.get("text_head") or parts["head"], dict(parts["transformer"].arrays)
    return node(
        "PretrainedEncoder",
        labels=_label_table(head),
        counts=head.arrays["label_counts"].astype(np.float32),
        config=parts["tokenizer"].config,
        words=_table(weights.pop("words")),
        weights=weights,
        tokenizer=parts["tokenizer"].arrays["json"],
    )


def _row_index(arrays: Mapping[str, np.ndarray]) -> Tree:
    return node(
        "RowIndex", positions=arrays["index_places"], **{name: arrays[f"index_{name}"] for name in _INDEX}
    )


def _label_text(part: Part, schema: Schema) -> tuple[Tree, Tree]:
    """That format proposed labels through an index like the neighbours'."""
    values, ids, offsets = (part.arrays[name] for name in ("values", "features", "offsets"))
    texts, featurizer = make_csr(values, ids, offsets, schema.features), schema.featurizer
    is_subword = featurizer.is_subword if featurizer else np.zeros(schema.features, bool)
    if len(row_sizes(texts)) != schema.labels or ids.max(initial=0) >= schema.features:
        raise ValueError("its label text does not fit its labels")
    shared = {"terms": _lists(offsets, ids, values), "is_subword": is_subword}
    has_subwords = bool(featurizer and featurizer.subwords)
    lengths = column_lengths(texts, is_subword, 1 + has_subwords)
    return (
        node("LabelText", **shared, lengths=lengths, postings=None),
        node("TextNeighbours", **shared, index=_row_index(part.arrays)),
    )


def _neighbours(arrays: Mapping[str, np.ndarray], vectors: Part | None) -> Tree:
    neighbours, postings, labels, *constants = arrays["vote_rule"].tolist()
    names = ("rank_offset", "damping", "sharing", "weight", "floor", "cue_weight", "focus")
    return node(
        "Neighbours",
        rule=node(
            "Rule",
            neighbours=int(neighbours),
            postings=int(postings),
            labels=int(labels),
            **dict(zip(names, constants, strict=False)),
        ),
        features=_lists(arrays["kept_feature_offsets"], arrays["kept_features"], arrays["kept_values"]),
        labels=_lists(arrays["kept_label_offsets"], arrays["kept_labels"]),
        index=_row_index(arrays),
        cues=_lists(arrays["cue_offsets"], arrays["cue_labels"], arrays["cue_values"]),
        **(vectors.arrays if vectors else {}),
    )


def _reranker(part: Part, has_subwords: bool) -> Tree:
    arrays = part.arrays
    curve = {name: arrays[f"curve_{name}"] for name in ("thresholds", "precisions", "recalls")}
    return node(
        "Reranker",
        signals=signal_names(part.config["signals"], has_subwords),
        means=arrays["means"],
        factors=arrays["factors"],
        kernels=[arrays[f"kernel_{layer}"] for layer in range(3)],
        biases=[arrays[f"bias_{layer}"] for layer in range(3)],
        direct=arrays["direct"],
        curve=node("Curve", **curve, lower_bounds=curve["precisions"]),
    )
