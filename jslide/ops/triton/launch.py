"""What every kernel shares: the launch, and masked access to tiles.

Kernels take whole arrays and index them as `ref[rows, columns]`, so that no size need be a power of two and
no offset is worked out in 32 bits.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pt

from jslide.ops.backend import current_backend

# The JAX versions are bounded for this reason, and a user can do nothing about it.
warnings.filterwarnings("ignore", message=".*Pallas Triton backend is deprecated")


def interpreted() -> bool:
    return current_backend() == "interpret"


def launch(
    kernel: Callable[..., None],
    name: str,
    grid: tuple[int, ...],
    out: Any,
    *,
    warps: int = 4,
    stages: int = 1,
    aliases: Mapping[int, int] | None = None,
) -> Callable[..., Any]:
    """`aliases` maps inputs to the outputs that overwrite them. Other outputs start uninitialised."""
    return pl.pallas_call(
        jax.enable_x64(False)(kernel),  # or Python's integers would be int64, which the indices are not
        out_shape=out,
        grid=tuple(max(size, 1) for size in grid),
        name=name,
        input_output_aliases=dict(aliases or {}),
        interpret=interpreted(),
        compiler_params=pt.CompilerParams(num_warps=warps, num_stages=stages),
    )


def power_of_two(size: int, least: int = 1, most: int | None = None) -> int:
    """The tile that covers `size`, within bounds."""
    covering = max(pl.next_power_of_2(max(size, 1)), least)
    return covering if most is None else min(covering, most)


def span(start: jax.Array | int, size: int) -> jax.Array:
    return start + jnp.arange(size, dtype=jnp.int32)


def tile_span(axis: int, size: int) -> jax.Array:
    """The indices of this program's tile along one axis of the grid."""
    return span(pl.program_id(axis) * size, size)


def load(ref: Any, *indices: jax.Array, other: float = 0, where: jax.Array | None = None) -> jax.Array:
    """`ref[indices]`, which broadcast together, and `other` past the end of any axis or outside `where`."""
    mask = _inside(ref, indices, where)
    return pt.load(ref.at[indices], mask=mask, other=jnp.asarray(other, ref.dtype))


def store(ref: Any, *indices: jax.Array, value: jax.Array, where: jax.Array | None = None) -> None:
    """Writes nothing past the end of any axis or outside `where`."""
    mask = _inside(ref, indices, where)
    value = jnp.broadcast_to(value, mask.shape).astype(ref.dtype)
    if interpreted():
        indices = _out_of_reach(ref, indices, mask)
    pt.store(ref.at[indices], value, mask=mask)


def atomic_add(ref: Any, *indices: jax.Array, value: jax.Array, where: jax.Array | None = None) -> jax.Array:
    """Masked like `store`. Returns what was there before."""
    if ref.dtype != jnp.float32:  # Pallas silently adds a tile of integers as if their bits were floats
        raise TypeError(f"atomics need float32; got {ref.dtype}")
    mask = _inside(ref, indices, where)
    value = jnp.broadcast_to(value, mask.shape).astype(ref.dtype)
    if not interpreted():
        return pt.atomic_add(ref, indices, value, mask=mask)

    # The interpreter's own atomics keep just one of a tile's updates to the same position.
    def apply(
        array: jax.Array, update: tuple[tuple[jax.Array, ...], jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        place = array.at[update[0]]
        return place.add(update[1], mode="drop"), place.get(mode="clip")

    positions = tuple(jnp.broadcast_to(i, mask.shape).ravel() for i in _out_of_reach(ref, indices, mask))
    ref[...], before = jax.lax.scan(apply, ref[...], (positions, value.ravel()))
    return before.reshape(mask.shape)


def dot(a: jax.Array, b: jax.Array, *, transpose_b: bool = False) -> jax.Array:
    """A product of tiles, added up in float32. Each side of each must be at least 16."""
    axes = (((1,), (1 if transpose_b else 0,)), ((), ()))
    return jax.lax.dot_general(a, b, axes, preferred_element_type=jnp.float32)


def barrier() -> None:
    """Makes what a program has stored visible to all of its threads."""
    if not interpreted():
        pt.debug_barrier()


def _inside(ref: Any, indices: tuple[jax.Array, ...], where: jax.Array | None) -> jax.Array:
    mask = where
    for index, size in zip(indices, ref.shape, strict=True):
        mask = index < size if mask is None else mask & (index < size)
    assert mask is not None
    return mask


def _out_of_reach(ref: Any, indices: tuple[jax.Array, ...], mask: jax.Array) -> tuple[jax.Array, ...]:
    """The interpreter writes masked elements back unchanged, which can undo a real write to one of them."""
    return (jnp.where(mask, indices[0], ref.shape[0]), *indices[1:])
