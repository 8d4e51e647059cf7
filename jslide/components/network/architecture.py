"""The network and the optimizer that a config describes."""

from __future__ import annotations

import functools
import logging
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from flax.core import FrozenDict

from jslide.config import Resolved
from jslide.data.batches import batch_capacity
from jslide.data.dataset import Dataset
from jslide.errors import ConfigError
from jslide.lsh.active import ALIGNMENT, Sampler
from jslide.lsh.families import digits_for, make_family
from jslide.lsh.family import HashFamily
from jslide.lsh.full import FullSampler
from jslide.lsh.per_row import PerRowSampler
from jslide.lsh.shared import SharedSampler, buckets_for
from jslide.nn.dual_encoder import DualEncoder, text_sizes
from jslide.nn.encoder import SparseEncoder
from jslide.nn.head import SampledHead
from jslide.nn.losses import LOSSES
from jslide.nn.near_labels import NearLabels
from jslide.nn.network import Network
from jslide.nn.row_adam import RowAdam
from jslide.nn.variables import SamplerState
from jslide.ops.shards import make_mesh

logger = logging.getLogger("jslide")


@dataclass(frozen=True)
class Architecture:
    """The modules' arguments. Learning rates are 1, for the loop to scale, so that runs share programs."""

    encoder: FrozenDict[str, Any]
    head: FrozenDict[str, Any]
    hard_negatives: int

    @classmethod
    def of(cls, config: Resolved, data: Dataset) -> Architecture:
        mesh = make_mesh(config.devices)
        moments = config.b1, config.b2, config.eps, config.weight_decay, config.second_moment
        # Sets for each row touch most labels anyway, and the published method uses dense Adam.
        both: dict[str, Any] = {
            "optimizer": RowAdam(1.0, *moments, lazy=config.sampler != "per_row"),
            "mesh": mesh,
        }
        dtype = "bfloat16" if config.mixed_precision else config.weights_dtype
        both |= {"dtype": dtype, **_keys(config, "init_scale", "bias_init_scale")}
        encoder = _keys(config, "hidden", "activation", "dropout", "input_dropout")
        head = {
            "labels": data.labels.shape[1],
            "width": config.hidden[-1],
            "sampler": _sampler(config, data, mesh.size if mesh else 1),
            "loss": LOSSES[config.loss],
            "label_weight_power": config.label_weight_power,
            "scale": config.scale if config.head == "cosine" else None,
            "use_bias": config.output_bias,
        }
        if data.label_features is not None:
            encoder |= {"labels": head["labels"], "sizes": text_sizes(data.label_features)}
            head["label_vectors"] = "encoder"
        encoder["features"] = data.features.shape[1]
        hard = config.hard_negatives if isinstance(head["sampler"], SharedSampler) else 0
        return cls(FrozenDict(both | encoder), FrozenDict(both | head), hard)

    @functools.partial(jax.jit, static_argnums=0)
    def build(self, seed: Any) -> Network:
        """Without the sampler's state, for which the engine has a program already."""
        network = self._network(seed)
        nnx.update(network, jax.tree.map(lambda _: None, nnx.state(network, SamplerState)))
        return network

    def shapes(self) -> Network:
        return jax.eval_shape(self._network, 0)

    @functools.partial(jax.jit, static_argnums=0)  # so that it is traced once
    def _network(self, seed: Any) -> Network:
        key = jax.random.key(seed)
        encoder = DualEncoder if "labels" in self.encoder else SparseEncoder
        head = SampledHead(**self.head, rngs=key)
        near = NearLabels(head.labels, self.hard_negatives, head.shards) if self.hard_negatives else None
        return Network(encoder(**self.encoder, rngs=key), head, near)

    def optimizer(self) -> optax.GradientTransformation:
        """For the `nnx.Param`s."""
        return _adamw(self.head["optimizer"])


@functools.cache
def _adamw(like: RowAdam) -> optax.GradientTransformation:
    """Biases have no weight decay."""
    is_matrix = functools.partial(jax.tree.map, lambda param: param.ndim > 1)
    return optax.adamw(1.0, like.b1, like.b2, like.eps, weight_decay=like.weight_decay, mask=is_matrix)


def _keys(config: Resolved, *keys: str) -> dict[str, Any]:
    return {key: getattr(config, key) for key in keys}


def _sampler(config: Resolved, data: Dataset, shards: int) -> Sampler:
    (rows, labels), counts, active = data.labels.shape, np.diff(data.labels.indptr), config.active_labels
    own, longest = -(-labels // shards), int(counts.max())
    if config.sampler == "per_row":
        if longest > active:
            logger.warning(f"A row has {longest} labels, so active_labels is raised to that from {active}.")
        # One shard may hold all of a row's labels.
        capacity = min(own * shards, max(active, longest * shards))
        least = config.min_active_labels or 0
        return PerRowSampler(
            labels, _family(config, own), config.bucket_capacity, capacity, config.threshold, least
        )
    if config.sampler == "full" or labels <= active:
        return FullSampler(labels)
    if active < (true := batch_capacity(counts, min(config.batch_size, rows))) + ALIGNMENT:
        remedy = ", or lower batch_size" * (true > batch_capacity(counts, 1))
        raise ConfigError(
            f"active_labels is {active}, but a batch's true labels alone can take {true} slots. "
            f"Set it to {2 * true} or so{remedy}."
        )
    family = _family(config, own) if config.tables else None
    draws = active - true - min(config.hard_negatives * config.batch_size, (active - true) // 2)
    return SharedSampler(labels, draws, config.tables, config.bucket_capacity, family, config.weigh_draws)


def _family(config: Resolved, labels: int) -> HashFamily:
    layout = config.bin_size, config.overlapping_digits
    digits = config.digits or digits_for(config.hash, buckets_for(labels, config.bucket_capacity), *layout)
    return make_family(config.hash, config.tables, digits, *layout)
