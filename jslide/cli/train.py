"""The train command: from data files to a saved model and one JSON line of metrics."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib
import json
import logging
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jslide.cli.jax_setup import prepare_jax, warn_if_gpu_unused
from jslide.cli.run_options import check_inputs, given_settings, make_parser
from jslide.config.files import read_settings_file
from jslide.config.keys import Config
from jslide.data.sources import read_exclusions, read_labelled, read_training
from jslide.errors import ConfigError
from jslide.io.options import INHERITED_KEYS, ReadOptions, read_settings
from jslide.saved.folder import has_model, read_model
from jslide.saved.format_1 import architecture_of
from jslide.saved.parts import Saved
from jslide.training import folder
from jslide.training.resuming import resumed_config

logger = logging.getLogger("jslide")

_SLOW_TO_READ_BYTES = 16 << 20


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = make_parser(
        "train",
        "Train a model, save it, and print its metrics as a JSON line.",
        "the folder for the model and the run's records (default: a new one under runs/)",
    )
    add = parser.add_argument
    add("--overwrite", action="store_true", help="replace a model or an unfinished run in --out")
    add("--resume", action="store_true", help="go on from the checkpoint in --out, if it has one")
    add("--coordinator", metavar="HOST:PORT", help="train as several processes; 'auto' asks the cluster")
    add("--processes", type=int, metavar="N", help="with --coordinator: how many there are")
    add("--process-index", type=int, metavar="I", help="with --coordinator: which this is, from 0")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    began = time.perf_counter()
    arguments = _arguments(argv)
    given = _with_saved(given_settings(arguments), arguments.resume)
    config = Config.from_settings(given)
    _check(config, arguments)
    earlier = read_model(config.init_from) if config.init_from else None
    config = _like(earlier, config, given)
    if arguments.resume and config.out:
        config = resumed_config(config, Path(config.out))
    assert config.train

    prepare_jax(config.cache)
    if config.backend != "auto":
        os.environ["JSLIDE_BACKEND"] = config.backend
    is_large = os.path.isfile(config.train) and os.path.getsize(config.train) > _SLOW_TO_READ_BYTES
    starting = threading.Thread(target=_start_jax if is_large and not arguments.coordinator else None)
    starting.start()
    options = _reading(earlier, config, given) if earlier else config
    data, schema = read_training(config.train, options, earlier.schema if earlier else None)
    config.check_sizes(schema.features, schema.labels)
    test, valid = (read_labelled(path, schema) if path else None for path in (config.test, config.valid))
    exclude = read_exclusions(config.filter, schema, test.labels.shape[0]) if config.filter and test else None
    read = time.perf_counter()

    starting.join()
    leads = _join_processes(arguments)
    warn_if_gpu_unused()
    from jslide.training.job import Job
    from jslide.training.run import rescore, run

    started = time.perf_counter()
    is_named = bool(config.out)
    out = Path(config.out) if config.out else folder.new_folder()
    resume = arguments.resume and bool(folder.checkpoint_numbers(out))
    config = dataclasses.replace(config, out=str(out))
    job = Job(config, data, schema, valid, test, earlier=earlier, out=out, resume=resume)
    if arguments.resume and not resume and not arguments.overwrite and has_model(out):
        result = rescore(job, exclude)
    else:
        if arguments.resume and not resume:
            logger.warning(f"{out} has no checkpoint, so training starts from the beginning.")
        with contextlib.nullcontext() if is_named else folder.removed_if_empty(out):
            if leads and not resume:
                folder.remove_checkpoints(out)
            result = run(job, exclude)
    seconds = {"read": read - began, "start": started - read, "total": time.perf_counter() - began}
    print(
        json.dumps(
            result | {f"{part}_seconds": round(s, 3) for part, s in seconds.items()} | {"out": str(out)}
        )
    )


def _with_saved(given: dict[str, Any], resume: bool) -> dict[str, Any]:
    """--resume with no training data takes the settings of the run in --out."""
    config = Config.from_settings(given)
    if resume and config.out and not config.train and (saved := Path(config.out, folder.CONFIG)).is_file():
        return read_settings_file(saved) | given
    return given


def _check(config: Config, arguments: argparse.Namespace) -> None:
    if not config.out and (arguments.resume or arguments.coordinator):
        raise ConfigError("--resume and --coordinator need --out DIR, the folder of the run.")
    given = arguments.processes, arguments.process_index
    if arguments.coordinator in (None, "auto"):
        if given != (None, None):
            raise ConfigError("--processes and --process-index need --coordinator HOST:PORT.")
    elif None in given or not 0 <= arguments.process_index < arguments.processes:
        raise ConfigError("--coordinator needs --processes N, and a --process-index from 0 to N - 1.")
    check_inputs(config, arguments.config)
    folder.check_folder(
        Path(config.out or "runs/new"), arguments.overwrite or not config.out, arguments.resume
    )


def _like(earlier: Saved | None, config: Config, given: dict[str, Any]) -> Config:
    """`config` with the network of the model that it starts from, and the reading options it inherits."""
    if earlier is None:
        return config
    shape = architecture_of(earlier)
    network: dict[str, Any] = {
        "hidden": shape.hidden,
        "activation": shape.activation,
        "head": "dot" if shape.scale is None else "cosine",
        "output_bias": shape.output_bias,
        "normalize": shape.normalize,
        "value_power": shape.value_power,
    }
    for key, value in network.items():
        if key in given and getattr(config, key) not in (value, None):
            now, then = json.dumps(getattr(config, key)), json.dumps(value)
            raise ConfigError(f"{key} is {now}, but {config.init_from} has {then}. Leave it unset.")
    schema, options = earlier.schema, _reading(earlier, config, given)
    if schema.featurizer and "ngrams" in given and config.ngrams < schema.featurizer.ngrams:
        raise ConfigError(
            f"ngrams is {config.ngrams}, but {config.init_from} has {schema.featurizer.ngrams}, and its "
            "longer runs of words would go unread. Leave it unset."
        )
    # Detected columns stay unset, or a run repeated from config.toml would require them of every file.
    inherited = {key: getattr(options, key) for key in INHERITED_KEYS if key not in schema.detected}
    if "weights_dtype" not in given:
        inherited["weights_dtype"] = earlier.needed("head").arrays["label_table"].dtype.name
    return dataclasses.replace(config, **network, **inherited, scale=config.scale or shape.scale)


def _reading(earlier: Saved, config: Config, given: dict[str, Any]) -> ReadOptions:
    settings, schema = read_settings(config), earlier.schema
    # config.toml has an empty text_columns where they were left to be detected.
    named = {key for key in settings if key in given and (settings[key] or key not in schema.detected)}
    return schema.reading({k: v for k, v in settings.items() if k in named or k not in INHERITED_KEYS})


def _start_jax() -> None:
    """Beside the reading of a large file, which takes as long."""
    # The main thread will meet any fault again, and report it.
    with contextlib.suppress(Exception), ThreadPoolExecutor(1) as pool:
        pool.submit(importlib.import_module("jax").devices)  # mostly a wait for the driver
        importlib.import_module("jslide.training.run")


def _join_processes(arguments: argparse.Namespace) -> bool:
    """Whether this process is the one that writes the run's records."""
    if not arguments.coordinator:
        return True
    import jax

    # JAX would otherwise take SIGTERM for itself, and no checkpoint would be saved.
    jax.config.update("jax_enable_preemption_service", False)
    address = None if arguments.coordinator == "auto" else arguments.coordinator
    try:
        jax.distributed.initialize(address, arguments.processes, arguments.process_index)
    except (ValueError, RuntimeError) as error:
        raise ConfigError(f"cannot join the other processes ({error}). Check --coordinator.") from None
    if jax.process_index():
        logger.setLevel(logging.ERROR)
    return jax.process_index() == 0
