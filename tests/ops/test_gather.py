import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jslide.ops.gather import gather_rows, through_unit
from jslide.ops.sparse import PAD


@pytest.mark.parametrize("unit", [False, True])
@pytest.mark.parametrize(("count", "width"), [(2, 1), (17, 129), (131, 7)])
def test_rows_are_gathered_and_pads_are_zero(backend, count, width, unit):
    rng = np.random.default_rng(0)
    table, ids = rng.normal(size=(11, width)).astype(np.float32), rng.integers(0, 11, count, np.int32)
    expected = (table / np.linalg.norm(table, axis=1, keepdims=True) if unit else table)[ids]
    ids[0], expected[0] = PAD, 0
    rows = jax.jit(gather_rows, static_argnums=(2, 3))(table, ids, jnp.float32, unit)
    np.testing.assert_allclose(rows, expected, atol=1e-6)


def test_the_gradient_through_unit_rows_is_autodiff_s():
    table, upstream = np.random.default_rng(0).normal(size=(2, 19, 130)).astype(np.float32)
    expected = jax.grad(lambda t: (t / jnp.linalg.norm(t, axis=1, keepdims=True) * upstream).sum())(table)
    np.testing.assert_allclose(through_unit(table, upstream), expected, atol=1e-6)


def test_lowers_for_cuda(lower_for_cuda):
    def both(table, ids):
        return [gather_rows(table, ids, jnp.bfloat16, unit) for unit in (True, False)]

    assert lower_for_cuda(both, np.ones((50, 200), np.float32), np.zeros(30, np.int32)) == 2
