"""One training step and one rebuild, for any encoder."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jslide.loop.feed import BatchLayout, Feed
from jslide.lsh.per_row import PerRowSampler
from jslide.nn.lookups import value_and_grads
from jslide.nn.network import Network
from jslide.nn.variables import SamplerState


class TrainState(NamedTuple):
    network: Any  # its `nnx.State`, but for the sampler's, which only a rebuild changes
    optimizer: Any  # the state of the `nnx.Param`s' Optax chain


class Totals(NamedTuple):
    """Diagnostics, which add up on the device until the host looks."""

    loss: Any  # the sum over this epoch's rows
    trimmed: Any  # [2] uint32: the low and high words of the count of trimmed negatives


@dataclass(frozen=True)
class Trainer:
    """All that is fixed at compiling. Runs that differ only in seed or rates share their programs."""

    graph: Any  # the network's `nnx.GraphDef`
    optimizer: optax.GradientTransformation
    layout: BatchLayout

    def start(self, network: Network) -> tuple[TrainState, Totals, Any]:
        """Also gives the sampler's state."""
        sampler, rest = nnx.state(network, SamplerState, ...)
        state = TrainState(rest, jax.jit(self.optimizer.init)(_params(network)))
        return state, Totals(np.float32(0), np.zeros(2, np.uint32)), sampler

    def network(self, state: TrainState, sampler: Any) -> Network:
        return nnx.merge(self.graph, state.network, sampler, copy=True)

    def step(self, state: TrainState, totals: Totals, sampler: Any, feed: Feed) -> tuple[TrainState, Totals]:
        network = self.network(state, sampler)
        (inputs, targets, exclude, weights), rate = self.layout.batch(feed, network.head.steps)

        def loss(network: Network) -> tuple[jax.Array, Any]:
            more: dict[str, Any] = {
                "negatives": network.hard_negatives(inputs, targets),
                "label_encoder": network.label_encoder,
            }
            return network.head.loss(
                network.encoder(inputs), targets, exclude=exclude, weights=weights, **more
            )

        (value, update), grads, table_grads = value_and_grads(loss, network)
        # The loop stops a run that diverges, so no step takes the time to check its gradients.
        network.head.step_if(None, update, table_grads.pop(network.head.table, ()), rate)
        for table, parts in table_grads.items():
            table.step_if(None, parts, rate)
        with jax.numpy_dtype_promotion("standard"):  # Optax raises floats to the power of an int
            changes, optimizer = self.optimizer.update(grads, state.optimizer, params := _params(network))
            nnx.update(network, optax.apply_updates(params, optax.tree.scale(rate, changes)))

        trimmed = totals.trimmed
        if isinstance(network.head.sampler, PerRowSampler):  # no other trims
            low = trimmed[0] + update.trimmed.astype(jnp.uint32)
            trimmed = jnp.stack([low, trimmed[1] + (low < trimmed[0]).astype(jnp.uint32)])
        state = TrainState(nnx.state(network, nnx.Not(SamplerState)), optimizer)
        return state, Totals(totals.loss + value * update.rows, trimmed)

    def rebuild(self, state: TrainState, sampler: Any, same_hashes: bool) -> Any:
        """The sampler's new state."""
        network = self.network(state, sampler)
        network.head.rebuild(same_hashes=same_hashes, label_encoder=network.for_scoring().label_encoder)
        return nnx.state(network, SamplerState)


def _params(network: Network) -> Any:
    return nnx.to_pure_dict(nnx.state(network, nnx.Param))
