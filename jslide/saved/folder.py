"""A model in a folder that it may share with other files. Reading one runs no code.

Format 2. Every later release must load it, and format 1 too (see `format_1`):

    model.json      format; weights (the subfolder); settings; parts (the kind, config, arrays and rows of
                    each); arrays (the dtype and shape in each file); files (the pieces of each, as start,
                    size and CRC-32); and a checksum
    weights-XXXX/   KIND_NAME.npy for each array, with bfloat16 as uint16; and the files of `Schema`

A compact model's arrays are as `packed` describes them.

A save fills a new subfolder and then renames model.json into place, so the folder holds the old model or the
new one, whole.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import secrets
import shlex
import shutil
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from jslide.data.schema import Schema
from jslide.errors import InputError, ModelError
from jslide.io.atomic import claimed, locked, replacing, sync_to_disk
from jslide.io.parallel import ordered_map, thread_count
from jslide.saved import format_1
from jslide.saved.array_files import Piece, header, is_intact, map_array, write_jobs
from jslide.saved.manifest import read_manifest, write_manifest
from jslide.saved.packed import from_stored, to_stored
from jslide.saved.parts import Part, Saved

FORMAT = 2
MANIFEST = "model.json"

_SUBFOLDER = re.compile(r"weights-[0-9a-f]{16}")
_FILE = re.compile(r"\w+\.(npy|json)", re.ASCII)
_DAMAGE = (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, RecursionError, TokenError)


class ProcessGroup:
    """The processes that save a model together. This one is alone."""

    leads = True

    def exchange(self, value: Any) -> list[Any]:
        """Each process's `value`, which JSON must hold."""
        return [value]


def has_model(folder: str | os.PathLike[str]) -> bool:
    """Whether a save into `folder` ever finished. The model may have been damaged since."""
    return os.path.lexists(Path(folder, MANIFEST))


def check_manifest(folder: Path) -> None:
    """Refuses a folder whose model.json is another program's. A damaged one still has its weights by it."""
    if has_model(folder) and not any(_SUBFOLDER.fullmatch(path.name) for path in folder.iterdir()):
        with contextlib.suppress(ModelError):
            _read_manifest(folder)
            return
        raise ModelError(f"{folder / MANIFEST} is not from jslide. Move it, or choose another folder.")


def write_model(
    folder: str | os.PathLike[str], model: Saved, overwrite: bool = False, group: ProcessGroup | None = None
) -> None:
    """If the weights span processes, all of `group` must call this, with a folder that they share."""
    folder, group = Path(folder), group or ProcessGroup()
    model = model._replace(parts=list(map(to_stored, model.parts)))
    named = [(f"{part.kind}_{name}", part, name) for part in model.parts for name in part.arrays]
    arrays = {stem: part.arrays[name] for stem, part, name in named}
    for stem, array in arrays.items():
        if not _FILE.fullmatch(f"{stem}.npy") or not array.shape:
            raise ValueError(f"the array {stem!r} needs a plain name, and at least one axis")
    shapes = {stem: part.shape(name) for stem, part, name in named}
    headers = {stem: header(array.dtype.name, shapes[stem]) for stem, array in arrays.items()}

    def begin() -> str:
        folder.mkdir(parents=True, exist_ok=True)
        cleanup.enter_context(locked(folder / ".save.lock"))  # saves take turns
        cleanup.enter_context(claimed(folder, may_hold=True))  # but none waits for another process's run
        check_manifest(folder)
        if has_model(folder) and not overwrite:
            raise ModelError(f"{folder} has a model already. Choose another folder, or pass overwrite=True.")
        _remove_unused(folder)  # what a killed save left may be what fills the disk
        fresh = folder / f"weights-{secrets.token_hex(8)}"
        fresh.mkdir()
        cleanup.callback(_remove_unless_current, fresh)
        for name, text in headers.items():
            (fresh / f"{name}.npy").write_bytes(text)
        return fresh.name

    def write_rows() -> list[tuple[str, Piece]]:
        def named(name: str, job: Callable[[], Piece]) -> tuple[str, Piece]:
            return f"{name}.npy", job()

        pool = ThreadPoolExecutor(thread_count(), thread_name_prefix="jslide-save")
        try:
            own = [
                n for n, a in arrays.items() if group.leads or not getattr(a, "is_fully_addressable", True)
            ]
            jobs = [[(n, job) for job in write_jobs(fresh / f"{n}.npy", arrays[n], shapes[n])] for n in own]
            # Files take turns, since a file system may let just one thread at a time write to each.
            turns = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*jobs)))
            futures = [pool.submit(named, *job) for job in turns]
            if group.leads:
                model.schema.save(fresh)
            pieces = [future.result() for future in futures]
        finally:
            pool.shutdown(cancel_futures=True)
        if has_model(folder):  # a power cut must not leave the old model gone and the new one unwritten
            list(ordered_map(sync_to_disk, [*fresh.iterdir(), fresh]))
        return pieces

    def finish() -> None:
        files = {f"{name}.npy": [Piece(0, len(text), zlib.crc32(text))] for name, text in headers.items()}
        for name, piece in itertools.chain.from_iterable(written):
            files[name].append(Piece(*piece))
        for path in fresh.iterdir():
            if path.name not in files and _FILE.fullmatch(path.name):
                files[path.name] = [Piece(0, path.stat().st_size, zlib.crc32(path.read_bytes()))]
        manifest = {
            "format": FORMAT,
            "weights": fresh.name,
            "settings": model.settings,
            "parts": [{**vars(part), "arrays": list(part.arrays)} for part in model.parts],
            "arrays": {name: {"dtype": a.dtype.name, "shape": shapes[name]} for name, a in arrays.items()},
            "files": {name: sorted(pieces) for name, pieces in sorted(files.items())},
        }
        with replacing(folder / MANIFEST, partial=fresh / MANIFEST, durable=has_model(folder)) as path:
            write_manifest(path, manifest)
        _remove_unused(folder)

    with contextlib.ExitStack() as cleanup:
        fresh = folder / _together(group, lambda: begin() if group.leads else None, folder)[0]
        written = _together(group, write_rows, folder)
        _together(group, lambda: finish() if group.leads else None, folder)


def read_model(folder: str | os.PathLike[str]) -> Saved:
    """Checks every byte, and maps the arrays into memory."""
    folder = Path(folder)
    while True:
        manifest = _read_manifest(folder)
        try:
            return _read_arrays(folder, manifest)
        except ModelError:
            if _read_manifest(folder) == manifest:  # otherwise a save has just replaced it
                raise


def model_files(folder: str | os.PathLike[str]) -> list[Path]:
    manifest = _read_manifest(Path(folder))
    return [Path(folder, MANIFEST), *(Path(folder, manifest["weights"], name) for name in manifest["files"])]


def model_bytes(folder: str | os.PathLike[str]) -> int:
    return sum(path.stat().st_size for path in model_files(folder))


def _together(group: ProcessGroup, stage: Callable[[], Any], folder: Path) -> list[Any]:
    """What `stage` returned in each process. It ends in all of them, or fails in all of them."""
    result = fault = None
    try:
        result = stage()
    except OSError as error:
        kept = " The model that was there is unchanged." if has_model(folder) else ""
        cause = error.strerror or error
        fault = f"cannot save the model in {folder} ({cause}). Make room, or choose another folder.{kept}"
    except InputError as error:
        fault = str(error)
    outcomes = group.exchange([result, fault])
    if faults := [fault for _, fault in outcomes if fault]:
        raise ModelError(faults[0])
    return [result for result, _ in outcomes]


def _current(folder: Path) -> str | None:
    return _read_manifest(folder)["weights"] if has_model(folder) else None


def _remove_unused(folder: Path) -> None:
    with contextlib.suppress(ModelError):  # with no telling which is in use, all stay
        current = _current(folder)
        for path in folder.iterdir():
            if _SUBFOLDER.fullmatch(path.name) and path.name != current:
                shutil.rmtree(path, ignore_errors=True)


def _remove_unless_current(fresh: Path) -> None:
    with contextlib.suppress(ModelError):
        if _current(fresh.parent) == fresh.name:
            return
    shutil.rmtree(fresh, ignore_errors=True)


def _damaged(path: Path, error: Exception) -> ModelError:
    if isinstance(error, ModelError):
        return error
    if isinstance(error, PermissionError):
        return ModelError(f"{path} cannot be read ({error.strerror}). Check its permissions.")
    state = "missing" if isinstance(error, FileNotFoundError) else f"damaged ({error})"
    return ModelError(f"{path} is {state}. Copy the whole model folder again, or train the model anew.")


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not has_model(folder):
        if any(folder.glob("checkpoints/[0-9]*/facts.json")):
            raise ModelError(
                f"{folder} has an unfinished run, and no model yet. If it has stopped, finish it with "
                f"python -m jslide.train --resume --out {shlex.quote(str(folder))}"
            )
        if os.path.isdir(folder):
            cause = f"has no {MANIFEST}, so it holds no finished model"
        else:
            cause = "is a file, not a model folder" if os.path.exists(folder) else "does not exist"
        raise ModelError(f"{folder} {cause}. Give the folder that training wrote (its --out).")
    try:
        manifest = read_manifest(path, FORMAT)
        if _SUBFOLDER.fullmatch(manifest["weights"]) and all(map(_FILE.fullmatch, manifest["files"])):
            return manifest
        raise ValueError("it names files outside the model")
    except _DAMAGE as error:
        raise _damaged(path, error) from None


def _read_arrays(folder: Path, manifest: dict[str, Any]) -> Saved:
    path = folder / MANIFEST  # follows the file being read, for the message
    try:
        home, arrays = folder / manifest["weights"], {}
        files = {name: [Piece(*piece) for piece in pieces] for name, pieces in manifest["files"].items()}
        if not all(f"{stem}.npy" in files for stem in manifest["arrays"]):
            raise ValueError("it lists an array with no file")
        for name, pieces in files.items():
            size, expected = (path := home / name).stat().st_size, sum(piece.size for piece in pieces)
            if size != expected:
                raise ValueError(f"it has {size:,} bytes, not {expected:,}")
            if not all(ordered_map(lambda piece: is_intact(path, piece), pieces)):
                raise ValueError("its checksum is wrong")
        for stem, layout in manifest["arrays"].items():
            arrays[stem] = map_array(path := home / f"{stem}.npy", layout["dtype"], tuple(layout["shape"]))
        path = folder / MANIFEST
        parts, settings = _parts(manifest, arrays), dict(manifest["settings"])
    except _DAMAGE as error:
        raise _damaged(path, error) from None
    return Saved(parts, Schema.load(home), settings)


def _parts(manifest: dict[str, Any], arrays: dict[str, np.ndarray]) -> list[Part]:
    if manifest["format"] == 1:
        architecture = format_1.Architecture(**manifest["architecture"])
        weights, counts = (
            {name: arrays.pop(name) for name in architecture.shapes()},
            arrays.pop("label_counts"),
        )
        return format_1.to_parts(architecture, weights, counts, manifest["training_rows"], arrays)
    parts = manifest["parts"]
    return [
        from_stored(Part(**part | {"arrays": {n: arrays[f"{part['kind']}_{n}"] for n in part["arrays"]}}))
        for part in parts
    ]
