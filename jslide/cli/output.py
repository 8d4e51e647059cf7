"""Files that a command was asked to write."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from jslide.errors import InputError
from jslide.io.atomic import replacing
from jslide.saved.folder import has_model


def check_model_folder(path: str | Path, overwrite: bool) -> None:
    """Before the work whose result is to be saved there."""
    if os.path.isfile(path):
        raise InputError(f"{path} is a file. Name a folder for the model.")
    if has_model(path) and not overwrite:
        raise InputError(f"{path} has a model already. Choose another folder, or pass --overwrite.")


def write_whole(path: Path, chunks: Iterable[bytes]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial, open(partial, "wb") as file:
            file.writelines(chunks)
    except OSError as error:
        raise InputError(
            f"cannot write {path} ({error.strerror}). Make room, or choose another place."
        ) from None
