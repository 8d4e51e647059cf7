import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jslide

ROWS, WIDTH = 30, 8
RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def table():
    """Its first step is minus the gradient, nearly."""
    optimizer = jslide.RowAdam(1e5, eps=1e5)
    return jax.jit(lambda key: jslide.RowTable(ROWS, WIDTH, optimizer, rngs=key))(jax.random.key(0))


@jax.jit
def use(table, inputs, of_vectors, *more):
    vectors = table(inputs)
    table.update(table.gradient(inputs, of_vectors), *more)
    return vectors, table.weights[...]


def check(table, inputs, matrix, *more, extra=0):
    weights = np.asarray(table.weights[...])
    of_vectors = RNG.normal(size=(*matrix.shape[:-1], WIDTH)).astype(np.float32)
    vectors, after = use(table, inputs, of_vectors, *more)
    np.testing.assert_allclose(vectors, matrix @ weights, atol=1e-6)
    gradient = matrix.reshape(-1, ROWS).T @ of_vectors.reshape(-1, WIDTH) + extra
    np.testing.assert_allclose(weights - after, gradient, rtol=1e-3, atol=1e-6)


def test_ids_with_repeats_and_empty_places(table, backend):
    ids = np.array([[4, 4, -1], [29, 0, 4]])
    check(table, ids, np.eye(ROWS + 1)[ids][..., :ROWS])


def test_sparse_rows(table, backend, sparse_rows):
    check(table, *sparse_rows([20, 0, 20], ROWS))


def test_a_dense_gradient_adds_to_a_sparse_one(table):
    extra = RNG.normal(size=(ROWS, WIDTH)).astype(np.float32)
    check(table, np.array([4, 4], np.uint8), np.eye(ROWS)[[4, 4]], extra, extra=extra)


def test_an_id_past_the_table_is_never_silent(table):
    with pytest.raises(jslide.DataError, match="id 30"):
        table([1, ROWS])
    ids = jnp.array([[1], [ROWS]])
    for inputs in (ids, jslide.SparseRows.from_padded(ids)):
        vectors = jax.jit(jslide.RowTable.__call__)(table, inputs)
        assert np.isnan(vectors).reshape(2, -1).all(axis=1).tolist() == [False, True]


def test_a_gradient_of_another_shape_is_refused(table):
    with pytest.raises(jslide.DataError, match=r"\(2, 8\)"):
        table.gradient([1, 2], np.zeros((2, 1, WIDTH)))
