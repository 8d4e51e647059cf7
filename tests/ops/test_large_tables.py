import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jslide.nn.row_adam import RowAdam
from jslide.nn.row_grad import RowGrad
from jslide.ops.embedding import embed
from jslide.ops.gather import gather_rows
from jslide.ops.signs import sign_codes
from jslide.ops.sparse import SparseRows

WIDTH = 128
# The rows at which a count of bytes, and then one of cells, passes 31 and 32 bits.
EDGES = (1 << 22, 1 << 23, 1 << 24, 1 << 25)


def rows_of(ids):
    return ((ids[:, None] % 1009 * jnp.arange(1, WIDTH + 1)[None, :]) % 251 - 125).astype(jnp.float32)


@pytest.mark.parametrize("rows", [301, 36_000_000])  # the first keeps this test working where no GPU runs it
def test_rows_past_a_32_bit_offset_are_read_and_updated_like_any_other(backend, rows):
    needed = 3 * 4 * rows * WIDTH
    if (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 1 << 30) < needed:
        pytest.skip(f"needs a GPU with {needed // 10**9} GB")
    wanted = [edge + step for edge in (1, *EDGES, rows - 2) if edge < rows for step in (-1, 0, 1)]
    ids, adam = jnp.asarray(wanted, jnp.int32), RowAdam(0.5, b1=0.0)
    table, small = jax.jit(lambda: rows_of(jnp.arange(rows)))(), rows_of(ids)
    np.testing.assert_array_equal(
        jax.jit(gather_rows, static_argnums=(2, 3))(table, ids, small.dtype, False), small
    )
    np.testing.assert_array_equal(jax.jit(embed)(table, SparseRows.from_padded(ids[:, None])), small)
    planes = jnp.sign(jax.random.normal(jax.random.key(0), (WIDTH, 16))).astype(jnp.bfloat16)
    hashed = jax.jit(lambda vectors: sign_codes(vectors, planes, 16, None))
    np.testing.assert_array_equal(hashed(table)[ids], hashed(small))

    sums, gradient = table.sum(axis=1), 0.1 + jax.random.uniform(jax.random.key(1), small.shape)
    update = jax.jit(RowAdam.step, static_argnums=0, donate_argnums=(1, 2))
    table, state = update(adam, table, adam.init(table), RowGrad(ids, gradient))
    small, small_state = update(adam, small, adam.init(small), gradient)
    np.testing.assert_allclose(table[ids], small, atol=1e-4)
    np.testing.assert_allclose(state.moments[0][ids], small_state.moments[0], rtol=1e-5)
    np.testing.assert_array_equal(np.flatnonzero(table.sum(axis=1) != sums), wanted)
    np.testing.assert_array_equal(np.flatnonzero(state.moments[0].sum(axis=1)), wanted)
