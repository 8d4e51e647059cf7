"""Parsed files, kept as memory-mapped arrays in the user's cache folder.

An entry is one file: the arrays, then a JSON index, its length and its checksum. It is written under another
name and renamed, so a reader sees all of it or nothing. Any fault is a miss, never an error.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import logging
import mmap
import os
import shutil
import struct
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jslide.data.parallel import ordered_map
from jslide.data.streams import is_regular

logger = logging.getLogger("jslide")

MAX_BYTES = 8 << 30
MAX_ENTRIES = 64
# An entry must leave this much of the disk free, or it could cost the run its model.
SPARE_BYTES = 2 << 30
# Timestamps can be as coarse as 2 s, so a file younger than this could change again without showing it.
SETTLE_SECONDS = 3.0
ABANDONED_SECONDS = 3600.0

_ALIGNMENT = 64
_PIECE_BYTES = 4 << 20
_FOOTER = struct.Struct("<QI")
_WRITER = "jslide-cache"


class Entry(NamedTuple):
    facts: dict[str, Any]  # anything that JSON holds
    arrays: dict[str, np.ndarray]  # one-dimensional and contiguous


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
    entry = parse()
    with contextlib.suppress(OSError):
        if _stamp(paths) == stamp and (digest is None or _digest(paths) == digest):
            _start_writing(slot, entry, {"stamp": stamp, "digest": digest})
    return entry


def wait_for_writes() -> None:
    """The interpreter does this by itself as it exits."""
    for thread in threading.enumerate():
        if thread.name == _WRITER:
            thread.join()


@functools.cache
def _code_version() -> int:
    """Changes with the readers' source, so that a mended parser never serves what the old one made."""
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def _stamp(paths: Sequence[str]) -> list[Any]:
    # The change time moves even when a tool restores the modification time.
    statuses = map(os.stat, paths)
    return [_code_version(), *([s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns] for s in statuses)]


def _is_young(paths: Sequence[str]) -> bool:
    return any(time.time() - max(s.st_mtime, s.st_ctime) < SETTLE_SECONDS for s in map(os.stat, paths))


def _digest(paths: Sequence[str]) -> list[int]:
    def pieces() -> Iterator[bytes]:
        for path in paths:
            with open(path, "rb") as file:
                yield from iter(functools.partial(file.read, _PIECE_BYTES), b"")

    return list(ordered_map(zlib.crc32, pieces()))


def _checksums(arrays: dict[str, np.ndarray]) -> list[int]:
    views = [array.view(np.uint8).data for array in arrays.values()]
    pieces = (view[at : at + _PIECE_BYTES] for view in views for at in range(0, len(view), _PIECE_BYTES))
    return list(ordered_map(zlib.crc32, pieces))


def _load(slot: Path, stamp: list[Any], paths: Sequence[str]) -> Entry | None:
    try:
        with open(slot, "rb") as file:
            # A private mapping, so that callers may write to the arrays as they could to parsed ones.
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        length, checksum = _FOOTER.unpack(mapped[-_FOOTER.size :])
        text = mapped[-_FOOTER.size - length : -_FOOTER.size] if length < len(mapped) else b""
        if zlib.crc32(text) != checksum:
            return None
        index = json.loads(text)
        if index["stamp"] != stamp or (index["digest"] is not None and index["digest"] != _digest(paths)):
            return None
        arrays = {name: np.frombuffer(mapped, *place) for name, place in index["places"].items()}
        if _checksums(arrays) != index["checksums"]:
            return None
    except (OSError, ValueError, KeyError, struct.error):
        return None
    with contextlib.suppress(OSError):
        os.utime(slot)  # eviction goes by last use
    return Entry(index["facts"], arrays)


def _start_writing(slot: Path, entry: Entry, index: dict[str, Any]) -> None:
    size = sum(array.nbytes for array in entry.arrays.values())
    if size > MAX_BYTES:
        return
    # Summed before the caller has the arrays: should it change them in mid-write, the entry is a miss.
    index = {**index, "facts": entry.facts, "checksums": _checksums(entry.arrays)}
    threading.Thread(target=_write, args=(slot, entry.arrays, index, size), name=_WRITER).start()


def _write(slot: Path, arrays: dict[str, np.ndarray], index: dict[str, Any], size: int) -> None:
    temporary = None
    try:
        slot.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        slot.unlink(missing_ok=True)
        _evict(slot.parent, MAX_BYTES - size, MAX_ENTRIES - 1)
        if shutil.disk_usage(slot.parent).free < size + SPARE_BYTES:
            raise OSError("the disk is nearly full")
        descriptor, temporary = tempfile.mkstemp(suffix=".partial", dir=slot.parent)
        with open(descriptor, "wb") as file:
            index["places"] = {}
            for name, array in arrays.items():
                index["places"][name] = [array.dtype.str, len(array), file.tell()]
                file.write(array.view(np.uint8).data)
                file.write(bytes(-file.tell() % _ALIGNMENT))
            text = json.dumps(index).encode()
            file.write(text + _FOOTER.pack(len(text), zlib.crc32(text)))
        os.replace(temporary, slot)
        _evict(slot.parent, MAX_BYTES, MAX_ENTRIES)  # another run may have written meanwhile
    except OSError as error:
        logger.debug(f"The parsed data was not cached in {slot.parent}: {error}")
        if temporary:
            with contextlib.suppress(OSError):
                os.unlink(temporary)


def _evict(folder: Path, bytes_left: int, entries_left: int) -> None:
    """Remove the least recently used entries, and what killed runs left half written."""
    entries = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):  # another run may be evicting too
            status = path.stat()
            if path.suffix == ".entry":
                entries.append((status.st_mtime_ns, status.st_size, path))
            elif path.suffix == ".partial" and time.time() - status.st_mtime > ABANDONED_SECONDS:
                path.unlink()
    keep_newest(entries, bytes_left, entries_left)


def keep_newest(entries: Iterable[tuple[float, int, Path]], bytes_left: int, entries_left: int) -> None:
    """Removes the files, each given as its last use, size and path, that the newer ones leave no room for."""
    for _, size, path in sorted(entries, reverse=True):
        bytes_left, entries_left = bytes_left - size, entries_left - 1
        if bytes_left < 0 or entries_left < 0:
            with contextlib.suppress(OSError):
                path.unlink()
