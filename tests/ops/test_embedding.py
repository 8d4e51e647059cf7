import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jslide.ops.embedding import embed, embed_gradient
from jslide.optim import to_dense

SHAPES = [([1], 1, 1), ([0, 3, 0, 70, 17, 0], 71, 129), ([5] * 7, 6, 37)]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(("lengths", "features", "width"), SHAPES)
def test_the_bag_is_the_matrix_product(backend, sparse_rows, lengths, features, width, dtype):
    rows, dense = sparse_rows(lengths, features)
    table = np.random.default_rng(1).normal(size=(features, width)).astype(dtype)
    np.testing.assert_allclose(jax.jit(embed)(table, rows), dense @ table.astype(np.float32), atol=2e-5)


@pytest.mark.parametrize(("lengths", "features", "width"), SHAPES)
def test_the_gradient_names_each_touched_row_once(backend, sparse_rows, lengths, features, width):
    rows, dense = sparse_rows(lengths, features)
    upstream = np.random.default_rng(1).normal(size=(len(lengths), width)).astype(np.float32)
    gradient = jax.jit(embed_gradient, static_argnums=2)(rows, upstream, features)
    assert (
        sorted(i for i in gradient.ids.tolist() if i < features) == np.flatnonzero(dense.any(axis=0)).tolist()
    )
    np.testing.assert_allclose(to_dense(features, gradient), dense.T @ upstream, atol=1e-5)


def test_lowers_for_cuda(lower_for_cuda, sparse_rows):
    rows, _ = sparse_rows([3, 40], 50)
    table = np.ones((50, 200), np.float32)
    assert lower_for_cuda(lambda t, r: embed_gradient(r, embed(t, r), 50), table, rows) == 3
