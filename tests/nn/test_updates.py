import jax
import numpy as np
import optax
import pytest

import jslide
from jslide import RowGrad

TABLE, ADAM = np.zeros((5, 4)), jslide.RowAdam(1e5, eps=1e5)  # its first step is minus the gradient, nearly


def after(gradient, optimizer=ADAM, rows=5):
    return jslide.apply_rows(optimizer, TABLE, ADAM.init(TABLE[:rows]), gradient)[0]


def test_a_negative_id_touches_no_row(backend):
    table = jax.jit(lambda: after(RowGrad(np.array([1, -1]), np.ones((2, 4)))))()
    np.testing.assert_allclose(table[:, 0], [0, -1, 0, 0, 0], rtol=1e-3)


def test_ids_of_any_shape_merge():
    parts = RowGrad(np.array([[1, 1], [-1, 3]]), np.ones((2, 2, 4))), RowGrad(np.array([1]), np.ones((1, 4)))
    table = jax.jit(lambda parts: after(jslide.merge_rows(5, *parts)))(parts)
    np.testing.assert_allclose(table[:, 0], [0, -3, 0, -1, 0], rtol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([RowGrad([1, 2], np.ones((2, 1)))], r"one of \(5, 1\)"),
        ([np.ones((1, 4))], r"one of \(1, 4\)"),
        ([RowGrad([1, 2], np.ones((3, 4)))], "for each id"),
        ([RowGrad([5], np.ones((1, 4)))], "id 5"),
        ([TABLE, optax.adam(1.0)], "RowAdam"),
        ([TABLE, ADAM, 4], "its state 4"),
    ],
)
def test_misuse_is_named(arguments, message):
    with pytest.raises(jslide.InputError, match=message):
        jax.eval_shape(lambda: after(*arguments))
