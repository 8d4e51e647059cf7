"""What a checkpoint says of its run, and whether a command is that run. This file imports no JAX."""

from __future__ import annotations

import dataclasses
import json
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from jslide.config.keys import KEYS, Config
from jslide.data.dataset import Dataset
from jslide.data.schema import Schema
from jslide.errors import ConfigError, ModelError
from jslide.io.options import STORED_ONLY
from jslide.storage.manifest import read_manifest
from jslide.storage.migrations.checkpoints import completed_settings
from jslide.storage.run_folder import FACTS, checkpoint_folder, checkpoint_numbers

FORMAT = 3
_REMEDY = "Resume it as it was started, or start again with --overwrite."

# These may change on resuming: they are about the machine or the report, or are checked through the data.
FREE_KEYS = frozenset(
    {"train", "test", "valid", "filter", "out", "init_from", "features", "labels", "format", "encoding"}
    | {"backend", "devices", "data_on_device", "cache", "checkpoint_seconds", "tensorboard"}
    | {"test_each_epoch", "propensity_a", "propensity_b"}
)


def resumed_config(config: Config, out: Path) -> Config:
    """`config` with its unset keys as the checkpoint in `out` has them, whatever the defaults are now."""
    if not checkpoint_numbers(out):
        return config
    facts = read_facts(out)
    inherited, changes = inherit_settings(config, facts["settings"], facts["unset"])
    if changes:
        raise ConfigError(f"the checkpoint has {'; '.join(changes)}. {_REMEDY}")
    return inherited


def inherit_settings(
    config: Config, settings: Mapping[str, Any], unset: Collection[str]
) -> tuple[Config, list[str]]:
    """`config` under an earlier run's `settings`, and its conflicts with them. `unset` were defaults then."""
    now, unset_now = config.settings(), unset_keys(config)
    then = {k: v for k, v in completed_settings(settings).items() if k in now and k not in FREE_KEYS}
    # A key at its default may have been asked for, so it gives way only to what was a default as well.
    gives_way = {key for key in unset_now if now[key] is None or key in unset or key not in settings}
    gives_way.update(STORED_ONLY)
    # Its content is checked instead.
    if config.label_text_file and then["label_text"] not in ("auto", "none"):
        del then["label_text"]
    changed = [key for key in then if then[key] != now[key] and key not in gives_way]
    changes = [f"{key} = {json.dumps(then[key])}, and now {json.dumps(now[key])}" for key in changed]
    return config if changes else dataclasses.replace(config, **then), changes


def check_sources(out: Path, sources: Mapping[str, str]) -> None:
    """Refuses the checkpoint of a run on other data."""
    for part, then in read_facts(out)["sources"].items():
        if then != sources[part]:
            raise ConfigError(f"the checkpoint's {part} was {then}, but now it is {sources[part]}. {_REMEDY}")


def unset_keys(config: Config) -> list[str]:
    defaults = Config()
    return [key for key in KEYS if getattr(config, key) == getattr(defaults, key)]


def describe_data(data: Dataset | None, is_text: bool) -> str:
    """Part of the format. The values of text are left out, since their last bits depend on the machine."""
    if data is None:
        return "absent"
    x, y, checksum = data.features, data.labels, 0
    for ids in (x.indptr, x.indices[: x.nnz], y.indptr, y.indices[: y.nnz]):
        checksum = zlib.crc32(np.ascontiguousarray(ids, "<i4").data, checksum)
    if not is_text:
        checksum = zlib.crc32(np.ascontiguousarray(x.data[: x.nnz], "<f4").data, checksum)
    return f"{x.shape[0]} rows, {x.shape[1]} features, {y.shape[1]} labels (checksum {checksum:08x})"


def describe_label_text(features: csr_matrix | None, is_text: bool) -> str:
    return describe_data(None if features is None else Dataset(features, features[:, :0]), is_text)


def describe_names(schema: Schema) -> str:
    """Two files may number other words and labels alike."""
    names = [*(schema.label_names or ()), *(schema.featurizer.vocabulary if schema.featurizer else ())]
    return f"of checksum {zlib.crc32(json.dumps(names).encode()):08x}"


def latest(out: Path) -> Path:
    return checkpoint_folder(out) / str(max(checkpoint_numbers(out)))


def read_facts(out: Path) -> dict[str, Any]:
    try:
        return read_manifest(latest(out) / FACTS, FORMAT)
    except (OSError, ValueError, RecursionError) as error:
        raise error if isinstance(error, ModelError) else damaged(out, error) from None


def damaged(out: Path, error: Exception) -> ModelError:
    return ModelError(
        f"the checkpoint in {latest(out)} is damaged ({first_line(error)}). "
        "Restore it from a copy, or start again with --overwrite."
    )


def first_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error).partition("\n")[0].partition(" [")[0][:400] or type(error).__name__
