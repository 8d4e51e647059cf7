"""The export command: the label vectors, for an outside index."""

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
from jslide.saved.array_files import header
from jslide.saved.folder import read_model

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
    parser.add_argument("out", metavar="OUT.npy", type=Path)
    parser.add_argument("--overwrite", action="store_true", help="replace files that exist")
    arguments = parser.parse_args(argv)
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
