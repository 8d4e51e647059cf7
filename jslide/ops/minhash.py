"""MinHash codes of each vector's top units."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from jslide.ops.dispatch import op
from jslide.ops.hash_chunks import hash_in_chunks, join_digits
from jslide.ops.noise import mix


@op("minhash_codes")
def minhash_codes(
    vectors: jax.Array, seeds: jax.Array, *, top: int, base: int, centre: jax.Array | None = None
) -> jax.Array:
    """[n, tables] int32 for `seeds` of [digits, tables] uint32.

    A digit is mix(the least mix(unit ^ seed) of the `top` largest units) % base. Lower units win ties, and
    NaN and -inf count as the least finite value.
    """
    return hash_in_chunks(
        lambda rows: _codes(rows, seeds, top, base), vectors, centre, seeds.shape[1], seeds.size * top
    )


def _codes(vectors: jax.Array, seeds: jax.Array, top: int, base: int) -> jax.Array:
    lowest = np.finfo(np.float32).min
    values = jnp.where(vectors > lowest, vectors, lowest)
    units = jax.lax.top_k(jnp.where(values == 0, 0, values), top)[1]  # top_k puts -0 below 0
    least = mix(units.astype(jnp.uint32)[:, :, None, None] ^ seeds[None, None]).min(axis=1)
    return join_digits((mix(least) % np.uint32(base)).astype(jnp.int32), base)
