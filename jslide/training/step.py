"""One training step and one rebuild, as each shard runs them. Only batch-sized arrays cross shards."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jslide.lsh.active import Active
from jslide.lsh.full import FullSampler
from jslide.nn.architecture import ROW_WEIGHTS
from jslide.nn.encoder import HiddenLayers, SparseEncoder
from jslide.nn.gradients import head_gradients
from jslide.nn.losses import LOSSES
from jslide.nn.row_adam import RowAdamState, apply_rows, to_dense
from jslide.ops import noise, shards
from jslide.ops.assemble import assemble
from jslide.ops.sparse import PAD, RowGrad, SparseRows
from jslide.training.feed import Feed
from jslide.training.plan import Plan
from jslide.training.state import TrainState, stream


def train_step(plan: Plan, state: TrainState, tables: Any, feed: Feed) -> TrainState:
    weights, architecture, axis = state.weights, plan.architecture, plan.axis
    key = noise.branch(stream(feed.seed, "steps"), state.step)
    window = jax.lax.dynamic_slice(feed.bounds, (state.step - feed.first_step,), (2,))
    real_rows, rows_before = window[1] - window[0], feed.first_row + window[0]
    inputs = assemble(feed.features, window, plan.batch_size, plan.feature_capacity)
    inputs = _drop_inputs(noise.branch(key, 0), inputs, plan.input_dropout)
    positives = assemble(feed.labels, window, plan.batch_size, plan.label_capacity)
    positives = positives._replace(values=positives.values / real_rows.astype(jnp.float32))

    def finish(dense: dict[str, jax.Array], bag: jax.Array) -> jax.Array:
        return noise.dropout(noise.branch(key, 1), HiddenLayers(architecture, dense)(bag), plan.dropout)

    encoder = SparseEncoder.from_weights(architecture, weights)
    dense = {name: weight for name, weight in weights.items() if name not in ROW_WEIGHTS}
    hidden, backward = jax.vjp(finish, dense, encoder.embed(inputs, axis))
    row_mask = jnp.arange(plan.batch_size, dtype=jnp.int32) < real_rows
    active = _sample(plan, tables, noise.branch(key, 2), hidden, positives, row_mask)
    table, bias, loss = weights["label_table"], weights.get("label_bias"), LOSSES[plan.loss]
    head = head_gradients(table, bias, architecture.scale, hidden, active, positives, loss, axis)
    gradients, of_bag = backward(head.hidden)
    gradients.update(
        input_table=encoder.table_gradient(inputs, of_bag, axis), label_table=head.table, label_bias=head.bias
    )

    rate = feed.rate[0] + feed.rate[1] * rows_before.astype(jnp.float32)
    optimizer = dataclasses.replace(plan.optimizer, learning_rate=rate)
    updated, moments = {}, {}
    for name, weight in weights.items():
        gradient = gradients[name]
        if plan.dense_updates and isinstance(gradient, RowGrad):
            gradient = to_dense(weight.shape[0], gradient)
        before = RowAdamState(state.step, state.moments[name])
        updated[name], (_, moments[name]) = apply_rows(optimizer, weight, before, gradient)

    total = jnp.where(rows_before == 0, 0, state.loss) + head.loss * real_rows.astype(jnp.float32)
    return TrainState(
        updated, moments, hidden, state.step + 1, total, _count(state.trimmed, active.trimmed, axis)
    )


def build_tables(plan: Plan, state: TrainState, seed: jax.Array, tables: Any = None) -> Any:
    """Under new hash functions, or under those of `tables`."""
    key = _own_key(plan, noise.branch(stream(seed, "tables"), state.step))
    if tables is None or isinstance(plan.sampler, FullSampler):
        return plan.sampler.build(key, state.weights["label_table"], state.queries)
    return plan.sampler.rebuild(tables, key, state.weights["label_table"], state.queries)


def _drop_inputs(key: jax.Array, inputs: SparseRows, rate: float) -> SparseRows:
    if not rate:
        return inputs
    ids = jnp.where(noise.keeps(key, inputs.ids.shape, rate), inputs.ids, PAD)
    return inputs._replace(ids=ids, values=inputs.values / (1 - rate))


def _sample(
    plan: Plan, tables: Any, key: jax.Array, hidden: jax.Array, positives: SparseRows, row_mask: jax.Array
) -> Active:
    own_rows = plan.sampler.labels
    own = positives._replace(ids=shards.local_ids(positives.ids, own_rows, plan.axis))
    active = plan.sampler.sample(tables, _own_key(plan, key), hidden, own, row_mask)
    if plan.axis is None:
        return active
    real = plan.architecture.labels - shards.first_row(own_rows, plan.axis)  # the rest is padding
    return active._replace(ids=jnp.where(active.ids < real, active.ids, PAD))


def _own_key(plan: Plan, key: jax.Array) -> jax.Array:
    return key if plan.axis is None else noise.branch(key, jax.lax.axis_index(plan.axis))


def _count(words: jax.Array, more: jax.Array | int, axis: str | None) -> jax.Array:
    if isinstance(more, int):  # the sampler never trims
        return words
    low = words[0] + shards.total(more, axis).astype(jnp.uint32)
    return jnp.stack([low, words[1] + (low < words[0]).astype(jnp.uint32)])
