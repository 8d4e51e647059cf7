"""Loads the saved state of a head or a table, on whatever mesh it was saved."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jslide.errors import DataError

Saved = str | os.PathLike[str] | Mapping[str, Any]  # an Orbax checkpoint's folder, or its tree


def named_arrays(tree: Any) -> dict[str, Any]:
    """A state and the plain dicts that Orbax reads it back as give the same names."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def read(saved: Saved) -> dict[str, Any]:
    """To the host, since the devices that the arrays were saved from need not exist."""
    if isinstance(saved, Mapping):
        return named_arrays(saved)
    import orbax.checkpoint as ocp

    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        tree = checkpointer.metadata(folder := os.path.abspath(saved)).item_metadata.tree
        how = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
        return named_arrays(checkpointer.restore(folder, ocp.args.PyTreeRestore(restore_args=how)))


def fits(state: nnx.State, arrays: dict[str, Any]) -> bool:
    return all(
        name in arrays and np.shape(arrays[name]) == x.shape for name, x in named_arrays(state).items()
    )


def filled(state: nnx.State, arrays: dict[str, Any], rows: int) -> nnx.State:
    """`state` with the saved arrays, placed as its own are. Past a table's `rows` there is only padding."""

    def placed(name: str, own: jax.Array) -> jax.Array:
        if name not in arrays:
            raise DataError(f"the saved state has no {name}. Restore into one made with the same arguments.")
        if (array := np.asarray(arrays[name], own.dtype)).shape != own.shape:
            has_more = name.endswith("weights/value") and array[rows:].any()
            if array.shape[1:] != own.shape[1:] or not array.ndim or len(array) < rows or has_more:
                raise DataError(f"the saved {name} has the shape {array.shape}, but {own.shape} is needed.")
            array = np.pad(array[:rows], ((0, len(own) - rows), (0, 0)))
        if not isinstance(getattr(own, "sharding", None), jax.sharding.NamedSharding):
            return jnp.asarray(array)
        return jax.make_array_from_callback(own.shape, own.sharding, array.__getitem__)

    leaves = [placed(name, own) for name, own in named_arrays(state).items()]
    return jax.tree.unflatten(jax.tree.structure(state), leaves)


def register_with_flax(cls: type[nnx.Module]) -> None:
    """For `flax.serialization`, which finds a module in a Linen variable or in a train state."""

    def restored(target: Any, arrays: dict[str, Any]) -> nnx.Module:
        copy = nnx.clone(target)
        copy.restore(arrays)
        return copy

    flax.serialization.register_serialization_state(cls, lambda each: named_arrays(nnx.state(each)), restored)
