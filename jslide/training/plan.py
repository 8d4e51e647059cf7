"""Everything that is fixed when a training step is compiled."""

from __future__ import annotations

import logging
from dataclasses import dataclass

import jax
import numpy as np

from jslide.config.keys import Config
from jslide.data.batches import batch_capacity
from jslide.data.dataset import Dataset
from jslide.errors import ConfigError
from jslide.lsh.active import ALIGNMENT
from jslide.lsh.families import digits_for, make_family
from jslide.lsh.family import HashFamily
from jslide.lsh.full import FullSampler
from jslide.lsh.per_row import PerRowSampler
from jslide.lsh.shared import SharedSampler, buckets_for
from jslide.nn.architecture import ROW_WEIGHTS, Architecture
from jslide.nn.row_adam import RowAdam
from jslide.ops.backend import current_backend
from jslide.ops.shards import AXIS, make_mesh, rows_per_shard

logger = logging.getLogger("jslide")


@dataclass(frozen=True)
class Plan:
    """The seed, the epochs and the learning rate are not here, so runs that differ in them share programs."""

    architecture: Architecture
    sampler: SharedSampler | PerRowSampler | FullSampler  # of one shard
    optimizer: RowAdam  # its learning rate is replaced at each step
    loss: str
    dropout: float
    input_dropout: float
    weights_dtype: str
    batch_size: int
    feature_capacity: int
    label_capacity: int
    backend: str
    mesh: jax.sharding.Mesh | None

    @property
    def axis(self) -> str | None:
        return None if self.mesh is None else AXIS

    @property
    def shards(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    @property
    def dense_updates(self) -> bool:
        """Sets for each row touch most labels anyway, and the published method uses dense Adam."""
        return isinstance(self.sampler, PerRowSampler)

    def shard_shapes(self) -> dict[str, tuple[int, ...]]:
        """The weights as one device holds them."""
        return {
            name: (rows_per_shard(shape[0], self.shards), *shape[1:]) if name in ROW_WEIGHTS else shape
            for name, shape in self.architecture.shapes().items()
        }

    def dtype_of(self, name: str) -> str:
        return self.weights_dtype if name.endswith("_table") else "float32"


def make_plan(config: Config, data: Dataset) -> Plan:
    """`config` must be resolved."""
    assert config.hidden and config.batch_size and config.eps and config.second_moment and config.loss
    devices = config.devices or (jax.device_count() if jax.process_count() > 1 else 1)
    mesh = make_mesh(devices) if devices > 1 or jax.process_count() > 1 else None
    architecture = Architecture(
        features=data.features.shape[1],
        labels=data.labels.shape[1],
        hidden=config.hidden,
        activation=config.activation,
        scale=config.scale if config.head == "cosine" else None,
        output_bias=config.output_bias,
        normalize=config.normalize,
        value_power=config.value_power or 1.0,
    )
    batch_size = min(config.batch_size, data.features.shape[0])
    label_counts = np.diff(data.labels.indptr)
    label_capacity = batch_capacity(label_counts, batch_size)
    return Plan(
        architecture=architecture,
        sampler=_sampler(config, architecture.labels, devices, label_capacity, int(label_counts.max())),
        optimizer=RowAdam(
            0.0, config.b1 or 0.0, config.b2 or 0.0, config.eps, config.weight_decay, config.second_moment
        ),
        loss=config.loss,
        dropout=config.dropout or 0.0,
        input_dropout=config.input_dropout or 0.0,
        weights_dtype=config.weights_dtype,
        batch_size=batch_size,
        feature_capacity=batch_capacity(np.diff(data.features.indptr), batch_size),
        label_capacity=label_capacity,
        backend=current_backend(),
        mesh=mesh,
    )


def _sampler(
    config: Config, labels: int, shards: int, label_capacity: int, longest_row: int
) -> SharedSampler | PerRowSampler | FullSampler:
    active, own = config.active_labels, rows_per_shard(labels, shards)
    assert active and config.bucket_capacity
    if config.sampler == "per_row":
        if longest_row > active:
            logger.warning(
                f"A row has {longest_row} labels, so active_labels is raised to that from {active}."
            )
        capacity = min(own, max(rows_per_shard(active, shards), longest_row))
        least = rows_per_shard(config.min_active_labels or 0, shards)
        return PerRowSampler(
            own, _family(config, own), config.bucket_capacity, capacity, config.threshold, least
        )
    if config.sampler == "full" or labels <= active:
        return FullSampler(own)
    if active < label_capacity + ALIGNMENT:
        raise ConfigError(
            f"active_labels is {active}, but a batch's true labels alone can take {label_capacity} places. "
            f"Set it to {2 * label_capacity} or so, or lower batch_size."
        )
    family = _family(config, own) if config.tables else None
    negatives = rows_per_shard(active - label_capacity, shards)
    return SharedSampler(own, negatives, config.tables or 0, config.bucket_capacity, family)


def _family(config: Config, labels: int) -> HashFamily:
    assert config.tables and config.bucket_capacity
    layout = config.bin_size, config.overlapping_digits
    digits = config.digits or digits_for(config.hash, buckets_for(labels, config.bucket_capacity), *layout)
    return make_family(config.hash, config.tables, digits, *layout)
