"""The relabel command: a copy of a model with other labels."""

from __future__ import annotations

import argparse
import logging
from pathlib import Path

from jslide.cli.arguments import Parser
from jslide.cli.jax_setup import prepare_jax
from jslide.data.label_lists import read_label_list, read_renames
from jslide.data.sources import read_labelled
from jslide.errors import DataError, counted
from jslide.io.label_texts import LabelTexts, read_label_texts
from jslide.model.model import Model, load
from jslide.storage.run_folder import derived_model

logger = logging.getLogger("jslide")


def main(argv: list[str] | None = None) -> None:
    parser = Parser("relabel", "Write a copy of a model with labels added, removed, renamed or merged.")
    add = parser.add_argument
    add("model", metavar="MODEL_DIR", help="the --out folder of a training run")
    add("out", metavar="OUT_DIR", help="the folder for the new model")
    add("--add", metavar="FILE", help="new labels and their text: a table, as for --label-text")
    add("--remove", metavar="FILE", help="one label a line")
    add("--rename", metavar="FILE", help="'old,new' a line. Labels that end with one name are merged")
    add("--valid", metavar="FILE", help="rows with the new labels, to calibrate the new model on")
    add("--overwrite", action="store_true", help="replace a model that is in OUT_DIR")
    arguments = parser.parse_args(argv)
    if not (
        paths := [
            path for path in (arguments.add, arguments.remove, arguments.rename, arguments.valid) if path
        ]
    ):
        parser.error("give at least one of --add, --remove, --rename and --valid.")
    if paths.count("-") > 1:
        parser.error("only one of the files can be standard input.")
    with derived_model(Path(arguments.out), Path(arguments.model), arguments.overwrite):
        _relabel(arguments)


def _relabel(arguments: argparse.Namespace) -> None:
    schema = (old := load(arguments.model)).schema
    removed, failures = read_label_list(arguments.remove, schema) if arguments.remove else ([], [])
    if failures:
        raise failures[0]
    renamed = read_renames(arguments.rename, schema) if arguments.rename else {}
    added = _read_added(arguments.add, old) if arguments.add else None
    for path, labels in ((arguments.remove, removed), (arguments.rename, renamed)):
        if path and not labels:
            logger.warning(f"{path} has no labels, and so changes nothing.")
    if (added or arguments.valid) and old.needs_jax():
        prepare_jax()
    model = old.relabel(added, removed, renamed) if added or removed or renamed else old
    if arguments.valid:
        valid = read_labelled(arguments.valid, model.schema)
        model = model.calibrate(valid.unlabelled, valid.labels)
    elif old.is_calibrated and not model.is_calibrated:
        logger.warning(
            "The new model is not calibrated, and refuses --precision. To calibrate it, add --valid FILE."
        )
    model.save(arguments.out, arguments.overwrite)
    count = len(added.in_use()) if added else 0
    merged = schema.labels + count - len(set(removed)) - model.schema.labels
    logger.info(
        f"Saved a model of {counted(model.schema.labels, 'label')} in {arguments.out}: {count:,} added, "
        f"{len(set(removed)):,} removed, {len(renamed):,} renamed, and {merged:,} fewer by merging."
    )


def _read_added(path: str, model: Model) -> LabelTexts:
    schema = model.schema
    languages = schema.vocabulary.languages if schema.vocabulary else ()
    given = read_label_texts(path, schema.options.encoding, languages, model.settings.get("path_separator"))
    if given.names is None:
        raise DataError("it names no labels. Give a table with the columns label and text.", given.source)
    return given.spelled_as(schema.label_ids)
