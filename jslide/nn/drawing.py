"""Draws a step's active set, on every shard of the labels."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jslide.errors import ConfigError
from jslide.lsh.active import ALIGNMENT, Active, packed, with_certain
from jslide.lsh.sharded import ShardSampler
from jslide.nn.gradients import scored_rows
from jslide.nn.targets import Targets
from jslide.ops.shards import WHOLE
from jslide.ops.sparse import PAD

QUERIES = 128  # recent hidden vectors: enough to place their mean direction


class Drawn(NamedTuple):
    active: Active  # stacked by shard
    label_ids: Any  # of every shard's slots, for a label encoder, with `PAD` in empty ones
    queries: Any
    trimmed: Any


def draw(
    sampler: ShardSampler, state: Any, key: jax.Array, hidden: jax.Array, targets: Targets, extra: Any
) -> Drawn:
    """`extra` is None, or [n] ids that are to be active whatever the sampler draws."""
    shards, block = sampler.shards, sampler.shards.block(sampler.labels)

    def on_shard(state: Any, key: jax.Array, hidden: jax.Array, targets: Targets, extra: Any) -> Drawn:
        active = sampler.sample(state, key, hidden, targets.scored, targets.counts > 0)
        if extra is not None:
            if active.ids.ndim != 1:
                raise ConfigError("extra negatives need a sampler whose active set the rows share.")
            active = with_certain(active, shards.local_ids(extra, block), block)
        if active.ids.ndim == 1 and (is_crowded(active) or len(active.ids) > block + -block % ALIGNMENT):
            active = packed(active, block)
        if shards.is_local:  # JAX may have been told not to check that the shards have the same batch
            same = (shards.join(targets.labels.ids[None]) == targets.labels.ids[None]).all()
            active = active._replace(log_chance=jnp.where(same, active.log_chance, jnp.nan))
        ids = shards.join(shards.global_ids(scored_rows(active.ids, block), block))
        ids = jnp.where(ids < sampler.labels, ids, PAD)
        queries = hidden[np.arange(QUERIES) * len(hidden) // QUERIES]
        return Drawn(shards.stack(active._replace(trimmed=None)), ids, queries, jnp.int32(active.trimmed))  # type: ignore[arg-type]

    specs = (shards.split, *[WHOLE] * 4), Drawn(shards.split, WHOLE, WHOLE, WHOLE)  # type: ignore[arg-type]
    return shards.map(on_shard, *specs)(*jax.lax.stop_gradient((state, key, hidden, targets, extra)))


def is_crowded(active: Active) -> bool:
    """Whether most slots are set aside for true labels. If those repeat, as words do, most stay empty."""
    return 2 * active.positive_slots.shape[-1] > active.ids.shape[-1]
