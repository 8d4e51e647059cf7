"""A model in a folder that it may share with other files. Reading one runs no code.

Format 3. Every later release must load it:

    model.json      format; weights (the subfolder); settings; model (its tree, with {"$array": NAME} for each
                    array); arrays (the dtype and shape in each file); files (the pieces of each, as start,
                    size and CRC-32); and a checksum
    weights-XXXX/   NAME.npy for each array, with bfloat16 as uint16; and the files of `Schema`

A save fills a new subfolder and then renames model.json into place, so the folder holds the old model or the
new one, whole.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shlex
import shutil
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from jslide.data.schema import Schema
from jslide.errors import ModelError
from jslide.io.atomic import claimed, locked, replacing, sync_to_disk
from jslide.io.parallel import ordered_map
from jslide.storage.array_files import Piece, is_intact, map_array, slices_of, write_piece
from jslide.storage.manifest import read_manifest, write_manifest
from jslide.storage.migrations import format_1, format_2
from jslide.storage.trees import FORMAT, Saved, Tree, map_arrays

_ARRAY = "$array"
MANIFEST = "model.json"

_SUBFOLDER = re.compile(r"weights-[0-9a-f]{16}")
_FILE = re.compile(r"\w+\.(npy|json)", re.ASCII)
_DAMAGE = (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, RecursionError, TokenError)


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


def write_model(folder: str | os.PathLike[str], saved: Saved, overwrite: bool = False) -> None:
    folder = Path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Saves take turns, but none waits for another process's run.
        with locked(folder / ".save.lock"), claimed(folder, may_hold=True):
            check_manifest(folder)
            if has_model(folder) and not overwrite:
                raise ModelError(
                    f"{folder} has a model already. Choose another folder, or pass overwrite=True."
                )
            _remove_unused(folder)  # what a killed save left may be what fills the disk
            (fresh := folder / f"weights-{secrets.token_hex(8)}").mkdir()
            try:
                _write(fresh, saved, replaces=has_model(folder))
            finally:
                _remove_unless_current(fresh)
            _remove_unused(folder)
    except OSError as error:
        kept = " The model that was there is unchanged." if has_model(folder) else ""
        raise ModelError(
            f"cannot save the model in {folder} ({error.strerror or error}). Make room, or choose another "
            f"folder.{kept}"
        ) from None


def _write(fresh: Path, saved: Saved, replaces: bool) -> None:
    arrays: dict[str, np.ndarray] = {}

    def noted(path: str, array: np.ndarray) -> dict[str, str]:
        arrays[name := path.removeprefix("components_")] = array
        (fresh / f"{name}.npy").touch(exist_ok=False)
        return {_ARRAY: name}

    tree = map_arrays(noted, saved.model)
    saved.schema.save(fresh)
    files = {
        path.name: [Piece(0, len(content), zlib.crc32(content))] if (content := path.read_bytes()) else []
        for path in sorted(fresh.iterdir())
    }
    jobs = [(fresh / f"{name}.npy", *part) for name, array in arrays.items() for part in slices_of(array)]
    jobs.sort(key=lambda job: job[1])  # files take turns, as some file systems let one thread write to each
    for (path, *_), piece in zip(jobs, ordered_map(lambda job: write_piece(*job), jobs), strict=True):
        files[path.name].append(piece)
    if replaces:  # a power cut must not leave the old model gone and the new one unwritten
        list(ordered_map(sync_to_disk, [*fresh.iterdir(), fresh]))
    manifest = {
        "format": FORMAT,
        "weights": fresh.name,
        "settings": saved.settings,
        "model": tree,
        "arrays": {name: {"dtype": a.dtype.name, "shape": a.shape} for name, a in arrays.items()},
        "files": files,
    }
    with replacing(fresh.with_name(MANIFEST), partial=fresh / MANIFEST, durable=replaces) as path:
        write_manifest(path, manifest)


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
        return _as_saved(manifest, arrays, Schema.load(home))
    except _DAMAGE as error:
        raise _damaged(path, error) from None


def _as_saved(manifest: dict[str, Any], arrays: dict[str, np.ndarray], schema: Schema) -> Saved:
    def filled(tree: Tree) -> Tree:
        if isinstance(tree, dict):
            return arrays[tree[_ARRAY]] if _ARRAY in tree else {key: filled(x) for key, x in tree.items()}
        return list(map(filled, tree)) if isinstance(tree, list) else tree

    if manifest["format"] == FORMAT:
        return Saved(filled(manifest["model"]), schema, dict(manifest["settings"]))
    if manifest["format"] == 1:
        parts = format_1.to_parts(manifest["architecture"], arrays, manifest["training_rows"])
    else:
        parts = format_2.read_parts(manifest["parts"], arrays)
    return format_2.to_saved(parts, schema, manifest["settings"])
