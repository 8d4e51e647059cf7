"""Parsed files, kept in the user's cache folder. Any error is a miss, never an error.

An entry is an Arrow IPC stream, which is mapped into memory, and then its checksum.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import logging
import os
import shutil
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from jslide.io.atomic import replacing
from jslide.io.parallel import ordered_map
from jslide.io.streams import is_regular

logger = logging.getLogger("jslide")

MAX_BYTES = 8 << 30
MAX_ENTRIES = 64
# An entry must leave this much of the disk free, or it could cost the run its model.
SPARE_BYTES = 2 << 30
# Timestamps can be as coarse as 2 s, so a file younger than this could change again without showing it.
SETTLE_SECONDS = 3.0
ABANDONED_SECONDS = 3600.0

_PIECE_BYTES, _CHECKSUM_BYTES = 4 << 20, 8
_WRITER = "jslide-cache"


class Entry(NamedTuple):
    facts: dict[str, Any]  # anything that JSON holds
    arrays: dict[str, pa.Array]


def cache_folder() -> Path:
    """$JSLIDE_CACHE_DIR, else $XDG_CACHE_HOME/jslide, else ~/.cache/jslide. It may not exist yet."""
    if chosen := os.environ.get("JSLIDE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jslide")


def cached(paths: Sequence[str], settings: dict[str, Any], parse: Callable[[], Entry]) -> Entry:
    """What `parse` makes of the files at `paths` under `settings`. A thread writes a new entry."""
    if not all(map(is_regular, paths)):
        return parse()
    try:
        # The name as given counts too, since the format may be told from it.
        key = json.dumps([[os.path.abspath(path) for path in paths], settings], sort_keys=True)
        slot = cache_folder() / "data" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.entry"
        stamp = _stamp(paths)
        if entry := _load(slot, stamp, paths):
            return entry
        digest = _digest(paths) if _is_young(paths) else None
    except OSError:
        return parse()
    with _messages_kept() as messages:
        entry = parse()
    with contextlib.suppress(OSError):
        if _stamp(paths) == stamp and (digest is None or _digest(paths) == digest):
            index = json.dumps({"stamp": stamp, "digest": digest, "facts": entry.facts, "messages": messages})
            threading.Thread(target=_write, args=(slot, entry.arrays, index), name=_WRITER).start()
    return entry


def wait_for_writes() -> None:
    """The interpreter does this by itself as it exits."""
    for thread in threading.enumerate():
        if thread.name == _WRITER:
            thread.join()


def make_room(folder: Path, most_bytes: float, most_files: int) -> int:
    """Removes the least recently used files beyond these bounds. Gives the bytes that the disk can spare."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    files = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):  # another run may be removing files too
            status = path.stat()
            if path.suffix != ".partial":
                files.append((max(status.st_atime_ns, status.st_mtime_ns), status.st_size, path))
            elif time.time() - status.st_mtime > ABANDONED_SECONDS:
                path.unlink()
    for rank, (_, size, path) in enumerate(sorted(files, reverse=True)):
        if (most_bytes := most_bytes - size) < 0 or rank >= most_files:
            with contextlib.suppress(OSError):
                path.unlink()
    return shutil.disk_usage(folder).free - SPARE_BYTES


@contextlib.contextmanager
def _messages_kept() -> Iterator[list[tuple[int, str]]]:
    """What this thread logs, so that a doubtful file is warned of in every run, and not just the first."""
    messages, thread = [], threading.get_ident()

    def keep(record: logging.LogRecord) -> bool:
        if threading.get_ident() == thread:
            messages.append((record.levelno, record.getMessage()))
        return True

    logger.addFilter(keep)
    try:
        yield messages
    finally:
        logger.removeFilter(keep)


@functools.cache
def _code_version() -> int:
    """Changes with the readers' source, so that a fixed parser never serves what the old one made."""
    sources = sorted(
        path for room in ("io", "data") for path in Path(__file__).parents[1].glob(f"{room}/*.py")
    )
    return zlib.crc32(b"".join(path.read_bytes() for path in sources))


def _stamp(paths: Sequence[str]) -> list[Any]:
    # The change time moves even when a tool restores the modification time.
    statuses = map(os.stat, paths)
    return [_code_version(), *([s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns] for s in statuses)]


def _is_young(paths: Sequence[str]) -> bool:
    return any(time.time() - max(s.st_mtime, s.st_ctime) < SETTLE_SECONDS for s in map(os.stat, paths))


def _digest(paths: Sequence[str]) -> list[str]:
    return [_checksum(_mapped(path)).hex() for path in paths]


def _mapped(path: str | Path) -> pa.Buffer:
    with pa.memory_map(os.fsencode(path)) as file:
        return file.read_buffer()


def _checksum(data: pa.Buffer, spread: Callable[..., Any] = ordered_map) -> bytes:
    pieces = (data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES))
    return hashlib.sha256(str(list(spread(zlib.crc32, pieces))).encode()).digest()[:_CHECKSUM_BYTES]


def _load(slot: Path, stamp: list[Any], paths: Sequence[str]) -> Entry | None:
    try:
        data = _mapped(slot)
    except OSError:
        return None
    if _checksum(data[:-_CHECKSUM_BYTES]) != data[-_CHECKSUM_BYTES:].to_pybytes():
        return None
    batch = pa.ipc.open_stream(data).read_next_batch()
    index = json.loads(batch.schema.metadata[b"index"])
    if index["stamp"] != stamp or (index["digest"] is not None and index["digest"] != _digest(paths)):
        return None
    with contextlib.suppress(OSError):
        os.utime(slot)  # eviction goes by last use
    for level, message in index["messages"]:
        logger.log(level, message)
    return Entry(index["facts"], {name: batch[name].values for name in batch.schema.names})


def _write(slot: Path, arrays: dict[str, pa.Array], index: str) -> None:
    """Columns must be equally long, so each has one row, which lists an array."""
    lists = {name: pa.LargeListArray.from_arrays([0, len(array)], array) for name, array in arrays.items()}
    batch = pa.record_batch(lists, metadata={"index": index})
    try:
        slot.unlink(missing_ok=True)
        size = batch.nbytes
        if size > MAX_BYTES or size > make_room(slot.parent, MAX_BYTES - size, MAX_ENTRIES - 1):
            raise OSError("there is no room")
        with replacing(slot) as partial, open(partial, "wb") as file:
            with pa.ipc.new_stream(file, batch.schema) as stream:
                stream.write_batch(batch)
            file.flush()
            file.write(_checksum(_mapped(partial), map))  # no thread can start once the program is ending
        make_room(slot.parent, MAX_BYTES, MAX_ENTRIES)  # another run may have written meanwhile
    except OSError as error:
        logger.debug(f"The parsed data was not cached in {slot.parent}: {error}")
