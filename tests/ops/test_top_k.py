import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

from jslide.ops import label_vectors
from jslide.ops.sparse import PAD
from jslide.ops.top_k import best_labels


def queries_of(hidden, vectors):
    return hidden if vectors.factors is None else label_vectors.directions(hidden)


def top_k(hidden, table, k, bias=None, scale=None, labels=None):
    table, factors = jnp.asarray(table), scale and label_vectors.cosine_factors(table, scale)
    vectors = label_vectors.LabelVectors(table, factors, None if bias is None else jnp.asarray(bias))
    return best_labels(queries_of(hidden, vectors), vectors, k, len(table) if labels is None else labels)


def draw(rows, labels, width):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in [(rows, width), (labels, width), labels]]


def dense_logits(hidden, table, bias=None, scale=None):
    hidden, table = hidden.astype(np.float64), table.astype(np.float64)
    if scale is not None:
        hidden = scale * hidden / np.linalg.norm(hidden, axis=1, keepdims=True)
        table = table / np.linalg.norm(table, axis=1, keepdims=True)
    return hidden @ table.T + (0 if bias is None else bias)


def assert_best(found, logits, k):
    expected = np.argsort(-logits, axis=1)[:, :k]
    np.testing.assert_array_equal(found[0], expected)
    np.testing.assert_allclose(found[1], np.take_along_axis(logits, expected, 1), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("rows", "labels", "width", "k", "scale", "dtype"),
    [
        (1, 1, 1, 1, None, np.float32),
        (17, 1031, 24, 5, 12.0, np.float32),
        (3, 9001, 131, 7, None, jnp.bfloat16),  # several tiles of the width, and two levels of selection
        (2, 4201, 8, 130, 3.0, np.float32),  # too many for repeated argmax
    ],
)
def test_equals_a_dense_sort(backend, rows, labels, width, k, scale, dtype):
    hidden, table, bias = draw(rows, labels, width)
    table = table.astype(dtype)
    found = jax.jit(functools.partial(top_k, k=k, scale=scale))(hidden, table, bias=bias)
    assert_best(found, dense_logits(hidden, table, bias, scale), k)


def test_padding_never_wins_and_a_traced_count_may_leave_places_empty(backend):
    hidden, table, _ = draw(3, 700, 8)
    hidden, table = np.abs(hidden), -np.abs(table)  # every real logit is below the padding's
    table[601:650], table[650:] = 0, np.nan
    search = jax.jit(lambda labels: top_k(hidden, table, 5, labels=labels))
    assert_best(search(601), dense_logits(hidden, table[:601]), 5)
    ids, scores = search(2)
    assert_best((ids[:, :2], scores[:, :2]), dense_logits(hidden, table[:2]), 2)
    assert (np.asarray(ids)[:, 2:] == PAD).all()
    assert np.isneginf(scores[:, 2:]).all()


def test_equal_logits_give_distinct_labels(backend):
    ids, scores = jax.jit(lambda: top_k(jnp.zeros((1, 8)), jnp.zeros((300, 8)), 6, scale=2.0))()
    assert len(set(ids[0].tolist()) & set(range(300))) == 6
    np.testing.assert_array_equal(scores, 0)


def test_k_above_the_labels_gives_each_label_once():
    hidden, table, _ = draw(2, 6, 4)
    assert_best(jax.jit(lambda: top_k(hidden, table, 50))(), dense_logits(hidden, table), 6)
    assert jax.eval_shape(lambda: top_k(hidden[:0], table, 50))[0].shape == (0, 6)


def test_chunks_and_blocks_cover_everything_once(backend, monkeypatch):
    monkeypatch.setattr(label_vectors, "_CPU_CHUNK", 4000)
    monkeypatch.setattr(label_vectors, "_GPU_CHUNK", 4000)
    if backend.endswith("mosaic"):
        monkeypatch.setattr("jslide.ops.mosaic.top_k._MOST_SCRATCH", 1)
        monkeypatch.setattr("jslide.ops.mosaic.top_k._COPIED_VALUES", 40 * 120)
    elif backend != "xla":
        monkeypatch.setattr("jslide.ops.triton.top_k._MOST_SCRATCH", 1)
    hidden, table, bias = draw(131, 211, 40)

    @jax.jit
    def run():
        factors = label_vectors.cosine_factors(table, 4.0)
        vectors = label_vectors.LabelVectors(table, factors, bias)
        total = label_vectors.log_partition(queries_of(hidden, vectors), vectors, 209)
        return top_k(hidden, table, 3, bias=bias, scale=4.0, labels=209), total

    found, total = run()
    logits = dense_logits(hidden, table, bias, 4.0)[:, :209]
    assert_best(found, logits, 3)
    np.testing.assert_allclose(total, logsumexp(logits, axis=1), rtol=1e-5)


def test_memory_does_not_grow_with_rows_times_labels():
    shapes = (
        jax.ShapeDtypeStruct((256, 128), jnp.float32),
        jax.ShapeDtypeStruct((4_000_000, 128), jnp.float32),
    )
    compiled = jax.jit(functools.partial(top_k, k=5, scale=12.0)).lower(*shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 256 * 4_000_000 * 4 / 4


@pytest.mark.parametrize(
    ("rows", "labels", "width", "dtype"),
    [(1, 1031, 5, jnp.float32), (1024, 670_091, 512, jnp.float32), (1024, 30_000_000, 128, jnp.bfloat16)],
)
def test_lowers_for_cuda(lower_for_cuda, rows, labels, width, dtype):
    def search(hidden, table, bias, labels):
        return top_k(hidden, table, 5, bias=bias, scale=12.0, labels=labels)

    shapes = [((rows, width), jnp.float32), ((labels, width), dtype), ((labels,), dtype), ((), jnp.int32)]
    assert lower_for_cuda(search, *(jax.ShapeDtypeStruct(*shape) for shape in shapes)) >= 4
