"""The large matrix products."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jslide.ops.dispatch import op


@op("product")
def product(
    a: jax.Array, b: jax.Array, dtype: DTypeLike = jnp.float32, *, transpose_a: bool = False
) -> jax.Array:
    """a @ b, or a.T @ b, added up in float32 and then rounded to `dtype`."""
    return jnp.dot(a.T if transpose_a else a, b, preferred_element_type=jnp.float32).astype(dtype)
