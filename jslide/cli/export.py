"""The export command: the label vectors, for an outside index; or the tuned encoder."""

from __future__ import annotations

import argparse
import itertools
import json
import logging
import os
from pathlib import Path

from jslide.cli.output import write_whole
from jslide.errors import InputError
from jslide.inference.model import from_saved
from jslide.io.pretrained import write_sentence_transformer
from jslide.saved.array_files import header
from jslide.saved.folder import read_model
from jslide.saved.transformer import pretrained_of

logger = logging.getLogger("jslide")

_CHUNK_VALUES = 1 << 22


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m jslide.export",
        description="Write a float32 row for each label id. Its inner product with a row of model.encode(X) "
        "is that label's logit: the network's own score, before any vote or ranker. "
        "Label names, if the model has them, go to OUT.names.json in the same order.",
    )
    parser.add_argument("model", metavar="MODEL_DIR", help="the --out folder of a training run")
    parser.add_argument("out", metavar="OUT", type=Path, help="a .npy file; or with --encoder a new folder")
    parser.add_argument(
        "--encoder", action="store_true", help="write the tuned encoder instead, for sentence-transformers"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace files that exist")
    arguments = parser.parse_args(argv)
    (_export_encoder if arguments.encoder else _export_vectors)(arguments)


def _export_encoder(arguments: argparse.Namespace) -> None:
    if not (saved := read_model(arguments.model)).part("transformer"):
        raise InputError(f"{arguments.model} has no pretrained encoder. Train one with --set encoder=NAME.")
    if arguments.overwrite:
        raise InputError("--encoder replaces no folder. Leave --overwrite out, and name a new one.")
    write_sentence_transformer(arguments.out, pretrained_of(saved))
    logger.info(f"Wrote the encoder to {arguments.out}")


def _export_vectors(arguments: argparse.Namespace) -> None:
    out = arguments.out
    if out.suffix != ".npy" or out.is_dir():
        raise InputError(f"{out} must name a file that ends in .npy, such as labels.npy.")
    saved = read_model(arguments.model)
    names, names_path = saved.schema.label_names, out.with_suffix(".names.json")
    for path in (out, names_path):
        if os.path.lexists(path) and not arguments.overwrite:
            raise InputError(f"{path} exists. Choose another name, or pass --overwrite.")

    model = from_saved(saved)
    labels, width = saved.schema.labels, model.label_vectors(0, 0).shape[1]
    step = max(_CHUNK_VALUES // width, 1)
    chunks = (model.label_vectors(at, at + step).astype("<f4").tobytes() for at in range(0, labels, step))
    if os.path.lexists(names_path):
        names_path.unlink()  # first, so that no other model's names stay beside these vectors
    write_whole(out, itertools.chain([header("float32", (labels, width))], chunks))
    logger.info(f"Wrote {labels:,} vectors of width {width} to {out}")
    if names is not None:
        write_whole(names_path, [json.dumps(list(names), indent=0).encode()])
        logger.info(f"Wrote their names to {names_path}")
