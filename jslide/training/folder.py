"""The output folder of a run. This file imports no JAX, so the folder is checked at once."""

from __future__ import annotations

import contextlib
import itertools
import shutil
import tempfile
import time
from pathlib import Path

from jslide.errors import ConfigError
from jslide.inference.storage import has_model

CONFIG, METRICS, PICTURE = "config.toml", "metrics.jsonl", "training.png"


def checkpoint_folder(out: Path) -> Path:
    return out.absolute() / "checkpoints"


def checkpoint_numbers(out: Path) -> list[int]:
    """Of the whole checkpoints. One that is being written has a longer name."""
    return [int(path.name) for path in checkpoint_folder(out).glob("*") if path.name.isdecimal()]


def remove_checkpoints(out: Path) -> None:
    """Renamed first, so that a kill leaves no half of one to resume from."""
    doomed = checkpoint_folder(out).with_suffix(".removed")
    shutil.rmtree(doomed, ignore_errors=True)
    with contextlib.suppress(FileNotFoundError):
        checkpoint_folder(out).rename(doomed)
    shutil.rmtree(doomed, ignore_errors=True)


def new_folder() -> Path:
    """For a run with no --out."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (out := Path("runs", stamp if number == 1 else f"{stamp}-{number}")).mkdir(parents=True)
            return out
        if not Path("runs").is_dir():
            break
    raise ConfigError("runs is a file, so the model cannot be saved under it. Give --out DIR.")


def check_folder(out: Path, overwrite: bool, resume: bool) -> None:
    """Refuses a folder that cannot be written, or that holds work which this run would destroy."""
    if not (overwrite or resume):
        if checkpoint_numbers(out):
            raise ConfigError(f"{out} has an unfinished run. Add --resume to go on, or --overwrite to discard it.")
        if has_model(out):
            raise ConfigError(f"{out} has a model already. Choose another --out, or add --overwrite.")
    nearest = next(path for path in (out.absolute(), *out.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise ConfigError(f"cannot write in {out} ({nearest}: {error.strerror}). Choose another --out.") from None
