"""What would otherwise go wrong in silence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jslide
from jslide.nn.row_grad import to_dense


def leaves(module):
    return jax.tree.leaves(jax.device_get(nnx.state(module)))


def test_a_label_tower_sees_only_active_labels_and_can_tell_the_empty_slots(dense):
    head = dense.head(label_vectors="encoder", sampler=jslide.SharedSampler(37, 6, 0))
    hidden, y, seen = dense.x[:4] @ dense.kernel, dense.y[:4], {}

    def recording(ids, mask):
        seen.update(ids=ids, mask=mask)
        return jnp.asarray(dense.table)[ids]

    ids, mask = jax.jit(
        lambda: head.loss(hidden, y, label_encoder=recording) and (seen["ids"], seen["mask"])
    )()
    active = np.asarray(ids)[np.asarray(mask)]
    assert set(y) < set(active) == set(ids.tolist()) and len(set(active)) == len(active) <= 10 < len(ids)

    @jax.jit
    @jax.value_and_grad
    def loss(kernel, features):
        def normalized(ids):
            return (vectors := features[ids] @ kernel) - vectors.mean(axis=0, keepdims=True)

        return head.loss(hidden, y, label_encoder=normalized)[0]

    spoiled = np.where(np.isin(np.arange(37), active)[:, None], dense.table, np.float32("nan"))
    dense.assert_close(loss(np.eye(8, dtype="f"), spoiled), loss(np.eye(8, dtype="f"), dense.table))


def test_derivatives_that_the_head_lacks_raise(dense):
    head, hidden = dense.head(), dense.x @ dense.kernel
    with pytest.raises(jslide.ConfigError, match="no second derivative"):
        jax.eval_shape(jax.hessian(lambda h: head.loss(h, dense.y)[0]), hidden)
    with pytest.raises(jslide.ConfigError, match='reduction="none"'):
        jax.eval_shape(jax.grad(lambda h: head.loss(h, dense.y, reduction="none")[0].sum()), hidden)


def test_a_trained_table_is_not_looked_up_inside_grad():
    def gradient(optimizer):
        table = jslide.RowTable(5, 2, optimizer, rngs=jax.random.key(0))
        return jax.eval_shape(jax.grad(lambda factor: factor * table(jnp.arange(2)).sum()), 1.0)

    assert gradient(None).shape == ()
    with pytest.raises(jslide.ConfigError, match="looked up inside"):
        gradient(jslide.RowAdam(0.1))


def test_soft_targets_keep_their_values(dense):
    head, hidden = dense.head(loss=jslide.softmax_loss), dense.x @ dense.kernel
    other, logits = (dense.y + 1) % 37, dense.logits(hidden, dense.table)
    soft = jslide.SparseRows.from_padded(np.stack([dense.y, other], axis=1), np.tile([0.8, 0.2], (16, 1)))
    wanted = 0.8 * dense.entropy(logits, dense.y) + 0.2 * dense.entropy(logits, other)
    dense.assert_close(jax.jit(head.loss)(hidden, soft)[0], wanted.mean())


def test_weights_of_0_and_1_are_a_mask(dense):
    head, hidden, mask = dense.head(), dense.x @ dense.kernel, np.arange(16) % 3 > 0
    results = (
        jax.jit(head.loss)(hidden, dense.y, **each) for each in ({"mask": mask}, {"weights": mask * 1.0})
    )
    dense.assert_close(*((value, update.rows, to_dense(37, update.table)) for value, update in results))


@pytest.mark.parametrize("exact", [False, True])
def test_reductions_z_loss_and_softcap_are_those_of_the_plain_function(dense, exact):
    head, hidden = dense.head(scale=None, use_bias=True), dense.x @ dense.kernel
    y = np.where(np.arange(16) == 3, -1, dense.y)
    options = {"z_loss": 0.1, "softcap": 4.0, "weights": dense.x[:, 0] ** 2}

    def both(hidden, table, bias):
        ours = jax.value_and_grad(head.loss, has_aux=True)
        (value, update), grad = ours(hidden, y, exact=exact, reduction="sum", **options)
        found = value, (grad, to_dense(37, update.table), to_dense(37, update.bias)[:, 0])
        wanted = jax.value_and_grad(
            lambda h, t, b: jslide.linear_cross_entropy(h, t, y, bias=b, reduction="sum", **options),
            (0, 1, 2),
        )(hidden, table, bias)
        each = head.loss(hidden, y, exact=exact, reduction="none", **options)[0]
        return (found, each), (
            wanted,
            jslide.linear_cross_entropy(hidden, table, y, reduction="none", **options),
        )

    dense.assert_close(*jax.jit(both)(hidden, dense.table, np.zeros(37, np.float32)))


@pytest.mark.parametrize("lazy", [True, False])
def test_an_update_that_is_not_finite_changes_nothing(dense, lazy, backend):
    head = jslide.SampledHead(37, 8, jslide.RowAdam(0.1, lazy=lazy), rngs=jax.random.key(0), use_bias=True)
    hidden = dense.x @ dense.kernel

    @jax.jit
    def step(head, hidden, rate_scale):
        head.update(update := head.loss(hidden, dense.y)[1], rate_scale=rate_scale)
        return head, update.is_finite()

    head, is_finite = step(head, hidden, 1.0)
    assert is_finite and head.steps == 1
    after, is_finite = step(head, np.where(np.arange(16)[:, None] == 2, np.float32("inf"), hidden), 0.0)
    assert not is_finite
    for skipped in (after, step(head, hidden, np.nan)[0]):
        np.testing.assert_equal(leaves(skipped), leaves(head))


def test_added_labels_start_as_the_first_ones_did():
    head = jslide.SampledHead(
        5, 8, None, rngs=jax.random.key(0), init_scale=2, use_bias=True, bias_init_scale=3
    )
    head.grow(400, rngs=jax.random.key(1))
    deviations = [np.std(table.weights[...][5:]) for table in (head.table, head.bias)]
    assert deviations == pytest.approx([2, 3], rel=0.15)


@pytest.mark.parametrize("family", [jslide.SimHash, jslide.DensifiedWTA, jslide.MinHash])
def test_hash_functions_take_vectors_of_any_shape(family):
    family, vectors = family(3, 2), np.random.default_rng(0).normal(size=(4, 8, 16)).astype(np.float32)

    @jax.jit
    def both(vectors):
        functions = family.draw(jax.random.key(0), 16)
        return family.codes(functions, vectors), family.codes(functions, vectors[2])

    codes, third = both(vectors)
    assert codes.shape == (4, 8, 3) and (codes[2] == third).all()


def test_the_public_gather_pads_and_has_a_gradient(dense, backend):
    ids = np.array([[3, -1], [jslide.PAD, 3]])
    rows, pullback = jax.vjp(jax.jit(lambda table: jslide.gather_rows(table, ids)), dense.table)
    np.testing.assert_array_equal(rows, np.eye(2)[..., None] * dense.table[3])
    np.testing.assert_array_equal(pullback(jnp.ones_like(rows))[0][:, 0], 2 * (np.arange(37) == 3))
    assert np.isnan(jax.jit(jslide.gather_rows)(dense.table, jnp.array([37]))).all()
