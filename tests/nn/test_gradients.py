"""With every label active, each loss and its gradients equal those of the dense formula."""

import functools

import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import pytest

import jslide
from jslide.nn.gradients import Inputs, Objective, Weights
from jslide.nn.losses import LOSSES
from jslide.nn.row_grad import to_dense
from jslide.nn.targets import Targets
from jslide.ops.backend import matmul_dtype

LABELS, WIDTH = 37, 24
LENGTHS = [3, 1, 0, LABELS, 2]  # one row has no label, and one no negative


@functools.partial(jax.jit, static_argnums=(0, 1))
@functools.partial(jax.value_and_grad, argnums=(2, 3, 4))
def dense(loss, scale, hidden, table, bias, targets):
    if scale:
        hidden = scale * hidden / jnp.linalg.norm(hidden, axis=1, keepdims=True)
        table = table / jnp.linalg.norm(table, axis=1, keepdims=True)
    logits = jnp.dot(hidden, table.T, precision="highest") + bias[None]
    if loss == "softmax":
        return -jnp.sum(targets * jax.nn.log_softmax(logits))
    others = jnp.sum(jnp.exp(logits), axis=1, keepdims=True, where=targets == 0)
    return jnp.sum(targets * (jnp.log(jnp.exp(logits) + others) - logits))


def compare(sampler, loss, scale, use_bias, positives, targets, in_chunks=False):
    rng = np.random.default_rng(0)
    hidden, table = (rng.normal(0, 0.7, (n, WIDTH)).astype(np.float32) for n in (len(LENGTHS), LABELS))
    bias = rng.normal(0, use_bias, LABELS).astype(np.float32)

    @jax.jit
    def ours(hidden, table, bias):
        key, mask = jax.random.key(0), jnp.ones(len(hidden), bool)
        active = sampler.sample(sampler.build(key, table), key, hidden, positives, mask)
        objective = Objective(LOSSES[loss], 0.0, scale, LABELS, in_chunks=in_chunks)
        weights = Weights(table, bias if bias is None else bias[:, None])
        given = Targets(positives, jnp.ones(len(hidden)), jnp.ones(len(hidden)), positives)
        (value, of_weights), hidden_grad = jax.value_and_grad(
            lambda hidden: objective(weights, Inputs(hidden, None, None), active, given), has_aux=True
        )(hidden)
        result = value, hidden_grad, *of_weights
        return [to_dense(LABELS, part) if isinstance(part, jslide.RowGrad) else part for part in result]

    value, gradients = dense(loss, scale, hidden, table, bias, targets)
    found = ours(hidden, table, bias if use_bias else None)
    tolerance = 2e-5 if matmul_dtype() == jnp.float32 else 3e-2
    for got, wanted in list(zip(found, (value, *gradients), strict=True))[: 3 + use_bias]:
        np.testing.assert_allclose(
            got.reshape(wanted.shape), wanted, atol=tolerance * float(np.abs(wanted).max())
        )


@pytest.mark.parametrize("use_bias", [False, True])
@pytest.mark.parametrize("scale", [12.0, None])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_shared_set_of_all_labels(loss, scale, use_bias, backend, sparse_rows):
    compare(jslide.FullSampler(LABELS), loss, scale, use_bias, *sparse_rows(LENGTHS, LABELS))


@pytest.mark.parametrize(("loss", "scale", "use_bias"), [("softmax", None, True), ("decoupled", 12.0, False)])
def test_the_same_in_chunks(loss, scale, use_bias, backend, sparse_rows, monkeypatch):
    monkeypatch.setattr("jslide.ops.chunked_softmax.chunk_size", lambda rows: 20)  # the last one overlaps
    compare(jslide.FullSampler(LABELS), loss, scale, use_bias, *sparse_rows(LENGTHS, LABELS), in_chunks=True)


def test_a_label_repeated_in_a_row_has_the_gradient_of_what_is_scored():
    hidden, rows = (jax.random.normal(jax.random.key(n), (n, 4)) for n in (2, 16))
    positives = jslide.SparseRows.from_padded(np.array([[3, 3, 5], [1, -1, -1]]))
    active = jslide.FullSampler(16).sample(None, None, hidden, positives, None)

    def loss(hidden, rows):
        return jslide.decoupled_loss(*jslide.score(hidden, rows, active, positives), positives)

    jax.test_util.check_grads(jax.jit(loss), (hidden, rows), 1, ["rev"], atol=1e-2, rtol=1e-2, eps=1e-2)


def test_a_scale_too_large_for_a_fixed_shift(sparse_rows):
    compare(jslide.SharedSampler(LABELS, LABELS), "softmax", 100.0, False, *sparse_rows(LENGTHS, LABELS))


@pytest.mark.parametrize(("loss", "scale", "use_bias"), [("softmax", None, True), ("decoupled", 12.0, False)])
def test_a_set_of_all_labels_for_each_row(loss, scale, use_bias, sparse_rows):
    sampler = jslide.PerRowSampler(LABELS, jslide.SimHash(1, 2), 4, capacity=LABELS, min_active=LABELS)
    compare(sampler, loss, scale, use_bias, *sparse_rows(LENGTHS, LABELS))
