"""Arrays that pass through JAX's transformations, but refuse arithmetic.

A gradient's ids are leaves of its pytree, which `jax.tree.map`, `psum` and norms would add up as if they were
numbers. Random keys are the one public dtype that cannot be added, so a sealed array is made of such keys.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.random import define_prng_impl


def _refuse(*_: Any) -> NoReturn:
    raise TypeError("a gradient's ids are no random keys")


# The tag is what JAX's error shows.
_SEALED = define_prng_impl(
    key_shape=(1,),
    seed=_refuse,
    split=_refuse,
    random_bits=_refuse,
    fold_in=_refuse,
    name="jslide_sealed",
    tag="a jslide gradient's ids: use its own +, *, sum, pmean and jslide.global_norm",
)


def seal(array: jax.Array) -> jax.Array:
    """Of any 32-bit type."""
    return jax.random.wrap_key_data(jax.lax.bitcast_convert_type(array, jnp.uint32)[..., None], impl=_SEALED)


def unseal(sealed: jax.Array, dtype: Any) -> jax.Array:
    return jax.lax.bitcast_convert_type(jnp.squeeze(jax.random.key_data(sealed), -1), dtype)


def move(function: Callable[[jax.Array], jax.Array], array: jax.Array) -> jax.Array:
    """Applies a function that only moves values to any array. Not all of JAX's take a sealed one."""
    is_sealed = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    return seal(function(unseal(array, jnp.uint32))) if is_sealed else function(array)
