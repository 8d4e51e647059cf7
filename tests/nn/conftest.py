from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jslide


@pytest.fixture(scope="session")
def dense():
    """A small problem, and its loss in plain JAX on one device. 37 labels divide over no devices."""
    labels, width, rng = 37, 8, np.random.default_rng(0)
    x, kernel, table = (rng.normal(size=s).astype(np.float32) for s in ((16, 5), (5, width), (labels, width)))
    y = rng.integers(0, labels, 16, np.int32)

    def head(**options):
        """Its Adam has a large epsilon, so that a step shows the gradient's size, and not just its sign."""
        made = jslide.SampledHead(
            labels, width, jslide.RowAdam(1.0, b1=0, b2=0, eps=1.0), rngs=jax.random.key(0), **options
        )
        if made.table is not None:
            made.table.load(table)
        return made

    @jax.jit
    def logits(hidden, table, scale=12.0):
        units = [v / jnp.linalg.norm(v, axis=1, keepdims=True) for v in (hidden, table)]
        return scale * jnp.dot(units[0], units[1].T, precision="highest")

    def entropy(logits, y):
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], axis=1)[:, 0]

    def loss(kernel, table):
        return entropy(logits(jnp.dot(x, kernel, precision="highest"), table), y).mean()

    def assert_close(found, wanted):
        exact = jax.default_backend() == "cpu"
        for got, expected in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
            np.testing.assert_allclose(got, expected, atol=(2e-5 if exact else 3e-2) * np.abs(expected).max())

    def assert_stepped(head, gradient):
        moved = table - np.asarray(head.table.weights.get_value())[:labels]
        assert_close(moved, gradient / (np.abs(gradient) + 1))

    for shared in (x, kernel, table, y):
        shared.flags.writeable = False
    value, gradients = jax.jit(jax.value_and_grad(loss, (0, 1)))(kernel, table)
    value, (kernel_grad, table_grad) = jax.device_get((value, gradients))
    return SimpleNamespace(**locals())
