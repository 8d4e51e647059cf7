"""A model in a folder that it may share with other files. Reading one imports no JAX, and runs no code.

Format 1, which every later release must load:

    model.json      format, weights (the subfolder), architecture, training_rows, settings, arrays (the dtype
                    and shape of each), files (the pieces of each, as start, size and CRC-32), and a checksum
    weights-XXXX/   NAME.npy for each array, with bfloat16 as uint16; and the files of `Schema`

The arrays are those of `Architecture.shapes`, "label_counts", and any number of extras, such as those of
`neighbours.keep_rows`. A save fills a new subfolder and then renames model.json into place, so the folder
holds the old model or the new one, whole.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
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
from typing import Any, NamedTuple

import numpy as np

from jslide.data.schema import Schema
from jslide.errors import ModelError
from jslide.io.atomic import locked, replacing, sync_to_disk
from jslide.io.parallel import ordered_map, thread_count
from jslide.nn.architecture import Architecture
from jslide.saved.array_files import Piece, header, is_intact, map_array, write_jobs, write_piece

FORMAT = 1
MANIFEST = "model.json"
COUNTS = "label_counts"

_SUBFOLDER = re.compile(r"weights-[0-9a-f]{16}")
_FILE = re.compile(r"\w+\.(npy|json)", re.ASCII)
_DAMAGE = (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, RecursionError, TokenError)
_PATIENCE_MS = 3_600_000  # for the slowest process to write its rows
_joint_saves = itertools.count()


class Saved(NamedTuple):
    """The arguments of `Model`."""

    architecture: Architecture
    weights: dict[str, Any]
    schema: Schema
    label_counts: np.ndarray
    training_rows: int
    settings: dict[str, Any]
    extras: dict[str, Any]


def has_model(folder: str | os.PathLike[str]) -> bool:
    """Whether a save into `folder` ever finished. The model may have been damaged since."""
    return os.path.lexists(Path(folder, MANIFEST))


def write_model(folder: str | os.PathLike[str], model: Saved, overwrite: bool = False) -> None:
    """If the weights span processes, all of them must call this, with a folder that they share."""
    folder = Path(folder)
    arrays = {**model.extras, **model.weights, COUNTS: model.label_counts}
    shapes = {name: array.shape for name, array in arrays.items()} | model.architecture.shapes()
    for name in model.extras:
        if name in (*model.weights, COUNTS, "idf") or not _FILE.fullmatch(f"{name}.npy") or not shapes[name]:
            raise ValueError(f"the extra array {name!r} needs a plain name of its own, and at least one axis")
    team = _Team(joint=not all(getattr(a, "is_fully_addressable", True) for a in arrays.values()))

    def begin() -> str:
        folder.mkdir(parents=True, exist_ok=True)
        cleanup.enter_context(
            locked(folder / ".save.lock")
        )  # or each save would clear away the other's files
        if has_model(folder) and not overwrite:
            raise ModelError(f"{folder} has a model already. Choose another folder, or pass overwrite=True.")
        _remove_unused(folder)  # what a killed save left may be what fills the disk
        fresh = folder / f"weights-{secrets.token_hex(8)}"
        fresh.mkdir()
        cleanup.callback(_remove_unless_current, fresh)
        for name, array in arrays.items():
            (fresh / f"{name}.npy").write_bytes(header(array.dtype.name, shapes[name]))
        return fresh.name

    def write_rows() -> list[tuple[str, Piece]]:
        def named(name: str, job: Callable[[], Piece]) -> tuple[str, Piece]:
            return f"{name}.npy", job()

        pool = ThreadPoolExecutor(thread_count(), thread_name_prefix="jslide-save")
        try:
            own = [n for n, a in arrays.items() if team.leads or not getattr(a, "is_fully_addressable", True)]
            jobs = [[(n, job) for job in write_jobs(fresh / f"{n}.npy", arrays[n], shapes[n])] for n in own]
            # Files take turns, since a file system may let just one thread at a time write to each.
            turns = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*jobs)))
            futures = [pool.submit(named, *job) for job in turns]
            if team.leads:
                model.schema.save(fresh)
            pieces = [future.result() for future in futures]
        finally:
            pool.shutdown(cancel_futures=True)
        if has_model(folder):  # a power cut must not leave the old model gone and the new one unwritten
            list(ordered_map(sync_to_disk, [*fresh.iterdir(), fresh]))
        return pieces

    def finish() -> None:
        files: dict[str, list[Piece]] = {}
        for name, array in arrays.items():
            files[f"{name}.npy"] = [
                write_piece(fresh / f"{name}.npy", 0, header(array.dtype.name, shapes[name]))
            ]
        for name, piece in itertools.chain.from_iterable(written):
            files[name].append(Piece(*piece))
        for path in fresh.iterdir():
            if path.name not in files and _FILE.fullmatch(path.name):
                files[path.name] = [Piece(0, path.stat().st_size, zlib.crc32(path.read_bytes()))]
        manifest = {
            "format": FORMAT,
            "weights": fresh.name,
            "architecture": dataclasses.asdict(model.architecture),
            "training_rows": model.training_rows,
            "settings": model.settings,
            "arrays": {name: {"dtype": a.dtype.name, "shape": shapes[name]} for name, a in arrays.items()},
            "files": {name: sorted(pieces) for name, pieces in sorted(files.items())},
        }
        _publish(fresh, manifest)
        _remove_unused(folder)

    with contextlib.ExitStack() as cleanup:
        fresh = folder / team.run(lambda: begin() if team.leads else None, folder)[0]
        written = team.run(write_rows, folder)
        team.run(lambda: finish() if team.leads else None, folder)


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


class _Team:
    """The processes that save together. Each stage ends in all of them, or fails in all of them."""

    def __init__(self, joint: bool) -> None:
        self._joint, self.leads = joint, True
        if joint:
            import jax

            self.leads = jax.process_index() == 0
            self._keys = (
                f"jslide/save/{n}/{stage}" for n in [next(_joint_saves)] for stage in itertools.count()
            )

    def run(self, stage: Callable[[], Any], folder: Path) -> list[Any]:
        """What `stage` returned in each process."""
        result = fault = None
        try:
            result = stage()
        except OSError as error:
            kept = " The model that was there is unchanged." if has_model(folder) else ""
            cause = error.strerror or error
            fault = f"cannot save the model in {folder} ({cause}). Make room, or choose another folder.{kept}"
        except ModelError as error:
            fault = str(error)
        outcomes = self._exchange([result, fault]) if self._joint else [[result, fault]]
        if faults := [fault for _, fault in outcomes if fault]:
            raise ModelError(faults[0])
        return [result for result, _ in outcomes]

    def _exchange(self, value: Any) -> list[Any]:
        # Not a collective, which could be reordered against those of a thread that is predicting meanwhile.
        import jax
        from jax._src.distributed import global_state

        client, key = global_state.client, next(self._keys)
        assert client is not None
        client.key_value_set(f"{key}/{jax.process_index()}", json.dumps(value))
        texts = (
            client.blocking_key_value_get(f"{key}/{p}", _PATIENCE_MS) for p in range(jax.process_count())
        )
        return list(map(json.loads, texts))


def _publish(fresh: Path, manifest: dict[str, Any]) -> None:
    manifest = json.loads(json.dumps(manifest, default=_plain))
    manifest["checksum"] = _checksum(manifest)
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in manifest.items())
    with replacing(
        fresh.parent / MANIFEST, partial=fresh / MANIFEST, durable=has_model(fresh.parent)
    ) as path:
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="ascii")


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else os.fspath(value)


def _checksum(manifest: dict[str, Any]) -> int:
    """Of the values and not the text, so that a change of line ends does no harm."""
    facts = {key: value for key, value in manifest.items() if key != "checksum"}
    return zlib.crc32(json.dumps(facts, sort_keys=True).encode())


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
    if isinstance(error, PermissionError):
        return ModelError(f"{path} cannot be read ({error.strerror}). Check its permissions.")
    state = "missing" if isinstance(error, FileNotFoundError) else f"damaged ({error})"
    return ModelError(f"{path} is {state}. Copy the whole model folder again, or train the model anew.")


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not has_model(folder):
        if any(path.name.isdecimal() for path in folder.glob("checkpoints/*")):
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
        manifest = json.loads(path.read_bytes())
        if (
            not isinstance(manifest, dict)
            or type(manifest.get("format")) is not int
            or manifest["format"] < 1
        ):
            raise ValueError("it has no format number")
        if manifest["format"] <= FORMAT:
            if manifest.get("checksum") != _checksum(manifest):
                raise ValueError("its checksum is wrong")
            if not _SUBFOLDER.fullmatch(manifest["weights"]) or not all(
                map(_FILE.fullmatch, manifest["files"])
            ):
                raise ValueError("it names files outside the model")
            return manifest
    except _DAMAGE as error:
        raise _damaged(path, error) from None
    raise ModelError(
        f"{path} has format {manifest['format']}, which is newer than this release reads (up to {FORMAT}). "
        "Upgrade jslide."
    )


def _read_arrays(folder: Path, manifest: dict[str, Any]) -> Saved:
    path = folder / MANIFEST  # follows the file being read, for the message
    try:
        home = folder / manifest["weights"]
        architecture = manifest["architecture"]
        architecture = Architecture(**{**architecture, "hidden": tuple(architecture["hidden"])})
        layouts = {
            name: (facts["dtype"], tuple(facts["shape"])) for name, facts in manifest["arrays"].items()
        }
        files = {name: [Piece(*piece) for piece in pieces] for name, pieces in manifest["files"].items()}
        for name, shape in {**architecture.shapes(), COUNTS: (architecture.labels,)}.items():
            if name not in layouts or layouts[name][1] != shape:
                raise ValueError(f"it lists no {name} of shape {shape}")
        if not all(f"{name}.npy" in files for name in layouts):
            raise ValueError("it lists an array with no file")
        rows, settings = int(manifest["training_rows"]), dict(manifest["settings"])

        for name, pieces in files.items():
            size, expected = (path := home / name).stat().st_size, sum(piece.size for piece in pieces)
            if size != expected:
                raise ValueError(f"it has {size:,} bytes, not {expected:,}")
            if not all(ordered_map(lambda piece: is_intact(path, piece), pieces)):
                raise ValueError("its checksum is wrong")
        arrays = {}
        for name, layout in layouts.items():
            arrays[name] = map_array(path := home / f"{name}.npy", *layout)
    except _DAMAGE as error:
        raise _damaged(path, error) from None
    weights = {name: arrays.pop(name) for name in architecture.shapes()}
    return Saved(architecture, weights, Schema.load(home), arrays.pop(COUNTS), rows, settings, arrays)
