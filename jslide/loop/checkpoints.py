"""Checkpoints. Each is written under another name and then renamed, so it is whole or absent.

Format 3. Every later release must resume it. `checkpoints/N/` holds:

    facts.json  format; settings; unset (the keys left to their defaults); sources (what the data was);
                devices; progress; arrays (each one's shape and dtype); files (each one's CRC-32); a checksum
    arrays/     an Orbax tree with each array under its path in the `TrainState` ("state."), its `Totals`
                ("totals."), the sampler's state ("sampler."), and any best weights ("best.")
    fold-N.npz  the shortlists of each finished fold's held-out rows; facts.json has their number, "folds"
    encoder.npz a pretrained encoder's weights and label vectors, once it is tuned. Then facts.json has its
                progress as "encoder". Until then that is null, and the rest is the encoder's own state
"""

from __future__ import annotations

import dataclasses
import io
import math
import os
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jslide.io.atomic import replacing, sync_to_disk
from jslide.io.parallel import ordered_map
from jslide.loop import resuming
from jslide.loop.engine import Engine
from jslide.loop.progress import Progress
from jslide.loop.validation import Weights, copy_to_host, weights_of
from jslide.ops import processes
from jslide.storage.manifest import write_manifest
from jslide.storage.migrations.checkpoints import folds_of_format_2, name_in_format_1
from jslide.storage.run_folder import (
    ARRAYS,
    FACTS,
    PARTIAL,
    checkpoint_folder,
    checkpoint_numbers,
    remove_checkpoints,
)

Arrays: TypeAlias = dict[str, np.ndarray]

_CARRIED = "encoder.npz"
_UNREADABLE = -1


class Checkpoints:
    """Of `engine`, in the run's folder `out`. All processes must make the same calls."""

    def __init__(self, out: Path, engine: Engine) -> None:
        self._out, self._folder, self._engine = out, checkpoint_folder(out), engine

    def save(
        self,
        facts: dict[str, Any],
        progress: Progress,
        best: Weights | None,
        folds: list[Arrays],
        carried: Any,
    ) -> None:
        """The earlier checkpoint is removed only once this one is whole."""
        state, totals, sampler = self._engine.get()
        arrays = _flat({"state": state, "totals": totals, "sampler": sampler, "best": best})
        partial = self._folder / PARTIAL
        facts = facts | {
            "folds": len(folds),
            "devices": self._engine.shards.count,
            "progress": dataclasses.asdict(progress),
            "arrays": {name: _layout(array) for name, array in arrays.items()},
        }

        def begin() -> None:
            # What a killed save left may be what fills the disk.
            remove_checkpoints(self._out, keep_latest=True)
            partial.mkdir(parents=True)
            fold: Any  # or mypy takes its arrays for savez's own keywords
            for number, fold in enumerate(folds):
                np.savez(partial / f"fold-{number}.npz", **fold)
            if carried:
                np.savez(partial / _CARRIED, **carried)

        def finish() -> None:
            number = max(checkpoint_numbers(self._out), default=0) + 1
            with replacing(self._folder / str(number), partial=partial, durable=True):
                write_manifest(partial / FACTS, {"format": resuming.FORMAT, **facts})
                sync_to_disk(partial / FACTS)

        try:
            _by_first_process(begin)
            _write(partial / ARRAYS, arrays)
            files = (path.relative_to(partial).as_posix() for path in partial.rglob("*") if path.is_file())
            facts["files"] = _checksums(partial, sorted(files))
            if _UNREADABLE in facts["files"].values():
                raise OSError("its files cannot be read back")
            _by_first_process(finish)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            raise OSError(f"cannot write a checkpoint in {self._folder} ({_cause(error)})") from error
        finally:
            if jax.process_index() == 0:
                remove_checkpoints(self._out, keep_latest=True)

    def restore(self) -> tuple[Progress, Weights | None, list[Arrays]]:
        """Replaces the state of an engine that has started. Also gives the rest of what was saved."""
        engine, facts = self._engine, resuming.read_facts(self._out)
        for name, checksum in _checksums(resuming.latest(self._out), list(facts["files"])).items():
            if checksum != facts["files"][name]:
                failure = "is missing or unreadable" if checksum == _UNREADABLE else "fails its checksum"
                raise resuming.damaged(self._out, ValueError(f"{name} {failure}"))
        (state, totals, sampler), weights, best = engine.get(), weights_of(engine.network), None
        engine.release()
        if any(name.startswith("best.") for name in facts["arrays"]):  # first, while the devices have room
            best = copy_to_host(self._read({"best": weights}, facts)["best"])
        trees = {"state": state, "totals": totals, "sampler": sampler}
        fits = facts["devices"] == engine.shards.count and facts["format"] > 1
        engine.set(**trees | self._read({n: t for n, t in trees.items() if fits or n != "sampler"}, facts))
        if not fits:
            engine.rebuild()
        folds = [_read_npz(self._out, f"fold-{number}.npz") for number in range(facts.get("folds", 0))]
        folds += folds_of_format_2(facts, lambda name: _read_npz(self._out, name))
        return Progress(**facts["progress"]), best, folds

    def _read(self, trees: Any, facts: dict[str, Any]) -> Any:
        """`trees` with the saved arrays in place of their own, which are freed."""
        import orbax.checkpoint as ocp

        own, saved = _flat(trees), facts["arrays"]
        sources = {name: name_in_format_1(name) if facts["format"] == 1 else name for name in own}
        sources = {name: source for name, source in sources.items() if source in saved}
        how = {}
        for name, source in sources.items():
            # Rows of padding, which are zero, come or go with the number of devices.
            shape = (len(own[name]), *saved[source]["shape"][1:]) if own[name].ndim else None
            how[source] = ocp.ArrayRestoreArgs(sharding=own[name].sharding, global_shape=shape, strict=False)
            own[name].delete()
        try:
            with _checkpointer() as checkpointer:
                request = ocp.args.PyTreeRestore(
                    dict.fromkeys(how, 0), restore_args=how, partial_restore=True
                )
                arrays = checkpointer.restore(resuming.latest(self._out) / ARRAYS, request)
        except Exception as error:  # Orbax and TensorStore raise many kinds, down to a bare Exception
            if isinstance(error, MemoryError) or str(error).startswith("RESOURCE_EXHAUSTED"):
                raise
            raise resuming.damaged(self._out, error) from None
        own |= {name: _shaped(arrays[source], own[name].shape) for name, source in sources.items()}
        return jax.tree.unflatten(jax.tree.structure(trees), list(own.values()))


def read_carried(out: Path) -> Arrays:
    return _read_npz(out, _CARRIED)


def _read_npz(out: Path, name: str) -> Arrays:
    try:
        return dict(np.load(io.BytesIO((resuming.latest(out) / name).read_bytes())))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise resuming.damaged(out, error) from None


def _write(folder: Path, arrays: dict[str, jax.Array]) -> None:
    import orbax.checkpoint as ocp

    with _checkpointer() as checkpointer:
        checkpointer.save(folder, ocp.args.PyTreeSave(arrays))


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler())


def _by_first_process(work: Callable[[], None]) -> None:
    """The others wait for it, and fail if it does."""
    failure = None
    try:
        if jax.process_index() == 0:
            work()
    except OSError as error:
        failure = error
    if processes.gather(failure is not None).any():
        raise failure or OSError("the first process failed")


def _cause(error: Exception) -> str:
    """TensorStore buries the system's own words in a long chain of contexts."""
    known = (os.strerror(number) for number in range(1, 134))
    return max((words for words in known if words in str(error)), key=len, default=resuming.first_line(error))


def _flat(trees: Any) -> dict[str, Any]:
    """Each array under its path, without the step from a Flax variable to its value."""
    leaves = jax.tree.leaves_with_path(trees)
    paths = (
        [key for key in path if getattr(key, "name", None) not in ("value", "raw_value")]
        for path, _ in leaves
    )
    names = (jax.tree_util.keystr(tuple(path), simple=True, separator=".") for path in paths)
    return dict(zip(names, (leaf for _, leaf in leaves), strict=True))


def _shaped(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Format 1 has one step count for all, moments that are always matrices, and a bias that never is."""
    if not shape:
        return jnp.copy(array)
    return array.reshape(shape) if array.size == math.prod(shape) else jnp.broadcast_to(array, shape)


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
