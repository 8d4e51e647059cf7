import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jslide import PAD, RowAdam, RowGrad, apply_rows, merge_rows
from jslide.nn.row_grad import to_dense
from jslide.ops.backend import supports_pallas

step = jax.jit(apply_rows, static_argnums=0)
SCHEDULE = optax.linear_schedule(0.1, 0.0, 5)


@pytest.mark.parametrize(
    ("b1", "decay", "shape"), [(0.9, 0.0, (19, 129)), (0.0, 0.1, (37, 3)), (0.5, 0.0, (131,))]
)
def test_with_every_row_touched_it_is_optax_s_adam(backend, b1, decay, shape):
    rng = np.random.default_rng(0)
    ours = RowAdam(SCHEDULE, b1, 0.99, 1e-6, decay)
    theirs = (
        optax.adamw(SCHEDULE, b1, 0.99, 1e-6, weight_decay=decay)
        if decay
        else optax.adam(SCHEDULE, b1, 0.99, 1e-6)
    )
    table = dense = expected = rng.normal(size=shape).astype(np.float32)
    state, dense_state, their_state = jax.jit(lambda t: (ours.init(t), ours.init(t), theirs.init(t)))(table)
    for _ in range(3):
        gradient, ids = rng.normal(size=shape).astype(np.float32), rng.permutation(shape[0]).astype(np.int32)
        table, state = step(ours, table, state, RowGrad(ids, gradient[ids]))
        dense, dense_state = step(ours, dense, dense_state, gradient)
        with jax.numpy_dtype_promotion("standard"):
            updates, their_state = jax.jit(theirs.update)(gradient, their_state, expected)
        expected = expected + np.asarray(updates)
    np.testing.assert_allclose(table, expected, atol=1e-5)
    np.testing.assert_allclose(dense, expected, atol=1e-5)
    assert len(state.moments) == (2 if b1 else 1)


@pytest.mark.parametrize("second_moment", ["element", "row"])
def test_untouched_rows_and_their_moments_do_not_change(backend, second_moment):
    adam, ones = RowAdam(0.1, weight_decay=0.5, second_moment=second_moment), np.ones((6, 5), np.float32)
    table, state = step(adam, ones, adam.init(ones), RowGrad(np.arange(6), ones))
    values = ones.copy()
    values[1] = np.nan
    after, later = step(adam, table, state, RowGrad(np.array([4, PAD, 1, PAD, PAD, PAD]), values))
    for old, new in zip((table, *state.moments), (after, *later.moments), strict=True):
        assert np.flatnonzero((np.asarray(old) != np.asarray(new)).any(axis=1)).tolist() == [1, 4]
        assert np.isfinite(new).all()


def test_a_gradient_by_directions_updates_as_autodiff_s_does(backend):
    adam, ids = RowAdam(0.1, eps=1.0), np.array([4, PAD, 1])  # a large eps lets the gradient's size show
    table, upstream = np.random.default_rng(0).normal(size=(2, 6, 130)).astype(np.float32)
    by_autodiff = jax.grad(lambda t: (t / jnp.linalg.norm(t, axis=1, keepdims=True) * upstream).sum())
    exact = np.asarray(jax.jit(by_autodiff)(table))
    found, expected = (
        jax.jit(RowAdam.step, static_argnums=0)(adam, table, adam.init(table), gradient)
        for gradient in (
            RowGrad(ids, None, by_direction=upstream.take(ids, axis=0, mode="clip")),
            RowGrad(ids, exact.take(ids, axis=0, mode="clip")),
        )
    )
    chex.assert_trees_all_close(found, expected, atol=1e-6)


def test_a_row_s_second_moment_is_its_mean_square(backend):
    adam, table = RowAdam(0.5, b1=0, eps=0.0, second_moment="row"), jnp.zeros((1, 3))
    table, state = step(adam, table, adam.init(table), RowGrad(jnp.array([0]), jnp.array([[1.0, -1.0, 5.0]])))
    np.testing.assert_allclose(table, [[-0.5 / 3, 0.5 / 3, -2.5 / 3]], rtol=1e-4)
    assert [moment.shape for moment in state.moments] == [(1, 1)]


def test_bfloat16_weights_keep_updates_below_their_precision_on_average(backend):
    adam, table = RowAdam(1e-3), jnp.ones((64, 128), jnp.bfloat16)  # the next value down is 1 - 4e-3
    table, _ = step(adam, table, adam.init(table), RowGrad(jnp.arange(64), jnp.ones((64, 128))))
    assert table.dtype == jnp.bfloat16
    assert np.asarray(table, np.float64).mean() == pytest.approx(1 - 1e-3, abs=1e-4)


def test_merged_gradients_add_up_under_distinct_ids(backend):
    first = RowGrad(jnp.array([3, PAD, 0]), jnp.array([[1.0], [jnp.nan], [2.0]]))
    merged = jax.jit(merge_rows, static_argnums=0)(
        4, first, RowGrad(jnp.array([3, 3]), jnp.array([[4.0], [8.0]]))
    )
    assert sorted(merged.ids.tolist())[:3] == [0, 3, PAD]
    assert np.ravel(jax.jit(to_dense, static_argnums=0)(4, merged)).tolist() == [2, 0, 0, 13]


@pytest.mark.parametrize(("second_moment", "dtype"), [("element", jnp.float32), ("row", jnp.bfloat16)])
def test_lowers_for_cuda(lower_for_cuda, second_moment, dtype):
    adam, table = RowAdam(SCHEDULE, weight_decay=0.1, second_moment=second_moment), jnp.ones((50, 200), dtype)
    gradient = RowGrad(jnp.arange(9), jnp.ones((9, 200)))
    assert lower_for_cuda(lambda *args: apply_rows(adam, *args), table, adam.init(table), gradient) == 1


@pytest.mark.skipif(not supports_pallas(), reason="takes a GPU, and 9 GB on it")
def test_rows_past_two_billion_cells_are_updated():
    rows, adam = 2**24 + 1000, RowAdam(0.5, b1=0, second_moment="row")
    table, ids = jnp.zeros((rows, 128)), jnp.array([7, 2**24, rows - 1])
    in_place = jax.jit(apply_rows, static_argnums=0, donate_argnums=(1, 2))
    table, _ = in_place(adam, table, adam.init(table), RowGrad(ids, jnp.ones((3, 128))))
    np.testing.assert_allclose(table[ids], -0.5, rtol=1e-4)
    assert jax.jit(jnp.count_nonzero)(table) == 3 * 128
