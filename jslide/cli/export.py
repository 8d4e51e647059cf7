"""The export command: the label vectors, for an outside index; the tuned encoder; or a compact model."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
import logging
import os
from pathlib import Path

from jslide.cli.arguments import Parser
from jslide.cli.jax_setup import prepare_jax
from jslide.components.pretrained.bert_weights import in_floats
from jslide.components.pretrained.encoder import PretrainedEncoder
from jslide.components.pretrained.files import write_sentence_transformer
from jslide.components.pretrained.forward import Architecture
from jslide.components.pretrained.graph import build_graph
from jslide.data.sources import read_labelled
from jslide.errors import InputError
from jslide.io.atomic import write_file
from jslide.model.evaluation import evaluate
from jslide.model.model import load
from jslide.storage.array_files import header
from jslide.storage.folder import model_bytes
from jslide.storage.run_folder import derived_model

logger = logging.getLogger("jslide")

_CHUNK_VALUES = 1 << 22
_REPORTED = ("p@1", "p@5", "ndcg@5", "ece@5")


def main(argv: list[str] | None = None) -> None:
    parser = Parser(
        "export",
        "Write a float32 row for each label id. Its inner product with a row of model.encode(X) "
        "is that label's logit: the network's own score, before any reranker. "
        "Label names, if the model has them, go to OUT.names.json in the same order.",
    )
    parser.add_argument("model", metavar="MODEL_DIR", help="the --out folder of a training run")
    parser.add_argument(
        "out", metavar="OUT", type=Path, help="a .npy file; or with --encoder or --compact a folder"
    )
    instead = parser.add_mutually_exclusive_group().add_argument
    instead(
        "--encoder", action="store_true", help="write the tuned encoder instead, for sentence-transformers"
    )
    instead(
        "--compact",
        action="store_true",
        help="write a model with 8-bit weights instead, and print its size as JSON",
    )
    parser.add_argument(
        "--test", metavar="FILE", help="with --compact: labelled rows, to score both models on"
    )
    parser.add_argument("--onnx", action="store_true", help="with --encoder: add model.onnx, for any runtime")
    parser.add_argument("--overwrite", action="store_true", help="replace files that exist")
    arguments = parser.parse_args(argv)
    if arguments.test and not arguments.compact:
        parser.error("--test goes with --compact. To score a model, use python -m jslide.evaluate.")
    if arguments.onnx and not arguments.encoder:
        parser.error("--onnx goes with --encoder.")
    export = (
        _export_compact if arguments.compact else _export_encoder if arguments.encoder else _export_vectors
    )
    export(arguments)


def _export_compact(arguments: argparse.Namespace) -> None:
    model, out = load(arguments.model), arguments.out
    if out.exists() and out.samefile(arguments.model):
        raise InputError(
            f"{out} is the model itself, which cannot be restored from its compact form. Name another."
        )
    with derived_model(out, Path(arguments.model), arguments.overwrite):
        data = read_labelled(arguments.test, model.schema) if arguments.test else None
        components = {kind: each.compact() for kind, each in model.components.items()}
        dataclasses.replace(model, components=components).save(out, arguments.overwrite)
    logger.info(f"Saved the compact model in {out}.")
    folders = {"before": arguments.model, "after": out}
    report = {name: {"megabytes": round(model_bytes(folder) / 1e6, 3)} for name, folder in folders.items()}
    if data:
        if model.needs_jax():
            prepare_jax()
        for name, folder in folders.items():
            scores = evaluate(load(folder), data)
            report[name] |= {key: scores[key] for key in _REPORTED}
        report["change"] = {key: round(report["after"][key] - report["before"][key], 4) for key in _REPORTED}
    print(json.dumps(report))


def _export_encoder(arguments: argparse.Namespace) -> None:
    if not isinstance(encoder := load(arguments.model).components.get("pretrained"), PretrainedEncoder):
        raise InputError(f"{arguments.model} has no pretrained encoder. Train one with --set encoder=NAME.")
    if arguments.overwrite:
        raise InputError("--encoder replaces no folder. Leave --overwrite out, and name a new one.")
    shape, weights = Architecture.of(encoder.config), in_floats(encoder.weights)
    graph = build_graph(shape, weights, encoder.words) if arguments.onnx else None
    write_sentence_transformer(arguments.out, encoder.pretrained(), graph)
    logger.info(f"Wrote the encoder to {arguments.out}")


def _export_vectors(arguments: argparse.Namespace) -> None:
    out = arguments.out
    if out.suffix != ".npy" or out.is_dir():
        raise InputError(f"{out} must name a file that ends in .npy, such as labels.npy.")
    model = load(arguments.model)
    names, names_path = model.schema.label_names, out.with_suffix(".names.json")
    for path in (out, names_path):
        if os.path.lexists(path) and not arguments.overwrite:
            raise InputError(f"{path} exists. Choose another name, or pass --overwrite.")

    labels, width = model.schema.labels, model.label_vectors(0, 0).shape[1]
    step = max(_CHUNK_VALUES // width, 1)
    chunks = (model.label_vectors(at, at + step).astype("<f4").tobytes() for at in range(0, labels, step))
    listed = None if names is None else json.dumps(list(names), indent=0).encode()
    write_file(out, itertools.chain([header("float32", (labels, width))], chunks), {names_path: listed})
    logger.info(f"Wrote {labels:,} vectors of width {width} to {out}")
    if names is not None:
        logger.info(f"Wrote their names to {names_path}")
