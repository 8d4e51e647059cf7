"""Tables split over devices, in equal blocks of consecutive rows. The last blocks may end in padding."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jslide.errors import ConfigError
from jslide.ops.meshes import axis_names, on_shards
from jslide.ops.sparse import PAD

WHOLE = PartitionSpec()
Axes = str | tuple[str, ...]


@dataclass(frozen=True)
class Shards:
    """The mesh axis that tables are split along. With no mesh there is one shard, and nothing to exchange.

    The methods from `index` on are for the function that `map` runs on each shard.
    """

    mesh: Mesh | None = None
    axis: Any = None  # a name, or a tuple of them

    @classmethod
    def along(cls, mesh: Mesh | None, axis: Axes | None = None) -> Shards:
        """By default along the mesh's last axis."""
        if mesh is not None and not axis_names(axis) <= set(mesh.axis_names):
            raise ConfigError(f"axis must be one of the mesh's, {mesh.axis_names}, or a tuple; got {axis!r}.")
        return cls() if mesh is None else cls(mesh, axis or mesh.axis_names[-1])

    def of_batch(self, array: Any, axis: Axes | None) -> Shards:
        """The axes that an array's rows are split along, beside these of the labels.

        By default they are those that its type names. No type names a mesh's automatic axes, so the rows are
        split along all of those that divide them. Each device would otherwise repeat the others' work.
        """
        typed, context = jax.typeof(array).sharding, jax.sharding.get_abstract_mesh()
        mesh: Any = self.mesh or (context if typed.mesh.empty else typed.mesh)
        if not axis_names(axis) <= set(mesh.axis_names):
            raise ConfigError(f"batch_axis must be one of the mesh's, {mesh.axis_names}; got {axis!r}.")
        if axis_names(axis) & set(context.manual_axes):
            raise ConfigError(f"your shard_map splits the batch already. Use update.pmean({axis!r}) instead.")
        named, taken = axis or next(iter(typed.spec), None) or (), axis_names(self.axis)
        axes = tuple(name for name in ((named,) if isinstance(named, str) else named) if name not in taken)
        for name in () if axis else mesh.auto_axes:
            is_free = name not in taken and name not in context.manual_axes
            if is_free and math.prod(np.shape(array)[:-1]) % Shards(mesh, (*axes, name)).count == 0:
                axes += (name,)
        return Shards(mesh, axes) if axes else ONE_SHARD

    @property
    def count(self) -> int:
        return 1 if self.mesh is None else math.prod(self.mesh.shape[name] for name in axis_names(self.axis))

    @property
    def split(self) -> PartitionSpec:
        return WHOLE if self.axis is None else PartitionSpec(self.axis)

    @property
    def is_local(self) -> bool:
        """Whether this is within the caller's own `shard_map`, where a split array is one shard's block."""
        return bool(axis_names(self.axis) & set(jax.sharding.get_abstract_mesh().manual_axes))

    @property
    def can_queue(self) -> bool:
        """A CPU's simulated devices share threads, which collectives that are queued up can exhaust."""
        return self.mesh is None or jax.default_backend() != "cpu"

    def block(self, rows: int) -> int:
        """The rows that each shard holds."""
        return -(-rows // self.count)

    def sharding(self, spec: PartitionSpec = WHOLE) -> NamedSharding | None:
        return None if self.mesh is None else NamedSharding(self.mesh, spec)

    def put(self, array: Any, spec: PartitionSpec = WHOLE) -> jax.Array:
        """An array that every process has, on the devices. If it is split, it is padded to equal blocks."""
        where = self.sharding(spec)
        if where is None or (spec == WHOLE and isinstance(array, jax.Array)):
            return jax.device_put(array, where)
        shape = array.shape if spec == WHOLE else (self.block(len(array)) * self.count, *array.shape[1:])

        def block(index: Any) -> np.ndarray:
            part = np.asarray(array)[index]
            missing = where.shard_shape(shape)[0] - len(part) if shape else 0
            return np.pad(part, [(0, missing)] + [(0, 0)] * (part.ndim - 1)) if missing else part

        return jax.make_array_from_callback(shape, where, block)

    def map(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        return functools.partial(on_shards, function, self.mesh, in_specs, out_specs)

    def index(self) -> jax.Array | int:
        return 0 if self.axis is None else jax.lax.axis_index(self.axis)

    def local_ids(self, ids: jax.Array, block: int) -> jax.Array:
        """Ids within this shard's block, and `PAD` for those that other shards hold."""
        if self.axis is None:
            return ids
        local = ids - self.index() * block
        return jnp.where((ids != PAD) & (local >= 0) & (local < block), local, PAD)

    def global_ids(self, ids: jax.Array, block: int) -> jax.Array:
        return ids if self.axis is None else jnp.where(ids == PAD, PAD, ids + self.index() * block)

    def sum(self, x: Any) -> Any:
        return x if self.axis is None else jax.lax.psum(x, self.axis)

    def logsumexp(self, x: jax.Array) -> jax.Array:
        return x if self.axis is None else jax.nn.logsumexp(jax.lax.all_gather(x, self.axis), axis=0)

    def join(self, x: Any, axis: int = 0) -> Any:
        """The shards' arrays, one after another along `axis`."""
        return x if self.axis is None else jax.lax.all_gather(x, self.axis, axis=axis, tiled=True)

    def own(self, x: jax.Array, axis: int = 0) -> jax.Array:
        """This shard's part of what `join` gives."""
        size = x.shape[axis] // self.count
        return x if self.axis is None else jax.lax.dynamic_slice_in_dim(x, self.index() * size, size, axis)

    def stack(self, tree: Any) -> Any:
        """Gives any arrays a first axis of shards, so that they can leave `map` as split ones."""
        return tree if self.axis is None else jax.tree.map(lambda x: jnp.asarray(x)[None], tree)

    def unstack(self, tree: Any) -> Any:
        return tree if self.axis is None else jax.tree.map(lambda x: x[0], tree)


ONE_SHARD = Shards()


def make_mesh(count: int | None) -> Mesh | None:
    """Of `count` devices, equally from each process: by default one, or all if there are several."""
    devices, processes = jax.devices(), jax.process_count()
    count = count or (len(devices) if processes > 1 else 1)
    if count > len(devices):
        raise ConfigError(
            f"devices is {count}, but JAX finds {len(devices)} ({devices[0].device_kind}). Ask for fewer. "
            f"To simulate devices on a CPU, set JAX_NUM_CPU_DEVICES={count} in the environment."
        )
    if count % processes:
        raise ConfigError(f"devices is {count}, which {processes} processes cannot share equally.")
    chosen = [d for p in range(processes) for d in jax.local_devices(p)[: count // processes]]
    return None if count == 1 else Mesh(np.array(chosen), "rows")
