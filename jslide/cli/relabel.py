"""The relabel command: a copy of a model with other labels."""

from __future__ import annotations

import argparse
import logging
from collections import Counter

from jslide.cli.jax_setup import prepare_jax
from jslide.cli.output import check_model_folder
from jslide.data.label_lists import read_label_list, read_renames
from jslide.data.schema import Schema
from jslide.errors import DataError, counted
from jslide.inference.model import from_saved
from jslide.io.label_texts import read_label_texts
from jslide.saved.folder import read_model

logger = logging.getLogger("jslide")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m jslide.relabel",
        description="Write a copy of a model with labels added, removed, renamed or merged.",
    )
    add = parser.add_argument
    add("model", metavar="MODEL_DIR", help="the --out folder of a training run")
    add("out", metavar="OUT_DIR", help="the folder for the new model")
    add("--add", metavar="FILE", help="new labels and their text: a table, as for --label-text")
    add("--remove", metavar="FILE", help="one label a line")
    add("--rename", metavar="FILE", help="'old,new' a line. Labels that end with one name are merged")
    add("--overwrite", action="store_true", help="replace a model that is in OUT_DIR")
    arguments = parser.parse_args(argv)
    if not (paths := [path for path in (arguments.add, arguments.remove, arguments.rename) if path]):
        parser.error("give at least one of --add, --remove and --rename.")
    if paths.count("-") > 1:
        parser.error("only one of the files can be standard input.")
    check_model_folder(arguments.out, arguments.overwrite)
    schema = (saved := read_model(arguments.model)).schema
    removed, faults = read_label_list(arguments.remove, schema) if arguments.remove else ([], [])
    if faults:
        raise faults[0]
    renamed = read_renames(arguments.rename, schema) if arguments.rename else {}
    added = _read_added(arguments.add, schema) if arguments.add else {}
    for path, labels in ((arguments.remove, removed), (arguments.rename, renamed)):
        if path and not labels:
            logger.warning(f"{path} has no labels, and so changes nothing.")
    if added and saved.part("transformer"):
        prepare_jax()
    model = from_saved(saved).relabel(added, removed, renamed)
    model.save(arguments.out, arguments.overwrite)
    merged = schema.labels + len(added) - len(set(removed)) - model.schema.labels
    logger.info(
        f"Saved a model of {counted(model.schema.labels, 'label')} in {arguments.out}: {len(added):,} added, "
        f"{len(set(removed)):,} removed, {len(renamed):,} renamed, and {merged:,} fewer by merging."
    )


def _read_added(path: str, schema: Schema) -> dict[str, str]:
    names, texts, source = read_label_texts(path, schema.options)
    if names is None:
        raise DataError("it names no labels. Give a table with the columns label and text.", source)
    if not any(name.startswith("<") for name in schema.label_ids):  # the brackets round a URI mark it
        names = [name[1:-1] if name[:1] + name[-1:] == "<>" else name for name in names]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"the label {repeated[0]!r} is given twice. Join its texts in one row.", source)
    return dict(zip(names, texts, strict=True))
