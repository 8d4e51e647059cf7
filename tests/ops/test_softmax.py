import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jslide.ops.softmax import NOTHING, shared_softmax
from jslide.ops.sparse import PAD


def outputs_and_gradients(function, hidden, labels, offsets, upstream):
    outputs, backward = jax.vjp(function, hidden, labels, offsets)
    return [*outputs, *backward(upstream)]


@pytest.mark.parametrize("bound", [None, 12.0])
@pytest.mark.parametrize(
    ("lengths", "slots", "width"), [([1], 3, 1), ([2, 0, 19, 1] * 33, 131, 67), ([257, 1], 300, 5)]
)
def test_it_equals_the_dense_softmax(backend, sparse_rows, lengths, slots, width, bound):
    rng = np.random.default_rng(0)
    positives, dense = sparse_rows(lengths, slots - 1)
    hidden, labels = (rng.normal(size=(n, width)) for n in (len(lengths), slots))
    hidden, labels = (
        (x / np.linalg.norm(x, axis=1, keepdims=True)).astype(np.float32) for x in (hidden, labels)
    )
    hidden, labels = (12 * hidden).astype(jnp.bfloat16).astype(np.float32), labels.astype(jnp.bfloat16)
    offsets = np.append(rng.uniform(0, 5, slots - 1), NOTHING).astype(np.float32)
    upstream = tuple(rng.normal(size=n).astype(np.float32) for n in (len(lengths), len(positives.ids)))
    upstream[0][1::7] = 0  # a row whose gradient comes from its positives alone

    def plain(hidden, labels, offsets):
        logits = jnp.dot(hidden, labels.astype(jnp.float32).T, precision="highest") + offsets[None, :]
        chosen = jnp.where(positives.ids == PAD, 0, logits[positives.rows, positives.ids])
        return jax.nn.logsumexp(
            jnp.where(np.pad(dense, ((0, 0), (0, 1))) > 0, NOTHING, logits), axis=1
        ), chosen

    run = jax.jit(outputs_and_gradients, static_argnums=0)
    expected = run(plain, hidden, labels, offsets, upstream)
    found = run(lambda *inputs: shared_softmax(*inputs, positives, bound), hidden, labels, offsets, upstream)
    for mine, exact in zip(found, expected, strict=True):
        mine, exact = np.asarray(mine, np.float32), np.asarray(exact, np.float32)
        assert np.linalg.norm(mine - exact) <= 2**-7 * np.linalg.norm(exact)  # a few bfloat16 roundings


@pytest.mark.parametrize("bound", [None, 12.0])
def test_a_row_with_no_negatives_has_finite_gradients(backend, sparse_rows, bound):
    positives, _ = sparse_rows([2], 2, spare=0)
    inputs = jnp.ones((1, 4)), jnp.ones((2, 4)), jnp.zeros(2), (jnp.zeros(1), jnp.ones(2))
    run = jax.jit(outputs_and_gradients, static_argnums=0)
    negatives, logits, of_hidden, of_labels, _ = run(lambda *x: shared_softmax(*x, positives, bound), *inputs)
    assert negatives[0] == np.float32(NOTHING)
    for found, expected in ((logits, 4), (of_hidden, 2), (of_labels, 1)):
        np.testing.assert_allclose(found, expected)


def test_lowers_for_cuda(lower_for_cuda, sparse_rows):
    positives, _ = sparse_rows([3] * 200, 300)
    inputs = jnp.ones((200, 100)), jnp.ones((300, 100), jnp.bfloat16), jnp.zeros(300)
    assert lower_for_cuda(lambda *x: shared_softmax(*x, positives, 12.0), *inputs) == 3
