"""How every output is claimed and replaced: by one writer at a time, and whole or not at all."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from jslide.errors import ConfigError, InputError

_held: set[tuple[int, Path]] = set()  # this process's claims. The process id tells them from a parent's


@contextlib.contextmanager
def claimed(path: Path, is_folder: bool = True, may_hold: bool = False) -> Iterator[None]:
    """Keeps other writers from `path`. A folder is made if need be, and goes if it stays empty.

    With `may_hold`, a claim that this process has already will do, as when a run saves its model.
    """
    real = path.resolve()
    lock = real / ".run.lock" if is_folder else real.with_name(f".{real.name}.lock")
    claim = os.getpid(), lock
    if may_hold and claim in _held:
        yield
        return
    is_new = not lock.parent.exists()
    lock.parent.mkdir(parents=True, exist_ok=True)
    busy = ConfigError(
        f"another run is still running in {path}. Wait for it, stop it, or choose another place."
    )
    try:
        with locked(lock, busy):
            _held.add(claim)
            try:
                yield
            finally:
                _held.discard(claim)
                with contextlib.suppress(OSError):
                    lock.unlink()
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                lock.parent.rmdir()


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


def write_file(
    path: Path, chunks: Iterable[bytes], companions: Mapping[Path, bytes | None] | None = None
) -> None:
    """Replaces the file `path`, and with it any files that describe it. A companion of None is removed.

    All are written in full before any is replaced, and `path` is never there beside another version's
    companions. A link is followed, and a pipe or device is written to as it is.
    """
    if path.exists() and not path.is_file():
        with _explained(path), open(path, "wb") as stream:
            stream.writelines(chunks)
        return
    target = path.resolve()
    with _explained(path), claimed(target, is_folder=False), contextlib.ExitStack() as cleanup:
        partial = _stage(target, chunks, cleanup)
        changed = {
            other.resolve(): None if content is None else _stage(other.resolve(), [content], cleanup)
            for other, content in (companions or {}).items()
            if content != (other.read_bytes() if other.exists() else None)
        }
        if changed:
            target.unlink(missing_ok=True)
        for other, staged in changed.items():
            if staged:
                os.replace(staged, other)
            else:
                other.unlink()
        os.replace(partial, target)


def _stage(target: Path, chunks: Iterable[bytes], cleanup: contextlib.ExitStack) -> Path:
    partial = target.with_name(f".{target.name}.partial")  # one name, so that a killed writer's is reused
    cleanup.callback(partial.unlink, missing_ok=True)
    with open(partial, "wb") as file:
        if target.exists():
            shutil.copymode(target, partial)
        file.writelines(chunks)
    return partial


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"cannot write {path} ({cause}). Make room, or choose another place.") from None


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
