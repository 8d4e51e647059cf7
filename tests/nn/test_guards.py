import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jslide


def test_a_zero_hidden_vector_gets_no_gradient():
    head = jslide.SampledHead(20, 4, jslide.RowAdam(0.1), rngs=jax.random.key(0))
    hidden = jnp.array([[0.0, 0, 0, 0], [1e-4, 0, 0, 0]])
    gradient = jax.jit(jax.grad(lambda h: head.loss(h, jnp.array([3, 5]))[0]))(hidden)
    assert not gradient[0].any() and gradient[1].any()


def test_true_labels_past_a_row_s_capacity_make_the_loss_nan():
    sampler = jslide.PerRowSampler(100, jslide.SimHash(2, 3), 8, 2)
    head = jslide.SampledHead(100, 4, jslide.RowAdam(0.1), rngs=jax.random.key(0), sampler=sampler)
    loss = jax.jit(lambda targets: head.loss(jnp.ones((1, 4)), targets)[0])
    assert np.isfinite(loss(jnp.array([[1, -1, -1]]))) and np.isnan(loss(jnp.array([[1, 2, 3]])))


def test_a_negative_draw_is_an_empty_place(backend):
    positives = jslide.SparseRows.from_padded(jnp.array([[2]]))
    active = jslide.active_set(positives, jnp.array([-1, 7, -1, 9]), lambda ids: jnp.zeros(ids.shape), 10)
    assert active.ids[active.ids != jslide.PAD].tolist() == [2, 7, 9]


def test_tables_are_used_or_refused_but_never_silently_left_out():
    key, table = jax.random.key(0), jnp.ones((200, 4))
    assert jax.eval_shape(jslide.SharedSampler(200, 60, tables=50).build, key, table).fill.shape[0] == 50
    assert jslide.SharedSampler(200, 60, tables=0, family=jslide.SimHash(2, 3)).build(key, table) is None
    with pytest.raises(jslide.ConfigError, match="no room to read each of 50 tables"):
        jslide.SharedSampler(200, 50, tables=50)


@pytest.mark.parametrize("setting", [{"b1": 1.5}, {"b2": 1}, {"eps": -1}, {"weight_decay": float("nan")}])
def test_adam_s_settings_are_checked(setting):
    with pytest.raises(jslide.ConfigError, match=f"{next(iter(setting))} must be"):
        jslide.RowAdam(0.1, **setting)
