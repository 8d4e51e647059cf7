import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jslide
from jslide.nn import row_grad

FEATURES = np.random.default_rng(1).normal(size=(37, 3)).astype(np.float32)
TOWER = np.random.default_rng(2).normal(size=(3, 8)).astype(np.float32)
PER_ROW = jslide.PerRowSampler(37, jslide.SimHash(1, 2), 4, capacity=37, min_active=37)
to_dense = jax.jit(row_grad.to_dense, static_argnums=0)


def tower(kernel=TOWER):
    return lambda ids: jnp.dot(jnp.asarray(FEATURES)[ids], kernel, precision="highest")


@pytest.mark.parametrize(("source", "sampler"), [("both", None), ("encoder", None), ("both", PER_ROW)])
def test_a_tower_a_temperature_weights_and_a_closure_all_get_their_gradients(dense, source, sampler):
    head, prior = dense.head(label_vectors=source, sampler=sampler), np.arange(37, dtype=np.float32)
    params = {
        "hidden": dense.x @ dense.kernel,
        "tower": TOWER,
        "scale": 5.0,
        "weights": dense.x[:, 0] ** 2,
        "margin": 0.5,
    }

    def ours(p):
        def loss(negatives, logits, positives):
            return jslide.decoupled_loss(negatives, logits - p["margin"], positives)

        options = {"label_encoder": tower(p["tower"]), "scale": p["scale"], "prior": prior, "loss": loss}
        return head.loss(p["hidden"], dense.y, weights=p["weights"], **options)

    def plain(p, table):
        logits = dense.logits(
            p["hidden"], FEATURES @ p["tower"] + table * float(source == "both"), p["scale"]
        )
        logits += jnp.log(jnp.maximum(prior, 1))[None] - p["margin"] * jax.nn.one_hot(dense.y, 37)
        return (dense.entropy(logits, dense.y) * p["weights"]).sum() / p["weights"].sum()

    (value, update), grads = jax.jit(jax.value_and_grad(ours, has_aux=True))(params)
    wanted, (wanted_grads, table_grad) = jax.jit(jax.value_and_grad(plain, (0, 1)))(params, dense.table)
    dense.assert_close((value, grads), (wanted, wanted_grads))
    head = jax.jit(lambda head, update: head.update(update) or head)(head, update)
    assert head.steps == 1
    if source == "both":
        dense.assert_stepped(head, np.asarray(table_grad))


def test_a_head_and_its_calls_must_agree_on_a_label_encoder(dense):
    with pytest.raises(jslide.ConfigError, match="pass its label_encoder"):
        dense.head(label_vectors="both").top_k(dense.table, 1)
    with pytest.raises(jslide.ConfigError, match='label_vectors="encoder"'):
        dense.head().rebuild(label_encoder=tower())
    with pytest.raises(jslide.DataError, match=r"must give the shape \(37, 8\)"):
        dense.head(label_vectors="both").rebuild(label_encoder=tower(TOWER[:, :1]))


def test_binary_cross_entropy_is_the_dense_one(dense):
    targets = np.stack([dense.y, np.where(dense.y % 2, dense.y // 2, -1)], axis=1)
    marks = (targets[:, :, None] == np.arange(37)).any(axis=1).astype(np.float32)
    head, hidden = dense.head(loss=jslide.binary_loss), dense.x @ dense.kernel

    def plain(hidden, table):
        logits = dense.logits(hidden, table)
        return (jax.nn.softplus(logits) - marks * logits).sum(axis=1).mean()

    (value, update), grad = jax.jit(jax.value_and_grad(head.loss, has_aux=True))(hidden, targets)
    wanted = jax.jit(jax.value_and_grad(plain, (0, 1)))(hidden, dense.table)
    dense.assert_close((value, grad, to_dense(37, update.table)), wanted)
    with pytest.raises(jslide.DataError, match="a loss for each row"):
        jax.eval_shape(lambda: head.loss(hidden, targets, loss=jslide.LogitLoss(lambda z, *_: z.sum())))


def test_excluded_labels_are_not_a_row_s_negatives(dense, backend):
    head, hidden = dense.head(loss=jslide.softmax_loss), dense.x @ dense.kernel
    exclude = np.stack(
        [(dense.y + 1) % 37, np.where(dense.y % 2, dense.y, -1)], axis=1
    )  # a true one stays true

    def plain(hidden, table):
        logits = dense.logits(hidden, table) - 1e9 * jax.nn.one_hot(exclude[:, 0], 37)
        return dense.entropy(logits, dense.y).mean()

    ours = jax.value_and_grad(lambda hidden: head.loss(hidden, dense.y, exclude=exclude), has_aux=True)
    (value, update), grad = jax.jit(ours)(hidden)
    wanted = jax.jit(jax.value_and_grad(plain, (0, 1)))(hidden, dense.table)
    dense.assert_close((value, grad, to_dense(37, update.table)), wanted)


def mean_partition(head, hidden, y, **options):
    """The sum of exp(logit) over the negatives, as the head estimates it, over many steps."""
    total = jslide.LogitLoss(lambda logits, _, weights: jnp.sum(weights * jnp.exp(logits), axis=1))

    def at(step):
        copy = nnx.clone(head)
        copy.table.state.set_value(copy.table.state.get_value()._replace(count=step))
        value, update = copy.loss(hidden, y, loss=total, **options)
        return value, update.table.ids

    values, ids = jax.jit(lambda: jax.lax.map(at, jnp.arange(3000)))()
    return values.mean(), np.asarray(ids)


def true_partition(dense, hidden):
    logits = np.exp(dense.logits(hidden, dense.table, 2.0))
    return (logits.sum() - logits[np.arange(len(hidden)), dense.y[: len(hidden)]].sum()) / len(hidden)


def test_extra_negatives_are_always_active_and_add_no_bias(dense):
    head, hidden = dense.head(sampler=jslide.SharedSampler(37, 8, 0), scale=2.0), dense.x[:2] @ dense.kernel
    extra = np.array([[5, 6, 7], [5, -1, dense.y[0]]])
    found, ids = mean_partition(head, hidden, dense.y[:2], negatives=extra)
    assert found == pytest.approx(true_partition(dense, hidden), rel=0.02)
    assert all(((ids == label).sum(axis=1) == 1).all() for label in (5, 6, 7, dense.y[0]))


def test_a_state_from_a_sampler_of_another_size_is_right_or_refused(dense, tmp_path):
    def restored(saved, sampler, name):
        head, saver = dense.head(sampler=sampler, scale=2.0), ocp.StandardCheckpointer()
        saver.save(tmp_path / name, nnx.state(dense.head(sampler=saved, scale=2.0)))
        saver.wait_until_finished()
        nnx.update(head, saver.restore(tmp_path / name, nnx.state(head)))
        return head

    hidden = dense.x[:2] @ dense.kernel
    for before, now in ((4, 8), (12, 5)):
        head = restored(*(jslide.UnigramSampler(np.ones(37), n) for n in (before, now)), str(now))
        assert mean_partition(head, hidden, dense.y[:2])[0] == pytest.approx(
            true_partition(dense, hidden), rel=0.03
        )
    head = dense.head(sampler=jslide.SharedSampler(37, 12, 2, 4))
    nnx.update(head, nnx.state(dense.head(sampler=jslide.SharedSampler(37, 12, 2, 8))))
    with pytest.raises(jslide.ConfigError, match="sampler of another size"):
        head.loss(hidden, dense.y[:2])
    head.rebuild()
    jax.eval_shape(lambda: head.loss(hidden, dense.y[:2]))


def test_many_tokens_take_a_slot_for_each_distinct_word_and_no_more_than_all_words(dense, monkeypatch):
    for home in ("ops.chunked_softmax", "nn.head"):
        monkeypatch.setattr(f"jslide.{home}.chunk_size", lambda rows: 16)
    hidden, y = np.tile(dense.x @ dense.kernel, (8, 1)), np.tile(dense.y % 5, 8)
    head = dense.head(sampler=jslide.SharedSampler(37, 8, 0))
    (value, update), grad = jax.jit(jax.value_and_grad(head.loss, has_aux=True))(hidden, y)
    ids = np.asarray(update.table.ids)
    active = ids[: (ids != jslide.PAD).sum()]
    assert len(ids) == 48 and len(set(active)) == len(active) <= 5 + 8 and active.max() < 37

    def plain(hidden, table):
        logits = dense.logits(hidden, table)[:, active] + np.where(active < 5, 0, np.log(37 / 8))[
            None
        ].astype("f")
        return dense.entropy(logits, (y[:, None] == active).argmax(axis=1).astype(np.int32)).mean()

    wanted = jax.jit(jax.value_and_grad(plain, (0, 1)))(hidden, dense.table)
    dense.assert_close((value, grad, to_dense(37, update.table)), wanted)


def test_the_exact_loss_holds_no_array_of_all_logits():
    rows, labels = 2048, 65_536
    head = jax.eval_shape(lambda: jslide.SampledHead(labels, 8, jslide.RowAdam(1.0), rngs=jax.random.key(0)))
    step = jax.jit(jax.grad(lambda hidden, head, y: head.loss(hidden, y, exact=True), has_aux=True))
    compiled = step.lower(np.ones((rows, 8), np.float32), head, np.ones((rows, 3), np.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < rows * labels * (
        0.4 if jax.default_backend() == "cpu" else 2
    )


def test_top_k_excludes_and_exports_with_any_batch(dense):
    head, hidden = dense.head(), dense.x @ dense.kernel
    order = np.argsort(-np.asarray(dense.logits(hidden, dense.table))).astype(np.int32)
    exclude = np.stack([order[:, 0], np.full(16, -1, np.int32), order[:, 2]], axis=1)
    (rows,) = jax.export.symbolic_shape("rows")
    shapes = jax.ShapeDtypeStruct((rows, 8), np.float32), jax.ShapeDtypeStruct((rows, 3), np.int32)
    exported = jax.export.export(jax.jit(lambda hidden, seen: head.top_k(hidden, 36, exclude=seen)))(*shapes)
    for count in (16, 1):
        ids, logits = exported.call(hidden[:count], exclude[:count])
        np.testing.assert_array_equal(ids[:, :35], np.delete(order, [0, 2], axis=1)[:count])
        assert (ids[:, 35] == -1).all() and (logits[:, 35] == -np.inf).all()
    with pytest.raises(jslide.DataError, match="exclude must have the shape"):
        head.top_k(hidden, 1, exclude=dense.y)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_grown_head_keeps_what_it_learned_and_learns_the_new_labels(dense, devices):
    mesh = jax.make_mesh((devices,), ("model",)) if devices > 1 and jax.device_count() > 1 else None
    head, hidden = dense.head(use_bias=True, mesh=mesh), dense.x @ dense.kernel
    step = jax.jit(lambda head, y: head.update(head.loss(hidden, y)[1]) or head)
    head = step(head, dense.y)
    before = [np.asarray(x)[:37] for x in jax.tree.leaves(nnx.state((head.table, head.bias))) if x.ndim]
    head.grow(42, rngs=jax.random.key(1))
    after = [np.asarray(x) for x in jax.tree.leaves(nnx.state((head.table, head.bias))) if x.ndim]
    np.testing.assert_equal([x[:37] for x in after], before)
    assert head.steps == 1 and {len(x) for x in after} == {42}
    for _ in range(20):
        head = step(head, np.full(16, 41, np.int32))
    assert (np.asarray(head.top_k(hidden, 1)[0]) == 41).mean() > 0.4
    with pytest.raises(jslide.ConfigError, match="cannot shrink"):
        head.grow(41, rngs=jax.random.key(1))
    with pytest.raises(jslide.ConfigError, match="pass a sampler"):
        dense.head(sampler=jslide.UnigramSampler(np.ones(37), 4)).grow(41, rngs=jax.random.key(1))


def test_a_saved_head_is_a_model_that_searches_by_vector(dense, tmp_path, monkeypatch):
    monkeypatch.setattr("jslide.nn.label_encoder._AT_ONCE", 10)
    head = dense.head(label_vectors="both", use_bias=True, bias_init_scale=1.0)
    hidden = dense.x @ dense.kernel
    names = [f"item {n}" for n in range(37)]
    head.save(tmp_path, label_names=names, label_encoder=tower(), scale=3.0)
    logits = dense.logits(hidden, dense.table + FEATURES @ TOWER, 3.0) + head.bias.weights[...].T
    model, wanted = jslide.load(tmp_path), jax.lax.top_k(logits, 4)[::-1]
    dense.assert_close(model.predict(hidden, 4), wanted)
    dense.assert_close(head.top_k(hidden, 4, label_encoder=tower(), scale=3.0), wanted)
    assert list(model.label_names) == names
    with pytest.raises(jslide.DataError, match="37 distinct names"):
        head.save(tmp_path, label_names=["a"] * 37, label_encoder=tower(), overwrite=True)


def test_ranking_metrics_take_ids_as_top_k_gives_them():
    found = jslide.ranking_metrics([[4, 2], [1, -1], [0, 3]], [[2, -1], [1, 7], [-1, -1]], ks=[2])
    ndcg = (1 / np.log2(3) + 1 / (1 + 1 / np.log2(3))) / 3
    assert found == pytest.approx({"p@2": 100 / 3, "ndcg@2": 100 * ndcg, "recall@2": 50})
    assert jslide.ranking_metrics([[1], [0]], [1, 1], [1], label_counts=[5, 9])["psp@1"] == 50
    with pytest.raises(jslide.DataError, match="needs that many ids"):
        jslide.ranking_metrics([[1]], [1])
