"""What the train and sweep commands share: their settings, and the checks that need no JAX."""

from __future__ import annotations

import argparse
import importlib.util
import os
from typing import Any

from jslide.cli.arguments import Parser
from jslide.config.files import RUN_MARK, opening_comment, parse_assignments, read_settings_file
from jslide.config.keys import KEYS, PATH_KEYS, Config
from jslide.data.sources import check_readable
from jslide.errors import ConfigError, DataError
from jslide.io.pairs import source_files
from jslide.io.streams import STDIN, check_file

_PATH_HELP = {
    "train": "labelled rows to train on",
    "test": "labelled rows to score the finished model on; they never pick weights",
    "valid": "labelled rows for early stopping, in place of a split of the training rows",
    "filter": "'row label' pairs that must not be predicted for the test rows",
    "label_text": "the vocabulary: SKOS, or a table of labels and their text; for numbered data, a matrix",
    "init_from": "a model to start from; its words and labels are matched by name",
}


def make_parser(name: str, description: str, out_help: str) -> argparse.ArgumentParser:
    parser = Parser(name, description, KEYS)
    add = parser.add_argument
    add("--config", metavar="FILE", help="settings as TOML or JSON, or a G-SLIDE config; flags override it")
    for key, text in (_PATH_HELP | {"out": out_help}).items():
        add(f"--{key.replace('_', '-')}", metavar="DIR" if key in ("out", "init_from") else "FILE", help=text)
    add("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="any config key")
    return parser


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The config file's, overridden by --set, and then by the flags for paths."""
    settings = read_settings_file(arguments.config) if arguments.config is not None else {}
    settings |= parse_assignments(arguments.set)
    settings |= {key: getattr(arguments, key) for key in PATH_KEYS if getattr(arguments, key) is not None}
    paths = {key: path for key in PATH_KEYS if isinstance(path := settings.get(key), str)}
    return settings | {key: os.path.expanduser(path) for key, path in paths.items()}


def typed_keys(arguments: argparse.Namespace) -> set[str]:
    """Those that the user chose. A run's own config.toml spells out every key."""
    is_users = (
        arguments.config is not None
        and os.path.isfile(arguments.config)
        and RUN_MARK[2:].strip() not in opening_comment(arguments.config)
    )
    return {*parse_assignments(arguments.set), *(read_settings_file(arguments.config) if is_users else ())}


def check_inputs(config: Config, config_file: str | None) -> None:
    if not (config.train or config.label_text_file):
        raise ConfigError(
            "there is no training data. Give --train FILE, or a --config that sets train. With no rows, a "
            "new model needs --label-text FILE."
        )
    if config.filter and not config.test:
        raise ConfigError("--filter names labels of test rows, so it needs --test FILE.")
    if config.test_each_epoch and not config.test:
        raise ConfigError("test_each_epoch needs --test FILE. Give one, or set test_each_epoch=false.")
    if config.tensorboard and not importlib.util.find_spec("tensorboardX"):
        raise ConfigError("tensorboard needs the tensorboardX package. Install it, or set tensorboard=false.")
    if [config.train, config.test, config.valid, config.filter, config.label_text].count(STDIN) > 1:
        raise ConfigError("only one file can be standard input. Put the others on disk.")
    try:
        for source in filter(None, (config.train, config.test, config.valid)):
            check_readable(source)
    except DataError as error:
        is_missing = error.path is not None and not os.path.lexists(error.path)
        if is_missing and config_file and (comment := opening_comment(config_file)):
            raise DataError(f"{error.cause} {config_file} says:\n{comment}", error.path) from None
        raise
    for path in filter(None, (config.filter, config.label_text_file)):
        check_file(path)


def input_files(config: Config) -> list[str]:
    sources = filter(None, (config.train, config.test, config.valid))
    paths = [path for source in sources for path in source_files(source)]
    return [path for path in (*paths, config.filter, config.label_text_file) if path]
