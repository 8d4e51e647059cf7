"""Refuses a network that cannot fit, before anything large is allocated."""

from __future__ import annotations

import dataclasses
import json
import logging
import math
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jslide.components.network.architecture import Architecture
from jslide.config import Resolved
from jslide.data.dataset import Dataset
from jslide.errors import ConfigError
from jslide.loop.feed import BatchLayout, Examples
from jslide.loop.memory import free_bytes, host_free_bytes, shares_host_memory, state_bytes, weight_bytes
from jslide.lsh.per_row import PerRowSampler
from jslide.nn.dual_encoder import DualEncoder
from jslide.nn.network import Network
from jslide.nn.variables import SamplerState
from jslide.ops import processes
from jslide.ops.backend import current_backend
from jslide.ops.embedding import is_nearly_dense

logger = logging.getLogger("jslide")

_FEW_IDS = 100_000  # so many cost little, even if unused
_MINING_WORDS = 20  # for a label: its new neighbours, and its codes and slots in the hash tables


def check(architecture: Architecture, data: Dataset, config: Resolved) -> bool:
    """Whether the data should live on the device. Raises if the run would not fit."""
    network, needed = architecture.shapes(), _run_bytes(architecture, data, config)
    shards, data_bytes = network.head.shards, 8 * (data.features.nnz + data.labels.nnz)
    free = free_bytes(shards, needed + data_bytes)
    resident = 2 * data_bytes < free - needed if config.data_on_device is None else config.data_on_device
    if needed + resident * data_bytes > free:
        raise ConfigError(
            f"training {data.labels.shape[1]:,} labels and {data.features.shape[1]:,} features at width "
            f"{architecture.head['width']} needs about {_size(needed + resident * data_bytes)} a device, and "
            f"{_size(free)} is free. {''.join(hint + ' ' for hint in _stray_ids(data))}"
            f"{_remedy(architecture, data, config, free)}"
        )
    if _validates(config) and not shares_host_memory() and free < 2 * needed + weight_bytes(network):
        best = weight_bytes(network) * shards.count // jax.process_count()
        if best > (free := int(processes.gather(host_free_bytes()).min())):
            raise ConfigError(
                f"validation keeps the best weights on the host, which takes {_size(best)}, and "
                f"{_size(free)} is free there. Train without it: --set valid_rows=0, and no --valid."
            )
    if not data.declared:
        for hint in _stray_ids(data):
            logger.warning(hint)
    return resident


def check_disk(
    architecture: Architecture, data: Dataset, config: Resolved, out: Path, more_bytes: int = 0
) -> None:
    """Before training, since a model that cannot be saved is all lost."""
    network = architecture.shapes()
    needed = _saved_bytes(network, config) * network.head.shards.count + 8 * data.labels.shape[1] + more_bytes
    needed += 8 * config.ranker * (data.features.shape[1] + data.features.nnz // 8)  # the cues
    if config.neighbours:  # the kept rows, their index and cues, and their vectors
        needed += (
            16 * data.features.nnz
            + 4 * data.labels.nnz
            + 84 * data.labels.shape[0]
            + 40 * data.features.shape[1]
        )
    usage = shutil.disk_usage(next(path for path in (out, *out.absolute().parents) if path.exists()))
    # A mounted object store may report no size at all.
    if needed > (free := int(processes.gather(usage.free if usage.total else 1 << 62).min())):
        raise ConfigError(
            f"the model will take about {_size(needed)}, and the disk of {out} has {_size(free)} free. "
            "Make room, or choose another --out."
        )


def needed_bytes(architecture: Architecture, data: Dataset, config: Resolved) -> int:
    """An estimate for one device: weights, moments, hash tables and a step's temporary arrays."""
    network, hidden = architecture.shapes(), architecture.encoder["hidden"]
    layout = BatchLayout.of(Examples(data.features, data.labels), config.batch_size)
    shards, batch_size, (entries, true) = network.head.shards, layout.size, map(int, layout.capacities)  # type: ignore[arg-type]
    sampler = architecture.head["sampler"].for_shard(shards.count)
    features = shards.block(data.features.shape[1])
    if isinstance(network.encoder, DualEncoder):  # their gradient has at most a position for each feature
        entries += min(network.encoder.capacity(config.active_labels), features)
    copies = 6 if current_backend() == "xla" else 2  # XLA gathers and rewrites each moment's rows
    words = (2 if jax.default_backend() == "cpu" else copies) * entries * hidden[0]  # a CPU, a few at a time
    if is_nearly_dense(batch_size, entries, features) and data.label_features is None:
        words = features * (copies * hidden[0] + batch_size)
    if isinstance(sampler, PerRowSampler):
        words += 8 * batch_size * (sampler.capacity + sampler.family.tables * sampler.bucket_capacity)
        words += sampler.labels * hidden[-1] + features * hidden[0]  # dense gradients
    else:
        slots = min(sampler.labels, getattr(sampler, "negatives", sampler.labels) + true)
        words += slots * (copies * hidden[-1] + copies // 2 * batch_size)
    words += _MINING_WORDS * shards.block(data.labels.shape[1]) * bool(network.near_labels)
    # A rebuild holds two sets of hash tables, and Adam two moments of each dense weight.
    return (
        state_bytes(network)
        + state_bytes(network, SamplerState)
        + 2 * state_bytes(network, nnx.Param)
        + 4 * words
    )


def _validates(config: Resolved) -> bool:
    return bool(config.valid or config.valid_rows)


def _run_bytes(architecture: Architecture, data: Dataset, config: Resolved) -> int:
    """On a CPU, the best weights and the label counts take the same memory as the rest."""
    network = architecture.shapes()
    trained, saved = weight_bytes(network), _saved_bytes(network, config)
    on_host = _validates(config) * trained + 8 * network.head.shards.block(data.labels.shape[1])
    at_end = trained + saved
    return max(needed_bytes(architecture, data, config), at_end) + shares_host_memory() * on_host


def _saved_bytes(network: Network, config: Resolved) -> int:
    """Of the weights on one device, as the model holds them."""
    saved = 1 if config.saved_dtype == "int8" else jnp.dtype(config.saved_dtype).itemsize
    return weight_bytes(network) * saved // network.encoder.table.weights.dtype.itemsize


def _stray_ids(data: Dataset) -> Iterator[str]:
    for noun, matrix, line in (
        ("label", data.labels, data.largest_label_line),
        ("feature", data.features, data.largest_feature_line),
    ):
        if matrix.shape[1] > max(100 * matrix.nnz, _FEW_IDS):
            largest = int(matrix.indices.max(initial=0))
            place = f"line {line}" if line else "the data"
            cause = "the header" if largest + 1 < matrix.shape[1] else f"the {noun} id {largest} in {place}"
            yield f"Nearly all of the {noun}s never occur: check {cause}, or number them from 0."


def _remedy(architecture: Architecture, data: Dataset, config: Resolved, free: int) -> str:
    savings: dict[str, Any] = {}
    for saving in _savings(architecture, data, config):
        savings |= {key: value for key, value in saving.items() if value != getattr(config, key)}
        smaller = dataclasses.replace(config, **savings)
        if savings and _run_bytes(Architecture.of(smaller, data), data, smaller) <= free:
            words = (key + "=" + re.sub('[ "]', "", json.dumps(value)) for key, value in savings.items())
            return f"It would fit with --set {' '.join(words)}"
    now = architecture.shapes().head.shards.count
    devices = max(now + 1, math.ceil(now * _run_bytes(architecture, data, config) / max(free, 1)))
    return f"It would take about {devices:,} such devices (--set devices=N)."


def _savings(architecture: Architecture, data: Dataset, config: Resolved) -> Iterator[dict[str, Any]]:
    """Each adds to those before it, the least harmful first."""
    if config.data_on_device:
        yield {"data_on_device": False}
    size = min(config.batch_size, data.labels.shape[0])

    def needed(batch_size: int) -> int:
        return needed_bytes(architecture, data, dataclasses.replace(config, batch_size=batch_size))

    # A batch's scores, not the weights, take most of the room.
    while size > 32 and needed(size) > 1.5 * needed(1):
        yield {"batch_size": (size := size // 2)}
    yield {"second_moment": "row"}
    yield {"b1": 0}
    yield {"weights_dtype": "bfloat16"}
    hidden = architecture.encoder["hidden"]
    while max(hidden) > 32 and not config.init_from:
        yield {"hidden": (hidden := tuple(min(width, max(hidden) // 2) for width in hidden))}


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"
