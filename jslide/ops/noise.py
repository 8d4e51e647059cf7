"""Random bits from a hash of a counter.

A step needs a few cheap draws. These fuse into whatever uses them, and lower inside kernels, whereas each
use of `jax.random` costs launches and compile time.
"""

from __future__ import annotations

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

_GOLDEN = np.uint32(0x9E3779B9)


# Inlined, so that they are traced once for each shape, and the program is as without `jit`.
@functools.partial(jax.jit, inline=True)
def mix(x: jax.Array) -> jax.Array:
    """A bijection of uint32 in which each input bit flips each output bit about half the time."""
    x = (x ^ (x >> np.uint32(16))) * np.uint32(0x85EBCA6B)  # MurmurHash3's constants
    x = (x ^ (x >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    return x ^ (x >> np.uint32(16))


@functools.partial(jax.jit, inline=True)
def fold_in(key: jax.Array, index: jax.Array | int) -> jax.Array:
    """A key of its own for each `index`, as `jax.random.fold_in` gives."""
    words = jax.random.key_data(key)
    salt = mix((jnp.asarray(index).astype(jnp.uint32) + np.uint32(1)) * _GOLDEN)
    positions = jnp.arange(words.shape[0], dtype=jnp.uint32)
    return jax.random.wrap_key_data(mix(mix(words + salt) + positions), impl=jax.random.key_impl(key))


def stream(seed: jax.Array, use: int, step: jax.Array | int) -> jax.Array:
    """The key for one use of a seed of two uint32, at one step."""
    return fold_in(fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), use), step)


def bits(key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
    words = jax.random.key_data(key)
    counter = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    return mix(mix(counter * _GOLDEN + words[-1]) ^ mix(words[0]))


def below(key: jax.Array, shape: tuple[int, ...], limit: jax.Array | int) -> jax.Array:
    """int32 from 0 up to `limit`, which is at least 1."""
    return (bits(key, shape) % jnp.asarray(limit).astype(jnp.uint32)).astype(jnp.int32)


def distinct(key: jax.Array, shape: tuple[int, ...], limit: int) -> jax.Array:
    """int32 below `limit`, all equally likely, and distinct along the last axis.

    The numbers form a circle, which is turned at random and cut into arcs. Each arc gives one.
    """
    size, longer = divmod(limit, max(shape[-1], 1))
    arc = jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
    within = below(fold_in(key, 0), shape, jnp.where(arc < longer, size + 1, size))
    turned = arc * size + jnp.minimum(arc, longer) + within - below(fold_in(key, 1), (*shape[:-1], 1), limit)
    return jnp.where(turned < 0, turned + limit, turned)


def cell_bits(seed: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Bits for positions in a table. They depend on nothing else, such as how the table is split or tiled."""
    return mix(even_bits(seed, rows, columns))


def even_bits(seed: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Cheaper: each is uniform, but those of a row are spread evenly, and so are not independent."""
    return mix(rows.astype(jnp.uint32) * _GOLDEN + seed) + columns.astype(jnp.uint32) * _GOLDEN


def as_normal(words: jax.Array) -> jax.Array:
    """Random bits as standard normal float32."""
    uniform = ((words >> np.uint32(9)).astype(jnp.float32) + 0.5) * 2.0**-22 - 1  # strictly within (-1, 1)
    return math.sqrt(2) * jax.lax.erf_inv(uniform)


def normal(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return as_normal(bits(key, shape))


def keeps(key: jax.Array, shape: tuple[int, ...], rate: float) -> jax.Array:
    """False with the probability `rate`."""
    return bits(key, shape) >= np.uint32(rate * 2**32)


def dropout(key: jax.Array, x: jax.Array, rate: float) -> jax.Array:
    return jnp.where(keeps(key, x.shape, rate), x / (1 - rate), 0) if rate else x
