"""Tables split over devices, in equal blocks of consecutive rows. The last blocks may end in padding.

Functions that take an `axis` run under `jax.shard_map` with that axis name, or on one device with None.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from jslide.errors import ConfigError
from jslide.ops.sparse import PAD

AXIS = "rows"


def make_mesh(count: int) -> jax.sharding.Mesh:
    """Exactly `count` devices, the same number from each process."""
    devices, processes = jax.devices(), jax.process_count()
    if count > len(devices):
        raise ConfigError(
            f"devices is {count}, but JAX finds {len(devices)} ({devices[0].device_kind}). Ask for fewer. "
            f"To simulate devices on a CPU, set JAX_NUM_CPU_DEVICES={count} in the environment."
        )
    if count % processes:
        raise ConfigError(f"devices is {count}, which {processes} processes cannot share equally.")
    chosen = [d for p in range(processes) for d in jax.local_devices(p)[: count // processes]]
    return jax.sharding.Mesh(np.array(chosen), (AXIS,))


def can_queue(mesh: jax.sharding.Mesh | None) -> bool:
    """A CPU's simulated devices share threads, which collectives that are queued up can exhaust."""
    return mesh is None or jax.default_backend() != "cpu"


def rows_per_shard(rows: int, shards: int) -> int:
    return -(-rows // shards)


def first_row(shard_rows: int, axis: str | None) -> jax.Array | int:
    return 0 if axis is None else jax.lax.axis_index(axis) * shard_rows


def local_ids(ids: jax.Array, shard_rows: int, axis: str | None) -> jax.Array:
    """Ids within this shard's block, and `PAD` for those that other shards hold."""
    if axis is None:
        return ids
    local = ids - first_row(shard_rows, axis)
    return jnp.where((ids != PAD) & (local >= 0) & (local < shard_rows), local, PAD)


def total(x: jax.Array, axis: str | None) -> jax.Array:
    return x if axis is None else jax.lax.psum(x, axis)
