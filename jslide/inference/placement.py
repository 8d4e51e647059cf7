"""Where a model's weights lie: on one device, or with the row weights in equal blocks over a mesh."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jslide.errors import ConfigError
from jslide.nn.architecture import ROW_WEIGHTS
from jslide.ops.shards import AXIS, rows_per_shard


def mesh_of(weights: Mapping[str, Any]) -> Mesh | None:
    for array in weights.values():
        if isinstance(array, jax.Array) and len(array.sharding.device_set) > 1:
            mesh = getattr(array.sharding, "mesh", None)
            if not isinstance(mesh, Mesh) or mesh.axis_names != (AXIS,):
                raise ValueError(f"weights on several devices need a mesh with the one axis {AXIS!r}")
            return mesh
    return None


def spec_of(name: str) -> PartitionSpec:
    return PartitionSpec(AXIS) if name in ROW_WEIGHTS else PartitionSpec()


def place(weights: Mapping[str, Any], mesh: Mesh | None) -> dict[str, jax.Array]:
    """Arrays that are on a device stay there. On one CPU, mapped arrays are used where they lie."""
    host = {name: array for name, array in weights.items() if not isinstance(array, jax.Array)}
    needed = sum(array.nbytes for array in host.values()) // (mesh.size if mesh else 1)
    if needed and (free := free_bytes()) is not None and needed > free:
        raise ConfigError(
            f"the model needs {needed / 1e9:.1f} GB on each device, which has {free / 1e9:.1f} GB free. "
            "Spread it over more devices, or set JAX_PLATFORMS=cpu to use it from the disk."
        )
    placed = {n: jax.device_put(a) if mesh is None else _spread(n, a, mesh) for n, a in host.items()}
    return {**weights, **placed}


def free_bytes() -> int | None:
    """What JAX may still allocate on a device. None on a CPU."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats["bytes_limit"] - stats["bytes_in_use"] if stats.get("bytes_limit") else None


def rounded_copy(table: jax.Array, mesh: Mesh | None) -> jax.Array | None:
    """A bfloat16 copy of a float32 table, unless memory is short."""
    if table.dtype == jnp.bfloat16 or not table.is_fully_addressable:  # processes could decide differently
        return None
    free, needed = free_bytes(), 2 * table.size // (mesh.size if mesh else 1)
    if free is not None and needed > free // 4:
        return None
    try:
        return table.astype(jnp.bfloat16).block_until_ready()
    except jax.errors.JaxRuntimeError as error:  # on a shared card, `free` counts what others hold
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None


def to_host(array: Any) -> np.ndarray:
    if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def _spread(name: str, array: np.ndarray, mesh: Mesh) -> jax.Array:
    rows = rows_per_shard(len(array), mesh.size) * mesh.size if name in ROW_WEIGHTS else len(array)

    def block(index: Any) -> np.ndarray:
        start, stop, _ = index[0].indices(rows)
        part = array[start:stop]
        missing = np.zeros((stop - start - len(part), *array.shape[1:]), array.dtype)
        return np.concatenate([part, missing]) if len(missing) else part

    return jax.make_array_from_callback((rows, *array.shape[1:]), NamedSharding(mesh, spec_of(name)), block)
