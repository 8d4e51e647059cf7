"""The output folder of a run. This file imports no JAX, so the folder is checked at once."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from jslide.config.files import RUN_MARK
from jslide.errors import ConfigError
from jslide.io.atomic import locked
from jslide.saved.folder import has_model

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


@contextlib.contextmanager
def removed_if_empty(out: Path) -> Iterator[None]:
    """So that a run which is refused before it starts leaves no new folder under runs/."""
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            out.rmdir()


@contextlib.contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Makes `out`, and keeps other runs away from it. If nothing is then put in it, it goes again."""
    is_new, lock = not out.exists(), out / ".run.lock"
    out.mkdir(parents=True, exist_ok=True)
    busy = ConfigError(
        f"another run is still running in {out}. Wait for it, stop it, or choose another --out."
    )
    with removed_if_empty(out) if is_new else contextlib.nullcontext(), locked(lock, busy):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                lock.unlink()


def check_folder(out: Path, overwrite: bool, resume: bool) -> None:
    """Refuses a folder that cannot be written, or that holds work which this run would destroy."""
    if not (overwrite or resume):
        if checkpoint_numbers(out):
            raise ConfigError(
                f"{out} has an unfinished run. Add --resume to go on, or --overwrite to discard it."
            )
        if has_model(out):
            raise ConfigError(f"{out} has a model already. Choose another --out, or add --overwrite.")
    if stranger := _strangers_file(out, resume):
        raise ConfigError(
            f"{stranger} is not from a jslide run, and training would replace it. "
            "Move it, or choose another --out."
        )
    check_writable(out)


def check_writable(out: Path) -> None:
    nearest = next(path for path in (out.absolute(), *out.absolute().parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise ConfigError(
            f"cannot write in {out} ({nearest}: {error.strerror}). Choose another --out."
        ) from None


def _strangers_file(out: Path, resume: bool) -> Path | None:
    """A name that a run would write over or remove, in a folder that no run has marked as its own."""
    with contextlib.suppress(OSError), open(out / CONFIG, encoding="utf-8", errors="replace") as file:
        if RUN_MARK.startswith(file.readline(len(RUN_MARK))):  # a full disk may have cut it short
            return None
        return out / CONFIG
    if has_model(out) or (resume and checkpoint_numbers(out)):
        return None
    taken = (out / METRICS, out / PICTURE, checkpoint_folder(out))
    return next((path for path in taken if os.path.lexists(path)), None)
