"""`linear_cross_entropy`, against Optax on whole logits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jslide

EVERYTHING = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 3.0}
needs_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs several devices")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("jslide.ops.cross_entropy._chunk_rows", lambda labels, width: 5)
    with jax.default_matmul_precision("highest"):
        yield


def problem(shape=(4, 6), labels=12, width=8, seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"hidden": (*shape, width), "table": (labels, width), "bias": (labels,), "weights": shape}
    arrays = {name: rng.normal(size=size).astype(np.float32) for name, size in shapes.items()}
    return arrays | {"weights": np.abs(arrays["weights"])}, rng.integers(-1, labels, shape, np.int32)


def reference(arrays, targets, mask=True, reduction="mean", label_smoothing=0.0, z_loss=0.0, softcap=None):
    with jax.numpy_rank_promotion("allow"):
        logits = (arrays["hidden"] @ arrays["table"].T).astype(jnp.float32) + arrays.get("bias", 0.0)
    logits = softcap * jnp.tanh(logits / softcap) if softcap else logits
    soft = optax.smooth_labels(jax.nn.one_hot(targets, logits.shape[-1]), label_smoothing)
    losses = optax.softmax_cross_entropy(logits, soft) + z_loss * jax.nn.logsumexp(logits, axis=-1) ** 2
    weights = jnp.where((targets >= 0) & mask, arrays.get("weights", 1.0), 0)
    if reduction == "none":
        return losses * weights
    return (losses * weights).sum() / (weights.sum() if reduction == "mean" else 1)


def ours(arrays, targets, **options):
    return jslide.linear_cross_entropy(targets=targets, **arrays, **options)


def with_gradients(function, **options):
    """The sine gives each loss a cotangent of its own."""

    def total(arrays, targets):
        return jnp.sin(value := function(arrays, targets, **options)).sum(), value

    return jax.jit(jax.grad(total, has_aux=True))


@pytest.mark.parametrize("seed", range(8))
def test_any_shape_and_any_options_give_the_dense_loss_and_gradients(dense, seed):
    rng = np.random.default_rng(seed)
    shape = [(), (7,), (3, 11), (2, 1, 13)][seed % 4]
    arrays, targets = problem(shape, int(rng.integers(2, 140)), int(rng.integers(1, 20)), seed)
    targets, mask = np.array(targets), np.array(rng.random(shape) < 0.8)
    targets.flat[0], mask.flat[0] = 1, True
    arrays = {k: v for k, v in arrays.items() if k in ("hidden", "table") or (shape and rng.random() < 0.7)}
    options = {name: value for bit, (name, value) in enumerate(EVERYTHING.items()) if seed >> bit & 1}
    options |= {"reduction": ("mean", "sum", "none")[seed % 3], "mask": mask}
    found, wanted = (with_gradients(each, **options)(arrays, targets) for each in (ours, reference))
    for got, expected in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-3 * np.abs(expected).max(), strict=True)


def test_ignored_examples_may_hold_anything_and_a_target_past_the_table_is_never_silent(dense):
    arrays, targets = problem()
    mask = np.arange(24).reshape(4, 6) % 3 > 0
    spoiled = arrays | {"hidden": np.where(mask[..., None], arrays["hidden"], np.float32("nan"))}
    run = with_gradients(ours, mask=mask)
    dense.assert_close(run(spoiled, np.where(mask, targets, 99)), run(arrays, targets))
    assert not any(np.any(x) for x in jax.tree.leaves(run(arrays, np.full_like(targets, -100))))
    assert np.isnan(run(arrays, np.full_like(targets, 12))[1])
    with pytest.raises(jslide.DataError, match="has the id 12"):
        ours(arrays, np.full_like(targets, 12))


def test_in_bfloat16_its_gradients_are_no_worse_than_those_of_optax():
    arrays, targets = problem((64,), 300, 32)
    arrays = {"hidden": arrays["hidden"], "table": arrays["table"] / 4}
    rounded = jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), arrays)
    exact, plain = (jax.jit(jax.grad(reference))(each, targets) for each in (arrays, rounded))
    found = jax.jit(jax.grad(ours))(rounded, targets)
    for name, wanted in exact.items():
        errors = [np.linalg.norm(np.asarray(each[name], np.float32) - wanted) for each in (found, plain)]
        assert found[name].dtype == jnp.bfloat16 and errors[0] <= 1.02 * errors[1]


def test_it_works_under_vmap_scan_and_remat_and_has_a_second_derivative(dense):
    arrays, targets = problem()

    def transformed(function, hidden, table):
        def loss(hidden, targets):
            return function({"hidden": hidden, "table": table}, targets, z_loss=0.1)

        mapped = jax.vmap(loss)(hidden, targets)
        scanned = jax.lax.map(lambda batch: jax.checkpoint(loss)(*batch), (hidden, targets))
        return (mapped * scanned).sum() + jnp.square(jax.grad(loss)(hidden, targets)).sum()

    found, wanted = (
        jax.jit(jax.grad(functools.partial(transformed, each), (0, 1)))(arrays["hidden"], arrays["table"])
        for each in (ours, reference)
    )
    dense.assert_close(found, wanted)


@needs_devices
@pytest.mark.parametrize(
    ("kind", "hidden", "table", "reduction"),
    [
        (AxisType.Explicit, P("data"), P("model"), "mean"),
        (AxisType.Explicit, P("data", "model"), P("data", "model"), "none"),
        (AxisType.Explicit, P(), P(("data", "model")), "sum"),
        (AxisType.Auto, P("data"), P("model"), "mean"),
    ],
)
def test_the_batch_and_the_labels_may_be_split_over_a_mesh(dense, kind, hidden, table, reduction):
    (arrays, targets), options = problem(), EVERYTHING | {"reduction": reduction}
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
    specs = {"hidden": hidden, "table": table, "bias": P(), "weights": hidden}, hidden
    placed = jax.device_put((arrays, targets), jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    wanted = jax.device_get(with_gradients(reference, **options)(arrays, targets))
    with jax.set_mesh(mesh):
        dense.assert_close(jax.device_get(with_gradients(ours, **options)(*placed)), wanted)


@needs_devices
def test_it_works_within_the_caller_s_shard_map(dense):
    arrays, targets = problem()
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
    specs = {"hidden": P("data"), "table": P(), "bias": P(), "weights": P("data")}, P("data")

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=P())
    def mapped(arrays, targets):
        return jax.lax.psum(ours(arrays, targets, reduction="sum"), "data")

    wanted = jax.grad(reference)(arrays, targets, reduction="sum")
    dense.assert_close(jax.jit(jax.grad(mapped))(arrays, targets), wanted)


@pytest.mark.parametrize(("reduction", "products"), [("mean", 3), ("none", 4)])
def test_it_holds_no_array_of_all_logits_and_takes_the_fewest_products(reduction, products):
    arrays, targets = problem((1024,), 4096)
    compiled = with_gradients(ours, reduction=reduction, **EVERYTHING).lower(arrays, targets).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1024 * 4096
    assert jax.default_backend() != "cpu" or compiled.as_text().count(" dot(") == products


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"table": np.ones((8, 12), np.float32)}, "pass kernel.T"),
        ({"bias": np.ones(8, np.float32)}, "bias must"),
        ({"targets": np.ones((4, 6, 12), np.int32)}, "targets must have the shape"),
        ({"targets": np.ones((4, 6), np.float32)}, "integers"),
        ({"reduction": "average"}, "mean, sum or none"),
        ({"label_smoothing": 1.5}, "label_smoothing"),
        ({"z_loss": -1}, "z_loss"),
        ({"softcap": 0}, "softcap"),
    ],
)
def test_misuse_is_named(change, message):
    arrays, targets = problem()
    with pytest.raises(jslide.InputError, match=message):
        jslide.linear_cross_entropy(**arrays | {"targets": targets} | change)
