"""Writes that are whole or absent, and locks."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path, *, partial: Path | None = None, durable: bool = False) -> Iterator[Path]:
    """Gives a name for a new file or folder, which becomes `path` if the block ends well.

    Args:
        partial: That name, where other processes must know it.
        durable: Wait for the disk, so that a power cut cannot leave `path` empty or undo the rename.
    """
    partial = partial or path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield partial
        if durable:
            sync_to_disk(partial)
        os.replace(partial, path)
        if durable:
            sync_to_disk(path.parent)
    finally:
        with contextlib.suppress(OSError):
            shutil.rmtree(partial) if partial.is_dir() else partial.unlink()


def sync_to_disk(path: Path) -> None:
    if sys.platform != "win32":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            if not path.is_dir():  # not every file system can sync a folder
                raise
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def locked(path: Path, refusal: Exception | None = None) -> Iterator[None]:
    """Holds the lock file `path`. If another holds it, this raises `refusal`, or without one waits."""
    import filelock  # slow to import, and only writers need it

    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(path, timeout=0 if refusal else -1))
        except filelock.Timeout as error:
            raise refusal or error from None
        yield
