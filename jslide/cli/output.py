"""Files that a command was asked to write."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from jslide.errors import InputError
from jslide.io.atomic import replacing


def write_whole(path: Path, chunks: Iterable[bytes]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial, open(partial, "wb") as file:
            file.writelines(chunks)
    except OSError as error:
        raise InputError(
            f"cannot write {path} ({error.strerror}). Make room, or choose another place."
        ) from None
