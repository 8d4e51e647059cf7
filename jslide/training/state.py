"""What training changes, where it lives, and how it starts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, SingleDeviceSharding

from jslide.nn.architecture import ROW_WEIGHTS
from jslide.ops import noise, shards
from jslide.training.plan import Plan


class TrainState(NamedTuple):
    weights: dict[str, Any]
    moments: dict[str, Any]  # of each weight, as in `RowAdamState`
    queries: Any  # [batch, width]: the last hidden vectors, which a rebuild centres on
    step: Any  # int32
    loss: Any  # the sum over this epoch's rows
    trimmed: Any  # [2] uint32: the low and high words of the count of trimmed negatives


def state_specs(plan: Plan) -> TrainState:
    whole = PartitionSpec()
    by_name = {
        n: PartitionSpec(shards.AXIS) if n in ROW_WEIGHTS else whole for n in plan.architecture.shapes()
    }
    return TrainState(by_name, by_name, whole, whole, whole, whole)


def sharding(plan: Plan, spec: PartitionSpec | None = None) -> jax.sharding.Sharding:
    if plan.mesh is None:
        return SingleDeviceSharding(jax.local_devices()[0])
    return NamedSharding(plan.mesh, spec or PartitionSpec())


def replicate(plan: Plan, tree: Any) -> Any:
    """Host arrays, which every process has, on every device."""
    where = sharding(plan)
    if where.is_fully_addressable:
        return jax.device_put(tree, where)
    return jax.tree.map(lambda x: jax.make_array_from_callback(np.shape(x), where, lambda _: x), tree)


def initial_state(plan: Plan, seed: jax.Array, scales: jax.Array) -> TrainState:
    """One shard's part. `scales` are the deviations of the weights and of the biases.

    Each weight is a function of the seed and its own place, so it does not depend on the number of devices,
    and no temporary array is needed.
    """
    weights, real_shapes = {}, plan.architecture.shapes()
    for number, (name, shape) in enumerate(plan.shard_shapes().items()):
        rows = jnp.arange(shape[0], dtype=jnp.int32)[:, None]
        if name in ROW_WEIGHTS:
            rows += shards.first_row(shape[0], plan.axis)
        columns = jnp.arange(shape[1] if shape[1:] else 1, dtype=jnp.int32)[None, :]
        words = noise.cell_bits(noise.bits(noise.branch(stream(seed, "weights"), number)), rows, columns)
        values = jnp.where(
            rows < real_shapes[name][0], noise.as_normal(words) * scales[int("bias" in name)], 0
        )
        weights[name] = values.reshape(shape).astype(plan.dtype_of(name))
    return TrainState(
        weights,
        {name: plan.optimizer.init(weight).moments for name, weight in weights.items()},
        jnp.zeros((plan.batch_size, plan.architecture.hidden[-1]), jnp.float32),
        jnp.int32(0),
        jnp.float32(0),
        jnp.zeros(2, jnp.uint32),
    )


def inherit(state: TrainState, old: Mapping[str, Any]) -> TrainState:
    """`state` with the first rows of each weight replaced by those of an earlier model."""

    def write(part: np.ndarray, known: np.ndarray, _: slice) -> None:
        part[:] = known

    return state._replace(weights={n: with_old_rows(new, old[n], write) for n, new in state.weights.items()})


def with_old_rows(
    new: jax.Array, old: Any, write: Callable[[np.ndarray, np.ndarray, slice], None]
) -> jax.Array:
    """A copy of `new`. Each shard's rows that `old` has too go through `write(them, old's, their place)`."""
    parts = []
    for shard in new.addressable_shards:
        part, known = np.array(shard.data), np.asarray(old)[shard.index]
        write(part[: len(known)], known, shard.index[0])
        parts.append(jax.device_put(part, shard.device))
    return jax.make_array_from_single_device_arrays(new.shape, new.sharding, parts)


def stream(seed: jax.Array, use: str) -> jax.Array:
    """The key for one use of a run's uint32 seed."""
    number = ("weights", "steps", "tables").index(use)
    return jax.random.wrap_key_data(
        jnp.where(jnp.arange(2) == 0, seed, jnp.uint32(number)), impl="threefry2x32"
    )
