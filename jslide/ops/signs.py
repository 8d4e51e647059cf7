"""Hashes vectors by the side of some planes on which they lie."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jslide.ops.backend import matmul_dtype
from jslide.ops.chunks import in_chunks
from jslide.ops.dispatch import op

MAX_DIGITS = 24  # Triton's kernel adds up a code's bits in float32
_CHUNK_CELLS = 1 << 24


@op("sign_codes")
def sign_codes(vectors: jax.Array, planes: jax.Array, digits: int, centre: jax.Array | None) -> jax.Array:
    """[n, tables] codes from [width, tables * digits] planes. Bit j of table t is from plane t * digits + j.

    With a `centre`, what is hashed is v / |v| - centre.
    """
    dtype = matmul_dtype()

    def code(vector: jax.Array) -> jax.Array:
        height = jnp.dot(vector.astype(dtype), planes.astype(dtype), preferred_element_type=jnp.float32)
        if centre is not None:
            level = jnp.sum(centre[:, None] * planes.astype(jnp.float32), axis=0)
            height -= jnp.linalg.norm(vector.astype(jnp.float32)) * level
        bits = (height > 0).astype(jnp.int32).reshape(-1, digits)
        return jnp.sum(bits << jnp.arange(digits, dtype=jnp.int32)[None, :], axis=1, dtype=jnp.int32)

    return in_chunks(jax.vmap(code), vectors, max(1, _CHUNK_CELLS // max(planes.shape)))
