"""Checkpoints, through Orbax, which writes a folder under another name and then renames it.

Format 1, which every later release must resume. `checkpoints/N/` holds two Orbax items:

    facts   JSON: version, settings, data (sizes and checksums), devices, progress, has_best, checksums
    arrays  the state's, the tables' and the best weights' arrays, each under its path joined by dots
"""

from __future__ import annotations

import dataclasses
import logging
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jslide.config import Config
from jslide.data.dataset import Dataset
from jslide.errors import ConfigError, ModelError
from jslide.ops import noise
from jslide.training.folder import checkpoint_folder, checkpoint_numbers
from jslide.training.progress import Progress

VERSION = 1
# These may change on resuming: they do not alter the weights, or are checked through the data's checksums.
_FREE_KEYS = frozenset(
    "train test valid filter out init_from features labels backend devices data_on_device checkpoint_seconds "
    "tensorboard cache format test_each_epoch propensity_a propensity_b".split()
)


class Checkpoints:
    def __init__(self, out: Path, config: Config, data: Mapping[str, Dataset | None], devices: int) -> None:
        self._out, self._folder = out, checkpoint_folder(out)
        self._config, self._data, self._devices = config, data, devices
        self._fingerprint: dict[str, Any] | None = None

    def save(self, progress: Progress, trees: Mapping[str, Any]) -> None:
        """The earlier checkpoint is removed only once this one is whole."""
        import orbax.checkpoint as ocp

        arrays, earlier = _flat(trees), checkpoint_numbers(self._out)
        facts = {
            "version": VERSION,
            "settings": self._config.settings(),
            "data": self._describe_data(),
            "devices": self._devices,
            "progress": dataclasses.asdict(progress),
            "has_best": trees["best"] is not None,
            "checksums": {name: _checksum(array) for name, array in arrays.items()},
        }
        items = ocp.args.Composite(facts=ocp.args.JsonSave(facts), arrays=ocp.args.StandardSave(arrays))
        try:
            with _checkpointer() as checkpointer:
                checkpointer.save(self._folder / str(max(earlier, default=0) + 1), items)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            self._remove_all_but(earlier)
            raise OSError(f"cannot write a checkpoint in {self._folder}: {_first_line(error)}") from error
        self._remove_all_but([max(earlier, default=0) + 1])

    def read_progress(self) -> tuple[Progress, bool]:
        """And whether best weights were saved. Refuses a checkpoint of another run."""
        facts = self._restore("facts")
        try:
            if facts["version"] > VERSION:
                raise ModelError(
                    f"{self._folder} has format {facts['version']}, and this release reads up to {VERSION}. "
                    "Upgrade jslide."
                )
            self._refuse_another_run(facts)
            return Progress(**facts["progress"]), facts["has_best"]
        except (KeyError, TypeError) as error:
            raise self._damaged(error) from None

    def read_arrays(self, shapes: Mapping[str, Any]) -> dict[str, Any]:
        """`shapes` are trees like those that were saved, with the shardings wanted."""
        import orbax.checkpoint as ocp

        wanted = _flat(shapes)
        arrays, checksums = self._restore("arrays", ocp.args.StandardRestore(wanted)), self._restore("facts")["checksums"]
        for name in wanted:
            if _checksum(arrays[name]) != checksums.get(name):
                raise self._damaged(ValueError(f"{name} fails its checksum"))
        return jax.tree.unflatten(jax.tree.structure(shapes), [arrays[name] for name in wanted])

    def _restore(self, item: str, how: Any = None) -> Any:
        import orbax.checkpoint as ocp

        items = ocp.args.Composite(**{item: how or ocp.args.JsonRestore()})
        try:
            with _checkpointer() as checkpointer:
                return checkpointer.restore(self._folder / str(max(checkpoint_numbers(self._out))), items)[item]
        except Exception as error:  # Orbax and TensorStore raise many kinds, down to a bare Exception
            raise self._damaged(error) from None

    def _refuse_another_run(self, facts: Mapping[str, Any]) -> None:
        remedy = "Resume it as it was started, or start again with --overwrite."
        for part, now in self._describe_data().items():
            if (then := facts["data"].get(part)) != now:
                raise ConfigError(f"the checkpoint's {part} data was {then}, but now it is {now}. {remedy}")
        changes = differences(facts["settings"], self._config.settings())
        if facts["devices"] != self._devices:
            changes.append(f"devices = {facts['devices']}, and now {self._devices}")
        if changes:
            raise ConfigError(f"the checkpoint has {'; '.join(changes)}. {remedy}")

    def _describe_data(self) -> dict[str, Any]:
        if self._fingerprint is None:
            self._fingerprint = {part: _describe(data) for part, data in self._data.items()}
        return self._fingerprint

    def _remove_all_but(self, numbers: list[int]) -> None:
        if jax.process_index() == 0 and self._folder.is_dir():
            for path in self._folder.iterdir():
                if path.name not in map(str, numbers):
                    shutil.rmtree(path, ignore_errors=True)

    def _damaged(self, error: Exception) -> ModelError:
        return ModelError(
            f"the checkpoint in {self._folder} is damaged ({_first_line(error)}). "
            "Restore it from a copy, or start again with --overwrite."
        )


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The settings that would train another model."""
    keys = (key for key in then if key not in _FREE_KEYS and then[key] != now.get(key))
    return [f"{key} = {then[key]}, and now {now.get(key)}" for key in keys]


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    logging.getLogger("absl").setLevel(logging.CRITICAL)  # what matters is raised
    return ocp.Checkpointer(ocp.CompositeCheckpointHandler())


def _flat(trees: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(trees)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _checksum(array: jax.Array) -> int:
    return int(_sum_of_hashes(jax.device_put(array, array.sharding.with_memory_kind("device"))))


@jax.jit
def _sum_of_hashes(array: jax.Array) -> jax.Array:
    words = jax.lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}")
    return noise.mix(words.astype(jnp.uint32)).sum(dtype=jnp.uint32)


def _describe(data: Dataset | None) -> str:
    if data is None:
        return "absent"
    checksum = 0
    for matrix in (data.features, data.labels):
        for array in (matrix.indptr, matrix.indices, matrix.data):
            checksum = zlib.crc32(np.ascontiguousarray(array), checksum)
    (rows, features), labels = data.features.shape, data.labels.shape[1]
    return f"{rows} rows, {features} features, {labels} labels (checksum {checksum:08x})"


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(" [")[0][:300] or type(error).__name__
