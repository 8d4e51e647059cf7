"""Checkpoints. Each is written under another name and then renamed, so it is whole or absent.

Format 1, which every later release must resume. `checkpoints/N/` holds:

    facts.json  format; settings; unset (the keys left to their defaults); sources (what the data was);
                devices; progress; arrays (each one's shape and dtype); files (each one's CRC-32); a checksum
    arrays/     an Orbax tree with each array under its path: "state.weights.NAME", "state.moments.NAME.I",
                "state.step", any "best.NAME", and the rest of the state and the tables

Only the arrays named there are needed. The others are used if they still fit, and otherwise made anew.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
import shutil
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jslide.io.atomic import sync_to_disk
from jslide.io.parallel import ordered_map
from jslide.training import processes, resuming
from jslide.training.engine import Engine
from jslide.training.folder import checkpoint_folder, checkpoint_numbers
from jslide.training.progress import Progress
from jslide.training.validation import Weights, copy_to_host

_PARTIAL, _ARRAYS = "partial", "arrays"
_NEEDED = ("weights", "moments", "step")
_UNREADABLE = -1


class Checkpoints:
    """Of `engine`, in the run's folder `out`. All processes must make the same calls."""

    def __init__(self, out: Path, engine: Engine) -> None:
        self._out, self._folder, self._engine = out, checkpoint_folder(out), engine

    def save(self, facts: dict[str, Any], progress: Progress, best: Weights | None) -> None:
        """The earlier checkpoint is removed only once this one is whole."""
        arrays = _flat({"state": self._engine.state, "tables": self._engine.tables, "best": best})
        partial = self._folder / _PARTIAL
        facts = facts | {
            "devices": self._engine.plan.shards,
            "progress": dataclasses.asdict(progress),
            "arrays": {name: _layout(array) for name, array in arrays.items()},
        }

        def begin() -> None:
            self._keep_only_latest()  # what a killed save left may be what fills the disk
            partial.mkdir(parents=True)

        def finish() -> None:
            resuming.write_facts(partial, facts)
            partial.rename(self._folder / str(max(checkpoint_numbers(self._out), default=0) + 1))
            # A power cut must not undo the rename after the earlier checkpoint has gone.
            with contextlib.suppress(OSError):
                sync_to_disk(self._folder)

        try:
            _by_first_process(begin)
            _write(partial / _ARRAYS, arrays)
            files = (path for path in partial.rglob("*") if path.is_file())
            facts["files"] = _checksums(
                partial, sorted(path.relative_to(partial).as_posix() for path in files)
            )
            if _UNREADABLE in facts["files"].values():
                raise OSError("its files cannot be read back")
            _by_first_process(finish)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            raise OSError(f"cannot write a checkpoint in {self._folder} ({_cause(error)})") from error
        finally:
            if jax.process_index() == 0:
                self._keep_only_latest()

    def restore(self) -> tuple[Progress, Weights | None]:
        """Replaces the state and tables of an engine that has started. Also gives the best weights."""
        engine, facts = self._engine, resuming.read_facts(self._out)
        saved = facts["arrays"]
        for name, checksum in _checksums(resuming.latest(self._out), list(facts["files"])).items():
            if checksum != facts["files"][name]:
                fault = "is missing or unreadable" if checksum == _UNREADABLE else "fails its checksum"
                raise resuming.damaged(self._out, ValueError(f"{name} {fault}"))

        def fits(tree: Any) -> bool:
            return all(_layout(x) == saved.get(name) for name, x in _flat(tree).items())

        parts = engine.state._asdict()
        fresh = {n: part for n, part in parts.items() if n not in _NEEDED and not fits({"state": {n: part}})}
        wanted = {"state": _abstract({name: part for name, part in parts.items() if name not in fresh})}
        if facts["devices"] == engine.plan.shards and fits({"tables": engine.tables}):
            wanted["tables"] = _abstract(engine.tables)
        state_type = type(engine.state)
        del parts
        engine.release()

        best = None
        if any(name.startswith("best.") for name in saved):  # first, while the devices have room for it
            best = copy_to_host(self._read({"best": wanted["state"]["weights"]})["best"])
        trees = self._read(wanted)
        engine.state, engine.tables = state_type(**trees["state"], **fresh), trees.get("tables")
        if "tables" not in trees:
            engine.build_tables()
        return Progress(**facts["progress"]), best

    def _read(self, wanted: Any) -> Any:
        """Rows of padding, which are zero, come or go with the number of devices."""
        import orbax.checkpoint as ocp

        shapes = _flat(wanted)
        how = {
            name: ocp.ArrayRestoreArgs(sharding=x.sharding, global_shape=x.shape, strict=False)
            for name, x in shapes.items()
        }
        try:
            with _checkpointer() as checkpointer:
                request = ocp.args.PyTreeRestore(shapes, restore_args=how, partial_restore=True)
                arrays = checkpointer.restore(resuming.latest(self._out) / _ARRAYS, request)
        except Exception as error:  # Orbax and TensorStore raise many kinds, down to a bare Exception
            if isinstance(error, MemoryError) or str(error).startswith("RESOURCE_EXHAUSTED"):
                raise
            raise resuming.damaged(self._out, error) from None
        return jax.tree.unflatten(jax.tree.structure(wanted), [arrays[name] for name in shapes])

    def _keep_only_latest(self) -> None:
        for number in sorted(checkpoint_numbers(self._out))[:-1]:
            shutil.rmtree(self._folder / str(number), ignore_errors=True)
        shutil.rmtree(self._folder / _PARTIAL, ignore_errors=True)


def _write(folder: Path, arrays: dict[str, jax.Array]) -> None:
    import orbax.checkpoint as ocp

    _ignore_abandoned_writes()
    with _checkpointer() as checkpointer:
        checkpointer.save(folder, ocp.args.PyTreeSave(arrays))


@functools.cache
def _ignore_abandoned_writes() -> None:
    """When one write fails Orbax closes its event loop, and TensorStore prints a traceback for each other."""
    show = sys.unraisablehook

    def hook(fault: Any) -> None:
        if not (fault.exc_type is RuntimeError and str(fault.exc_value) == "Event loop is closed"):
            show(fault)

    sys.unraisablehook = hook


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    logging.getLogger("absl").setLevel(logging.CRITICAL)  # what matters is raised
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler())


def _by_first_process(work: Callable[[], None]) -> None:
    """The others wait for it, and fail if it does."""
    fault = None
    try:
        if jax.process_index() == 0:
            work()
    except OSError as error:
        fault = error
    if processes.gather(fault is not None).any():
        raise fault or OSError("the first process failed")


def _cause(error: Exception) -> str:
    """TensorStore buries the system's own words in a long chain of contexts."""
    known = (os.strerror(number) for number in range(1, 134))
    return max((words for words in known if words in str(error)), key=len, default=resuming.first_line(error))


def _flat(trees: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(trees)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _abstract(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)


def _layout(array: jax.Array) -> dict[str, Any]:
    return {"shape": list(array.shape), "dtype": array.dtype.name}


def _checksums(folder: Path, names: list[str]) -> dict[str, int]:
    """Orbax does not notice every kind of damage. The processes share the reading."""

    def own(number: int) -> int:
        checksum = 0
        if number % jax.process_count() == jax.process_index():
            try:
                with open(folder / names[number], "rb") as file:
                    while block := file.read(1 << 22):
                        checksum = zlib.crc32(block, checksum)
            except OSError:
                return _UNREADABLE
        return checksum

    checksums = processes.gather(*ordered_map(own, range(len(names)))).sum(axis=0)
    return dict(zip(names, checksums.tolist(), strict=True))
