"""Each of the scorer's ops, in both namespaces, against dense arithmetic."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from jslide.scoring import numpy_ops
from jslide.scoring.arrays import LabelTable, Lists, Padded, Table
from jslide.scoring.jax_ops import JaxOps
from jslide.scoring.numpy_ops import NumpyOps
from jslide.scoring.ops import SUM_UNIT

ROWS, IDS, LABELS = 5, 40, 70


def distinct(rng, count, limit):
    """For each row, with some slots empty."""
    ids = np.array([rng.permutation(limit)[:count] for _ in range(ROWS)], np.int32)
    return np.where(rng.random(ids.shape) < rng.random((ROWS, 1)), -1, ids)


def sparse_ops(ops, rows, groups, by_id, by_label, labels):
    return {
        "find": ops.find(labels, rows.ids),
        "list_sums": ops.list_sums(rows, groups, 2, by_id, labels),
        "overlaps": ops.overlaps(rows.ids, [rows.values] * 2, (1, 2), by_label, labels),
        "best_sums": ops.best_sums(rows, by_id, 6),
    }


@pytest.mark.parametrize("make_ops", [NumpyOps, lambda: JaxOps.on(1, "xla")])
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 1000), density=st.sampled_from([0, 0.04, 0.9]))
def test_sparse_ops(make_ops, seed, density):
    rng, ops = np.random.default_rng(seed), make_ops()
    table = np.float32(rng.integers(1, 9, (IDS, LABELS)) / 8 * (rng.random((IDS, LABELS)) < density))
    ids = distinct(rng, 9, IDS)
    labels = distinct(rng, 12, LABELS)
    groups = np.int8(rng.integers(2, size=(ROWS, 9)))
    values = np.float32(rng.integers(1, 9, ids.shape) / 8 * (ids >= 0))
    lists = [Lists.compact(sparse.csr_matrix(each), LABELS) for each in (table, table.T)]
    found = ops.call(sparse_ops, Padded(ids, values), groups, *ops.place(tuple(lists)), labels)

    is_match = (ids[:, :, None] == labels[:, None]) & (ids[:, :, None] >= 0)
    np.testing.assert_array_equal(found["find"], np.where(is_match.any(2), is_match.argmax(2), -1))
    cells = table[ids[:, :, None], labels[:, None]] * (ids[:, :, None] >= 0) * (labels[:, None] >= 0)
    for group in range(2):
        own = cells * (groups == group)[..., None]
        wanted = (own**8).sum(1), (own * values[..., None]).sum(1)
        np.testing.assert_allclose(found["list_sums"][:, group], wanted, atol=1e-5)
    np.testing.assert_allclose(
        found["overlaps"], [(cells**p * values[..., None]).sum(1) for p in (1, 2)], atol=1e-5
    )
    sums = (table[ids] * values[..., None] * SUM_UNIT).sum(1)
    best = np.argsort(-sums, kind="stable")[:, :6]
    np.testing.assert_array_equal(
        found["best_sums"], np.where(np.take_along_axis(sums, best, 1) > 0, best, -1)
    )


@pytest.mark.parametrize("devices", [0, 1, 3])
def test_products_and_vectors(devices):
    rng, ops = np.random.default_rng(0), JaxOps.on(devices, "xla") if devices else NumpyOps()
    labels = LabelTable.of(Table.of(rng.normal(size=(LABELS, 8)), True), np.ones(LABELS), 3.0)
    vectors, ids = np.float32(rng.normal(size=(ROWS, 3, 8))), distinct(rng, 12, LABELS)

    def both(ops, labels, vectors, ids):
        return ops.products(vectors, labels, ids), ops.vectors(labels.vectors, ids)

    products, rows = map(np.asarray, ops.call(both, ops.place(labels), vectors, ids))
    wanted = np.einsum("rmw,rnw->rnm", vectors, labels.scaled(slice(None))[ids])
    np.testing.assert_allclose(products.mT[ids >= 0], wanted[ids >= 0], atol=1e-4)
    np.testing.assert_allclose(rows[ids >= 0], labels.vectors.rows(ids)[ids >= 0], atol=1e-6)


@pytest.mark.parametrize("k", [1, 7, 40])
def test_the_best_of_many_chunks_and_groups(k, monkeypatch):
    monkeypatch.setattr(numpy_ops, "_MOST_LOGITS", 30 * 1003)
    rng = np.random.default_rng(0)
    table, queries = (rng.normal(size=(n, 8)).astype(np.float32) for n in (2500, 30))
    labels, logits = LabelTable.of(Table(table), None, None), queries @ table.T
    np.testing.assert_array_equal(NumpyOps().best_labels(queries, labels, k)[0], np.argsort(-logits)[:, :k])
    np.testing.assert_allclose(
        NumpyOps().log_partition(queries, labels), np.log(np.exp(logits).sum(1)), rtol=1e-5
    )


@pytest.mark.parametrize("sign", [1, -1], ids=["each chunk is better", "no later label is better"])
def test_the_best_of_chunks_in_order(sign, monkeypatch):
    monkeypatch.setattr(numpy_ops, "_MOST_LOGITS", 20)
    labels = LabelTable.of(Table(np.arange(95, dtype=np.float32)[:, None]), None, None)
    ids, _ = NumpyOps().best_labels(np.float32([[sign]]), labels, 3)
    assert ids.tolist() == [[94, 93, 92] if sign > 0 else [0, 1, 2]]


@pytest.mark.parametrize("seed", range(5))
def test_finding_ids_among_very_many_labels_takes_no_memory_for_each(seed):
    rng, ops = np.random.default_rng(seed), NumpyOps()
    known, ids = distinct(rng, 12, 20), distinct(rng, 9, 25)
    spread = [np.where(each < 0, -1, each * 4_000_000) for each in (known, ids)]
    expected = ops.find(known, ids)
    tracemalloc.start()
    found, (_, peak) = ops.find(*spread), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_array_equal(found, expected)
    assert peak < 4_000_000
