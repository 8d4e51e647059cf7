"""The sweep command: train a grid of settings side by side, and print a table of the results."""

from __future__ import annotations

import argparse
import functools
import hashlib
import json
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jslide.cli.model_options import count
from jslide.cli.run_options import check_inputs, given_settings, input_files, make_parser
from jslide.cli.sweep import table
from jslide.cli.sweep.grid import Point, expand, show
from jslide.cli.sweep.processes import Command, device_environments, run_all
from jslide.config.files import as_toml
from jslide.config.keys import Config
from jslide.errors import ConfigError
from jslide.io.atomic import claimed, write_file
from jslide.io.options import INHERITED_KEYS
from jslide.io.pairs import labelled_paths
from jslide.io.streams import display_name, is_regular, split_sheet
from jslide.storage import run_folder
from jslide.storage.folder import MANIFEST, check_manifest, has_model

logger = logging.getLogger("jslide")

_TABLE = "results.csv"
# In a job's folder: its settings, its two streams, and its metrics with what they were made from.
_SETTINGS, _OUTPUT, _LOG, _RESULT = "job.toml", "output.txt", "log.txt", "result.json"
_FREE_KEYS = ("cache", "checkpoint_seconds", "data_on_device", "devices", "tensorboard")  # change no result


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = make_parser(
        "sweep",
        "Train each combination of values, one job a device. Run it again to finish what is left.",
        f"the folder for {_TABLE} and a folder a job",
    )
    add = parser.add_argument
    grid_help = "the values to try, as in learning_rate=0.001,0.003 'hidden=[128],[256]' seed=0,1,2"
    add("--grid", nargs="+", action="extend", required=True, metavar="KEY=VALUE,...", help=grid_help)
    add("--devices", type=count, metavar="N", help="jobs at once (default: every GPU, or 1 on a CPU)")
    add("--overwrite", action="store_true", help="train every job anew, the finished ones too")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    arguments = _arguments(argv)
    base = given_settings(arguments)
    if not isinstance(given_out := base.pop("out", None), str) or not given_out:
        raise ConfigError("a sweep needs --out DIR, the folder for its jobs and its table.")
    if base.get("devices") not in (None, 1):
        raise ConfigError(
            "each job of a sweep has one device. Unset devices, and use --devices N for N jobs at once."
        )
    out, points = Path(given_out), expand(arguments.grid, base)
    digest = functools.cache(_digest)
    requests = {p.name: _request(p, arguments.config, digest) for p in points if not p.failure}
    run_folder.check_writable(out)
    if (out / _TABLE).exists() and not any(out.glob(f"*/{_SETTINGS}")) and not arguments.overwrite:
        raise ConfigError(f"{out / _TABLE} is not from a sweep. Choose another --out, or add --overwrite.")

    with claimed(out):
        results = {} if arguments.overwrite else _finished(out, requests)
        left = [point for point in points if not point.failure and point.name not in results]
        devices = device_environments(arguments.devices) if left else []
        logger.info(f"Jobs: {len(points)} in the grid, {len(results)} finished already.")
        for point in points:
            if point.failure:
                logger.warning(f"{point.name} cannot run: {point.failure}")

        def ended(command: Command, status: int) -> None:
            if status:
                logger.warning(f"{command.name} failed: {_cause(command.log, status)} See {command.log}.")
                return
            result = results[command.name] = json.loads(command.output.read_bytes().splitlines()[-1])
            record = {"request": requests[command.name], "result": result}
            write_file(out / command.name / _RESULT, [json.dumps(record).encode(), b"\n"])
            logger.info(
                f"Finished {command.name}: P@1 {result['p@1']:.2f} ({len(results)} of {len(points)})."
            )

        commands = [_prepare(point, out / point.name, arguments.overwrite) for point in left]
        stopped_by = run_all(commands, devices, ended)
        rows = table.summarize(points, results)
        # The mark makes spreadsheets read it as UTF-8.
        write_file(out / _TABLE, [table.as_csv(rows).encode("utf-8-sig", "backslashreplace")])
        print(table.as_text(rows))
    logger.info(f"Every metric is in {out / _TABLE}.")
    if len(results) < len(points):
        again = "without --overwrite " * arguments.overwrite
        logger.warning(
            f"Only {len(results)} of {len(points)} finished. Run this again {again}to go on with the rest."
        )
        sys.exit(128 + stopped_by if stopped_by else 1)


def _request(point: Point, config_file: str | None, digest: Callable[[str], str]) -> dict[str, Any]:
    """What a job's result depends on: its settings, and the content of its files."""
    config = Config.from_settings(point.settings)
    check_inputs(config, config_file)
    if pipes := [display_name(path) for path in input_files(config) if not is_regular(path)]:
        raise ConfigError(f"{pipes[0]} can be read only once, but each job reads it. Save it as a file.")
    sources = {"train": config.train, "test": config.test, "valid": config.valid}
    files = {key: labelled_paths(source, config) for key, source in sources.items() if source}
    if config.filter:
        files["filter"] = (config.filter,)
    if config.init_from:
        if not has_model(config.init_from):
            raise ConfigError(
                f"{config.init_from} has no model. Give --init-from the --out of a finished run."
            )
        files["init_from"] = (os.path.join(config.init_from, MANIFEST),)
    ignored, defaults = (*files, *_FREE_KEYS), Config().settings()
    inherited = INHERITED_KEYS if config.init_from else ()  # unset, these are not at their defaults
    settings = {
        key: value
        for key, value in point.settings.items()
        if key not in ignored and (value != defaults[key] or key in inherited)
    }
    return settings | {
        key: f"files with SHA-256 {' and '.join(map(digest, paths))}" for key, paths in files.items()
    }


def _digest(path: str) -> str:
    with open(split_sheet(path)[0], "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]


def _finished(out: Path, requests: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    results = {}
    for name, now in requests.items():
        try:
            record = json.loads((out / name / _RESULT).read_bytes())
            then, results[name] = dict(record["request"]), record["result"]
        except (OSError, ValueError, KeyError, TypeError):
            continue
        if changed := [key for key in then | now if then.get(key) != now.get(key)]:
            key, default = changed[0], getattr(Config, changed[0], None)
            raise ConfigError(
                f"{out / name} finished with {key} = {show(then.get(key, default))}, and now it is "
                f"{show(now.get(key, default))}. Choose another --out, or add --overwrite."
            )
    return results


def _prepare(point: Point, folder: Path, overwrite: bool) -> Command:
    with claimed(folder):  # a job may have outlived its sweep
        (folder / _RESULT).unlink(missing_ok=True)
        if overwrite:  # now, so that a sweep which is stopped and run again resumes none of the old work
            check_manifest(folder)
            run_folder.discard_unfinished(folder)
            (folder / MANIFEST).unlink(missing_ok=True)
        write_file(folder / _SETTINGS, [as_toml(point.settings).encode(errors="backslashreplace")])
    arguments = [sys.executable, "-m", "jslide.train", f"--config={folder / _SETTINGS}", f"--out={folder}"]
    arguments += ["--resume"] * (has_model(folder) or bool(run_folder.checkpoint_numbers(folder)))
    return Command(point.name, arguments, folder / _OUTPUT, folder / _LOG)


def _cause(log: Path, status: int) -> str:
    if status < 0:
        return f"it was killed by signal {-status}."
    return log.read_text("utf-8", "replace").strip().rpartition("\n")[2].removeprefix("error: ")
