"""Each recipe for a mesh, against plain JAX on one device."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jslide

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs several devices")


def make_mesh(kind=AxisType.Explicit):
    return jax.make_mesh((2, 2), ("data", "model"), (kind, kind))


def batch_on(mesh, dense):
    return jax.device_put((dense.x, dense.y), NamedSharding(mesh, P("data")))


@pytest.mark.parametrize(
    ("kind", "split", "is_set", "options"),
    [
        (AxisType.Explicit, "model", True, {}),
        (AxisType.Explicit, "data", False, {}),
        (AxisType.Explicit, None, True, {}),
        (AxisType.Explicit, None, False, {}),
        (AxisType.Auto, "model", False, {"batch_axis": "data"}),
        (AxisType.Auto, None, True, {"batch_axis": "data"}),
    ],
)
def test_under_jit(dense, kind, split, is_set, options):
    mesh = make_mesh(kind)

    @jax.jit(donate_argnums=0)
    def step(head, kernel, x, y):
        best = head.top_k(x @ kernel, 2, exclude=y[:, None])[0]
        (value, update), kernel_grad = jax.value_and_grad(
            lambda kernel: head.loss(x @ kernel, y, **options), has_aux=True
        )(kernel)
        head.update((update + update) / 2)
        return head, (value, kernel_grad, jslide.global_norm(update)), best

    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        head = dense.head(mesh=split and mesh, axis=split)
        kernel = jax.device_put(dense.kernel, NamedSharding(mesh, P()))
        head, found, best = step(head, kernel, *batch_on(mesh, dense))
    dense.assert_close(found, (dense.value, dense.kernel_grad, np.linalg.norm(dense.table_grad)))
    dense.assert_stepped(head, dense.table_grad)
    logits = np.array(dense.logits(dense.x @ dense.kernel, dense.table))
    logits[np.arange(16), dense.y] = -np.inf
    np.testing.assert_array_equal(best, np.argsort(-logits)[:, :2])
    assert head.table.weights.get_value().addressable_shards[0].data.shape[0] == (19 if split else 37)


@pytest.mark.parametrize("split", ["model", None])
@pytest.mark.parametrize("check_vma", [True, False])
def test_under_the_caller_s_shard_map(dense, split, check_vma):
    mesh = make_mesh()
    head = dense.head(mesh=split and mesh, axis=split)
    specs = jslide.partition_specs(head)

    @jax.jit
    @jax.shard_map(
        mesh=mesh, in_specs=(specs, P(), P("data"), P("data")), out_specs=(specs, P()), check_vma=check_vma
    )
    def step(head, kernel, x, y):
        kernel = jax.lax.pcast(kernel, "data", to="varying")  # so that its gradient is this device's own
        (value, update), kernel_grad = jax.value_and_grad(lambda k: head.loss(x @ k, y), has_aux=True)(kernel)
        head.update(update := update.pmean("data"))
        head.rebuild()
        return head, (*jax.lax.pmean((value, kernel_grad), "data"), jslide.global_norm(update))

    if check_vma and jax.__version_info__ >= (0, 12, 1):
        with pytest.raises(jslide.ConfigError, match="check_vma=False"):
            step(head, dense.kernel, *batch_on(mesh, dense))
        return
    head, found = step(head, dense.kernel, *batch_on(mesh, dense))
    dense.assert_close(found, (dense.value, dense.kernel_grad, np.linalg.norm(dense.table_grad)))
    dense.assert_stepped(head, dense.table_grad)


def test_every_option_of_the_loss_gives_on_a_mesh_what_it_gives_on_one_device(dense):
    features = np.random.default_rng(1).normal(size=(37, 3)).astype(np.float32)

    @jax.jit
    def step(head, params, x, y):
        def loss(params):
            tower = lambda ids: jnp.asarray(features)[ids] @ params["tower"]  # noqa: E731
            options = {"label_encoder": tower, "scale": params["scale"], "prior": np.arange(37)}
            return head.loss(x @ params["kernel"], y, negatives=y + 0, weights=x[:, 0] ** 2, **options)

        (value, update), grads = jax.value_and_grad(loss, has_aux=True)(params)
        head.update(update)
        return value, grads, head.table.weights[...], head.bias.weights[...]

    make = functools.partial(dense.head, label_vectors="both", use_bias=True, loss=jslide.binary_loss)
    params = {"kernel": dense.kernel, "tower": np.ones((3, 8), np.float32), "scale": np.float32(3)}
    wanted = jax.device_get(step(make(), params, dense.x, dense.y))
    with jax.set_mesh(mesh := make_mesh()):
        value, grads, table, bias = jax.device_get(step(make(mesh=mesh), params, *batch_on(mesh, dense)))
    dense.assert_close((value, grads, table[:37], bias[:37]), wanted)


def test_a_sampled_step_does_not_depend_on_how_the_batch_is_split(dense):
    @jax.jit
    def step(head, x, y):
        vectors = head.table(y)
        (value, update), grad = jax.value_and_grad(
            lambda v: head.loss(v + x @ dense.kernel, y), has_aux=True
        )(vectors)
        head.update(update, head.table.gradient(y, grad))
        head.rebuild()
        return value, head.table.weights[...]

    with jax.set_mesh(mesh := make_mesh()):
        head = dense.head(mesh=mesh, sampler=jslide.SharedSampler(37, 12, 2, 4))
        dense.assert_close(
            *jax.device_get([step(head, *batch_on(mesh, dense)), step(head, dense.x, dense.y)])
        )


def test_misuse_under_shard_map_is_refused(dense):
    mesh = make_mesh()
    head, (x, y) = dense.head(mesh=mesh, axis="data"), batch_on(mesh, dense)

    def run(specs, rows, check_vma=True, **options):
        def loss(head, x, y):
            return head.loss(x @ dense.kernel, y, **options)[0][None]

        mapped = jax.shard_map(
            loss, mesh=mesh, in_specs=(specs, rows, rows), out_specs=rows, check_vma=check_vma
        )
        return jax.jit(mapped)(
            jax.device_put(head, jax.tree.map(lambda s: NamedSharding(mesh, s), specs)), x, y
        )

    specs = jslide.partition_specs(head)
    with pytest.raises(jslide.ConfigError, match="the batch must be the same"):
        run(specs, P("data"))
    assert np.isnan(run(specs, P("data"), check_vma=False)).all()
    with pytest.raises(jslide.ConfigError, match="pmean"):
        run(specs, P("data"), batch_axis="data")
    with pytest.raises(jslide.ConfigError, match="partition_specs"):
        run(P(), P("data"), check_vma=False)
