import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jslide

PER_ROW = jslide.PerRowSampler(37, jslide.SimHash(1, 2), 4, capacity=37, min_active=37)


def gradients(head, kernel, x, y):
    return jax.grad(lambda kernel: head.loss(x @ kernel, y), has_aux=True)(kernel)


@pytest.mark.parametrize("sampler", [None, PER_ROW], ids=["shared", "per row"])
@pytest.mark.parametrize("way", ["sum", "scan"])
def test_microbatches_add_up_to_the_whole_batch(dense, way, sampler):
    @jax.jit
    def step(head, xs, ys):
        if way == "sum":
            updates = sum(gradients(head, dense.kernel, x, y)[1] for x, y in zip(xs, ys, strict=True))
        else:
            updates = jax.lax.map(lambda batch: gradients(head, dense.kernel, *batch)[1], (xs, ys))
        head.update(updates / 2)
        return head

    head = step(dense.head(sampler=sampler), dense.x.reshape(2, 8, -1), dense.y.reshape(2, 8))
    dense.assert_stepped(head, dense.table_grad)


def test_clipping_by_the_joint_norm_with_a_tied_table_and_a_weight(dense):
    ids, vectors_grad = np.array([[3, 3], [dense.y[0], -1]]), np.ones((2, 2, 8), np.float32)

    @jax.jit
    def step(head):
        kernel_grad, update = gradients(head, dense.kernel, dense.x, dense.y)
        both = kernel_grad, np.float32(0.5) * update + head.table.gradient(ids, vectors_grad)
        kernel_grad, update = jslide.clip_by_global_norm(both, 0.25)
        head.update(update)
        return head, kernel_grad, jslide.global_norm(both)

    table_grad = 0.5 * dense.table_grad
    np.add.at(table_grad, ids.ravel()[:3], 1)
    head, kernel_grad, norm = step(dense.head())
    wanted, _ = optax.clip_by_global_norm(0.25).update((dense.kernel_grad, table_grad), None)
    dense.assert_close((kernel_grad, norm), (wanted[0], optax.tree.norm((dense.kernel_grad, table_grad))))
    dense.assert_stepped(head, np.asarray(wanted[1]))


@pytest.mark.parametrize("sampler", [None, PER_ROW], ids=["shared", "per row"])
@pytest.mark.parametrize(
    "careless",
    [
        lambda update: jax.tree.map(jnp.add, update, update),
        lambda update: jax.tree.map(lambda leaf: leaf / 4, update),
        lambda update: jax.vmap(lambda _: jax.lax.psum(update, "i"), axis_name="i")(jnp.ones(2)),
        optax.tree.norm,
    ],
    ids=["add", "divide", "psum", "norm"],
)
def test_arithmetic_that_would_reach_the_ids_raises(dense, careless, sampler):
    update = jax.eval_shape(lambda: gradients(dense.head(sampler=sampler), dense.kernel, dense.x, dense.y)[1])
    with pytest.raises((TypeError, NotImplementedError), match=r"jslide gradient's ids|abstract method"):
        jax.eval_shape(careless, update)


def test_gradients_that_were_stacked_or_joined_are_summed():
    table = jslide.RowTable(
        5, 1, jslide.RowAdam(1.0, b1=0, b2=0, eps=1.0), rngs=jax.random.key(0), init_scale=0
    )

    @jax.jit
    def step(table):
        part = table.gradient(np.array([1, 4, 4]), np.ones((3, 1), np.float32))
        joined = jax.tree.map(lambda leaf: jnp.concatenate([leaf, leaf]), part)
        table.update(joined)
        stacked = jslide.RowGrad(np.array([[1, -1], [1, 2]]), np.ones((2, 2, 1)))
        return table, jslide.global_norm(joined), jslide.global_norm(stacked)

    table, *norms = step(table)
    np.testing.assert_allclose(table.weights[...].ravel(), [0, -2 / 3, 0, 0, -4 / 5], rtol=1e-5)
    np.testing.assert_allclose(norms, [20**0.5, 5**0.5], rtol=1e-6)


def test_gradients_of_other_tables_are_refused():
    def misuse(combine):
        tables = [jslide.RowTable(n, 2, jslide.RowAdam(1.0), rngs=jax.random.key(0)) for n in (5, 6)]
        combine(tables[0], *(table.gradient(np.array([1]), np.ones((1, 2))) for table in tables))

    with pytest.raises(jslide.DataError, match=r"tables of \[5, 6\] rows"):
        jax.eval_shape(lambda: misuse(lambda _, first, second: first + second))
    with pytest.raises(jslide.DataError, match=r"one of \(6, 2\)"):
        jax.eval_shape(lambda: misuse(lambda table, _, second: table.update(second)))
