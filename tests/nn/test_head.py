import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jslide
from jslide.ops.backend import matmul_dtype

LABELS, WIDTH = 50, 16
RNG = np.random.default_rng(0)
HIDDEN = RNG.normal(size=(2, 3, WIDTH)).astype(np.float32)
ONE = np.array([[3, 49, 0], [7, 7, 20]])
SEVERAL = np.array([[[3, -1, 5], [9, 9, 2], [-1, -1, -1]], [[0, 1, 49], [-100, 4, -1], [6, 7, 8]]])
MASK = np.array([[1, 1, 1], [1, 1, 0]])
ADAM = jslide.RowAdam(0.05)
SAMPLER = jslide.SharedSampler(LABELS, 16, tables=2, bucket_capacity=8)
TOLERANCE = 1e-4 if matmul_dtype() == jnp.float32 else 5e-2
close = functools.partial(np.testing.assert_allclose, rtol=TOLERANCE, atol=TOLERANCE)


def make(key=None, optimizer=ADAM, **options):
    return _make(jax.random.key(0) if key is None else key, optimizer, tuple(options.items()))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _make(key, optimizer, options):
    return jslide.SampledHead(LABELS, WIDTH, optimizer, rngs=key, init_scale=0.3, **dict(options))


@jax.jit
def step(head, hidden, targets, mask=None, weights=None):
    function = jax.value_and_grad(lambda h: head.loss(h, targets, mask=mask, weights=weights), has_aux=True)
    (loss, update), gradient = function(hidden)
    head.update(update)
    return head, loss, gradient


def cosines(hidden, table):
    hidden, table = (x / jnp.linalg.norm(x, axis=-1, keepdims=True) for x in (hidden, table))
    return 12 * jnp.dot(hidden, table.T, precision="highest")


def test_masks_weights_and_several_labels_match_the_dense_loss(backend):
    head, weights = make(loss=jslide.softmax_loss), np.array([[1, 2, 3], [0, 0.5, np.nan]], np.float32)
    targets = np.zeros((2, 3, LABELS), np.float32)
    for place, ids in {(0, 0): [3, 5], (0, 1): [9, 2], (1, 0): [0, 1, 49], (1, 1): [4]}.items():
        targets[place][ids] = weights[place] / np.sqrt(len(ids)) / (1 + 2 + 0 + 0.5)
    table = head.table.weights[...]
    dense = jax.jit(jax.value_and_grad(lambda h: -jnp.sum(targets * jax.nn.log_softmax(cosines(h, table)))))
    spoiled = np.where(MASK[..., None], HIDDEN, np.nan), np.where(MASK[..., None], SEVERAL, 999)
    head, *found = step(head, *spoiled, MASK, weights)
    jax.tree.map(close, tuple(found), dense(HIDDEN))
    chex.assert_tree_all_finite(head)


def test_the_gradient_follows_what_is_done_to_the_loss_and_exact_ignores_the_sampler():
    head = make(sampler=SAMPLER)
    table = head.table.weights[...]
    ours = jax.jit(jax.grad(lambda h: head.loss(h, ONE, exact=True)[0] ** 2))
    entropy = optax.softmax_cross_entropy_with_integer_labels
    close(ours(HIDDEN), jax.jit(jax.grad(lambda h: entropy(cosines(h, table), ONE).mean() ** 2))(HIDDEN))


def test_a_tied_table_with_a_schedule_and_decay_trains_like_adamw():
    schedule, words = optax.linear_schedule(0.02, 0.005, 3), np.array([[3, 3, 8], [7, 1, 3]])
    head = make(optimizer=jslide.RowAdam(schedule, eps=1e-2, weight_decay=0.5), scale=None, use_bias=True)
    adamw = optax.adamw(schedule, eps=1e-2, weight_decay=0.5, mask=(True, False))

    def ours(head, _):
        of_vectors, update = jax.grad(lambda v: head.loss(jnp.tanh(v), ONE), has_aux=True)(head.table(words))
        head.update(update, head.table.gradient(words, of_vectors))
        return head, None

    def loss(params):
        logits = jnp.tanh(params[0][words]) @ params[0].T + params[1][None, None]
        return optax.softmax_cross_entropy_with_integer_labels(logits, ONE).mean()

    def dense(carry, _):
        changes, state = adamw.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
        return (optax.apply_updates(carry[0], changes), state), None

    params = head.table.weights[...], jnp.zeros(LABELS)
    with jax.numpy_dtype_promotion("standard"):  # which Optax's own bias correction needs
        wanted = jax.lax.scan(dense, (params, adamw.init(params)), length=3)[0][0]
    head = jax.lax.scan(ours, head, length=3)[0]
    close(head.table.weights[...], wanted[0])
    close(head.bias.weights[...].ravel(), wanted[1])


def test_sampled_steps_learn_touch_few_rows_and_draw_afresh():
    before = make(sampler=SAMPLER)
    head, first, _ = step(before, HIDDEN, ONE, MASK)
    touched = np.any(np.asarray(head.table.weights[...]) != np.asarray(before.table.weights[...]), axis=1)
    assert touched[[3, 49, 0, 7]].all()
    assert touched.sum() <= 4 + 16
    for _ in range(60):
        head, loss, _ = step(head, HIDDEN, ONE, MASK)
    assert loss < 0.1 * first
    assert np.all(np.asarray(head.table.weights[...]) != np.asarray(before.table.weights[...]))
    assert np.array_equal(head.top_k(HIDDEN, 1)[0][..., 0][MASK == 1], ONE[MASK == 1])

    stale = head._tables.get_value()
    head.rebuild()
    fresh, real = head._tables.get_value(), HIDDEN[MASK == 1]
    chex.assert_trees_all_equal_shapes_and_dtypes(stale, fresh)
    centre = np.mean(real / np.linalg.norm(real, axis=1, keepdims=True), axis=0)
    np.testing.assert_allclose(fresh.query_centre, centre, atol=0.01)


def test_a_batch_with_no_real_row_gives_zero_and_a_stray_id_nan():
    head, loss, gradient = step(make(sampler=SAMPLER), HIDDEN, ONE, 0 * MASK)
    assert loss == 0
    assert not np.any(gradient)
    chex.assert_tree_all_finite(head)
    assert np.isnan(step(head, HIDDEN, ONE + 1, MASK)[1])


def test_a_donated_step_makes_no_array_the_size_of_the_table():
    def start():
        sampler = jslide.SharedSampler(10**6, 64)
        return jslide.SampledHead(10**6, WIDTH, ADAM, sampler=sampler, rngs=jax.random.key(0))

    compiled = jax.jit(step, donate_argnums=0).lower(jax.eval_shape(start), HIDDEN, ONE).compile()
    memory = compiled.memory_analysis()
    fresh = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    assert fresh < 10**6 * WIDTH * 4 / 8


def test_a_saved_head_goes_on_as_if_never_stopped(tmp_path):
    import orbax.checkpoint as ocp

    head = step(make(sampler=SAMPLER), HIDDEN, ONE, MASK)[0]
    other = make(jax.random.key(1), sampler=SAMPLER)
    with ocp.StandardCheckpointer() as saver:
        saver.save(tmp_path / "head", nnx.state(head))
        saver.wait_until_finished()
        nnx.update(other, saver.restore(tmp_path / "head", nnx.state(other)))
    chex.assert_trees_all_equal(step(head, HIDDEN, ONE, MASK), step(other, HIDDEN, ONE, MASK))


def test_within_an_nnx_model_the_encoders_optimizer_leaves_the_head_alone():
    model = nnx.Dict(
        linear=nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=nnx.Rngs(0)), head=make(sampler=SAMPLER)
    )
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    assert len(jax.tree.leaves(nnx.state(model, nnx.Param))) == 1

    @nnx.jit
    @chex.assert_max_traces(1)
    def train(model, optimizer):
        gradients, update = nnx.grad(lambda m: m.head.loss(m.linear(HIDDEN), ONE), has_aux=True)(model)
        optimizer.update(model, gradients)
        model.head.update(update)

    before = [np.array(model.linear.kernel[...]), np.array(model.head.table.weights[...])]
    for _ in range(2):
        train(model, optimizer)
        model.head.rebuild()
    assert not np.allclose(before[0], model.linear.kernel[...])
    assert not np.allclose(before[1], model.head.table.weights[...])


@pytest.mark.parametrize("k", [3, 99])
def test_top_k_under_jit(k):
    head = make()
    ids, logits = jax.jit(lambda head, hidden: head.top_k(hidden, k))(head, HIDDEN)
    wanted = np.asarray(jax.jit(cosines)(HIDDEN, head.table.weights[...]))
    close(logits, -np.sort(-wanted)[..., :k])
    close(logits, np.take_along_axis(wanted, np.asarray(ids), -1))


def test_bfloat16_and_a_set_for_each_row():
    sampler = jslide.PerRowSampler(LABELS, jslide.SimHash(2, 3), 8, capacity=24, min_active=20)
    head, losses = make(sampler=sampler, dtype=jnp.bfloat16, use_bias=True), []
    for _ in range(20):
        head, loss, gradient = step(head, HIDDEN[0].astype(jnp.bfloat16), SEVERAL[1].astype(np.int8))
        losses.append(loss)
    assert gradient.dtype == head.table.weights[...].dtype == jnp.bfloat16
    assert losses[-1] < 0.2 * losses[0]


@pytest.mark.parametrize("key", [jax.random.PRNGKey, functools.partial(jax.random.key, impl="rbg")])
def test_other_kinds_of_key(key):
    assert np.isfinite(step(make(key(0), sampler=SAMPLER), HIDDEN, ONE, MASK)[1])


def test_x64_mode(lower_for_cuda):
    wanted = step(head := make(sampler=SAMPLER), HIDDEN, ONE, MASK)[1]
    one, mask = ONE.copy(), MASK.copy()  # JAX may still hold the shared arrays as int32, from another test
    with jax.enable_x64():
        after, loss, gradient = step(head, HIDDEN.astype(np.float64), one, mask)
        close(loss, wanted)
        assert lower_for_cuda(step, head, HIDDEN, one, mask)
        assert gradient.dtype == jnp.float64
        assert np.isnan(step(head, HIDDEN.astype(np.float64), one + 2**32, mask)[1])
        chex.assert_trees_all_equal_dtypes(after, head, jax.eval_shape(lambda: make(sampler=SAMPLER)))
        assert jax.eval_shape(lambda h: head.top_k(h, 1), HIDDEN.astype(np.float64))[0].dtype == jnp.int32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda head: head.loss(HIDDEN[..., :5], ONE), "head's width"),
        (lambda head: head.loss(HIDDEN, ONE.T), r"shape \(2, 3\), or one more axis"),
        (lambda head: head.loss(HIDDEN, ONE / 1), "integers"),
        (lambda head: head.loss(HIDDEN, ONE + 2**32), "from 0 to 49"),
        (lambda head: head.loss(HIDDEN, np.eye(LABELS, dtype=int)[ONE]), "column for every label"),
        (lambda head: head.loss(HIDDEN[:0], ONE[:0]), "empty"),
        (lambda head: head.loss(HIDDEN, ONE, mask=MASK[0]), "mask must"),
        (lambda head: head.loss(HIDDEN, ONE, weights=MASK[0]), "weights must"),
        (lambda head: head.update({}), "second result"),
        (lambda head: jax.jit(lambda k: head.top_k(HIDDEN, k))(1), "static"),
        (lambda head: head.top_k(HIDDEN, 0), "k must"),
        (lambda head: head.top_k(HIDDEN[..., :5], 1), "head's width"),
        (lambda head: make(sampler=jslide.FullSampler(9)), "50 labels, but its sampler has 9"),
        (lambda head: make(optimizer="adam"), "RowAdam"),
        (lambda head: make(dtype=jnp.float16), "bfloat16"),
        (lambda head: make(scale=0), "scale"),
        (lambda head: jslide.SampledHead(LABELS, WIDTH, ADAM, rngs=0), r"jax.random.key\(0\)"),
    ],
)
def test_misuse_is_named(call, message):
    head = make()
    with pytest.raises(jslide.InputError, match=message):
        jax.eval_shape(lambda: call(head))
