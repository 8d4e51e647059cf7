"""The head among Optax's optimizers, Orbax's checkpoints and Flax's serialization."""

import dataclasses
import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jslide

needs_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs several devices")
KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def as_optax_promotes():
    with jax.numpy_dtype_promotion("standard"):
        yield


@jax.jit
def stepped(module, gradient):
    module.update(gradient)
    return module


@pytest.mark.parametrize("optimizer", [optax.sgd(0.1, 0.9), optax.adagrad(0.1), optax.lion(0.1)])
def test_a_touched_row_takes_optax_s_steps_and_the_others_wait(dense, optimizer):
    table = jslide.RowTable(4, 8, optimizer, rngs=KEY)
    table.grow(6, rngs=KEY)
    first, rows = np.array(table.weights[...]), np.array([1, 5])
    wanted, state = first[rows], optimizer.init(first[rows])
    for gradient in dense.table[:9].reshape(3, 3, 8):
        table = stepped(table, jslide.RowGrad(np.append(rows, -1), gradient))
        changes, state = jax.jit(optimizer.update)(gradient[:2], state, wanted)
        wanted = wanted + changes
    first[rows] = wanted
    dense.assert_close(table.weights[...], first)
    assert table.steps == 3


@pytest.mark.parametrize(
    "optimizer", [optax.adafactor(0.1), optax.chain(optax.clip_by_global_norm(1), optax.sgd(1))]
)
def test_an_optimizer_that_mixes_rows_is_refused(optimizer):
    with pytest.raises(jslide.ConfigError, match="each row apart"):
        jax.eval_shape(lambda: jslide.RowTable(4, 8, optimizer, rngs=KEY))


def test_a_head_keeps_in_step_with_multi_steps_and_its_bias_does_not_decay(dense):
    chain = optax.MultiSteps(optax.chain(optax.add_decayed_weights(0.5), optax.sgd(1.0)), 2)
    head = jslide.SampledHead(37, 8, chain, rngs=KEY, use_bias=True, bias_init_scale=1)
    head.table.load(dense.table)
    bias, hidden = np.array(head.bias.weights[...]), dense.x @ dense.kernel
    step = jax.jit(
        lambda head, rows: stepped(head, head.loss(hidden[rows[0]], dense.y[rows[0]])[1]), static_argnums=1
    )
    head = step(head, (range(8),))
    np.testing.assert_array_equal(head.table.weights[...], dense.table)
    head = step(head, (range(8, 16),))
    gradients = jax.grad(lambda t, b: dense.entropy(dense.logits(hidden, t) + b.T, dense.y).mean(), (0, 1))
    table_grad, bias_grad = jax.jit(gradients)(dense.table, bias)
    dense.assert_close(
        (head.table.weights[...], head.bias.weights[...]), (dense.table / 2 - table_grad, bias - bias_grad)
    )


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=needs_devices)])
def test_updates_add_up_in_a_scan_s_carry_and_touch_only_active_labels(dense, devices):
    mesh = jax.make_mesh((devices,), ("model",)) if devices > 1 else None
    head = dense.head(sampler=jslide.SharedSampler(37, 4, 0), use_bias=True, mesh=mesh)
    batches = (dense.x @ dense.kernel).reshape(4, 4, 8), dense.y.reshape(4, 4)

    @jax.jit
    def both(head):
        def add(total, batch):
            return total + (update := head.loss(*batch)[1]), update

        carried, stacked = jax.lax.scan(add, head.zero_update(), batches)
        return carried, [stepped(head, each).table.weights[...] for each in (carried, stacked)]

    carried, tables = both(head)
    dense.assert_close(*tables)
    assert carried.rows == 16 and (np.asarray(carried.table.ids) != jslide.PAD).sum() <= len(set(dense.y)) + 4


@needs_devices
@pytest.mark.slow
def test_a_checkpoint_restores_on_any_other_mesh(dense, tmp_path):
    def make(devices, labels=37):
        mesh = jax.make_mesh((devices,), ("model",)) if devices > 1 else None
        sampler = jslide.SharedSampler(labels, 24, 2, 4)
        return jslide.SampledHead(
            labels, 8, jslide.RowAdam(0.1), rngs=jax.random.key(devices), sampler=sampler, mesh=mesh
        )

    def held(head):
        return [np.asarray(x)[:37] if x.ndim else x.item() for x in jax.tree.leaves(nnx.state(head.table))]

    step = jax.jit(lambda head: stepped(head, head.loss(dense.x @ dense.kernel, dense.y)[1]))
    saved = step(make(2))
    with ocp.StandardCheckpointer() as saver:
        saver.save(tmp_path / "head", nnx.state(saved))
    for devices in (1, 4):
        (head := make(devices)).restore(tmp_path / "head")
        np.testing.assert_equal(held(head), held(saved))
        assert jax.eval_shape(step, head).steps.shape == ()
        assert len(head.table.weights[...].addressable_shards) == devices
    for labels in (30, 50):
        with pytest.raises(jslide.DataError, match="has the shape"):
            make(1, labels).restore(tmp_path / "head")


def test_a_head_in_a_linen_variable_survives_serialization(dense):
    make = lambda: dense.head(sampler=jslide.SharedSampler(37, 12, 2, 4))  # noqa: E731
    step = jax.jit(lambda head: stepped(head, head.loss(dense.x @ dense.kernel, dense.y)[1]))
    trained, fresh = step(make()), make()
    data = flax.serialization.to_bytes({"heads": {"head": trained}})
    restored = flax.serialization.from_bytes({"heads": {"head": fresh}}, data)["heads"]["head"]
    np.testing.assert_equal(*(jax.device_get(jax.tree.leaves(step(each))) for each in (restored, trained)))
    assert fresh.steps == 0


@needs_devices
@pytest.mark.parametrize(("axis", "exact"), [(("data", "model"), False), ("model", True)])
def test_a_mesh_s_axes_all_share_the_work(dense, axis, exact):
    """Its axes are automatic, and no `batch_axis` is given."""
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)
    head = dense.head(mesh=mesh, axis=axis)

    @jax.jit
    def step(head, x, y):
        loss = jax.value_and_grad(lambda k: head.loss(x @ k, y, exact=exact), has_aux=True)
        (value, update), kernel_grad = loss(dense.kernel)
        return stepped(head, update), (value, kernel_grad)

    batch = jax.device_put((dense.x, dense.y), NamedSharding(mesh, P("data")))
    assert ("8x32xf32" if exact else "16x16xf32") in step.lower(head, *batch).as_text()  # a device's logits
    head, found = step(head, *batch)
    dense.assert_close(found, (dense.value, dense.kernel_grad))
    dense.assert_stepped(head, dense.table_grad)


@pytest.mark.parametrize("negatives", [0, 5])
def test_in_batch_negatives_estimate_the_partition_function_without_bias(dense, negatives):
    counts = np.arange(37) + (0 if negatives else 20)
    head = dense.head(sampler=jslide.InBatchSampler(counts, negatives), scale=2.0)
    hidden = np.tile(dense.x[:1] @ dense.kernel, (8, 1))
    batches = np.random.default_rng(0).choice(37, (3000, 8), p=counts / counts.sum()).astype(np.int32)

    def partition(negatives, logits, positives):
        return jnp.sum(positives.values * (jnp.exp(negatives) + jnp.exp(logits)))

    def at(step, y):
        copy = nnx.clone(head)
        copy.table.state.set_value(copy.table.state.get_value()._replace(count=step))
        return copy.loss(hidden, y, loss=partition)[0]

    found = jax.jit(lambda: jax.lax.map(lambda each: at(*each), (jnp.arange(3000), batches)))().mean()
    assert found == pytest.approx(np.exp(dense.logits(hidden[:1], dense.table, 2.0)).sum(), rel=0.02)


@dataclasses.dataclass(frozen=True)
class Listed:
    ids: jax.Array

    def build(self, key, table, queries=None):
        return None

    def sample(self, tables, key, hidden, positives, row_mask):
        return jslide.active_set(positives, self.ids, jnp.zeros_like, 37)


def test_a_sampler_may_hold_arrays(dense):
    loss = jax.jit(lambda head: head.loss(dense.x @ dense.kernel, dense.y)[0])
    every, few = (dense.head(sampler=Listed(jnp.arange(37) % n)) for n in (37, 2))
    dense.assert_close(loss(pickle.loads(pickle.dumps(every))), dense.value)
    assert loss(few) < loss(every)
