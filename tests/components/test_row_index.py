import numpy as np
import pytest
from scipy import sparse

from jslide.components.neighbours import row_index
from jslide.components.neighbours.row_index import build_index, nearest_rows
from jslide.io.arrays import as_features


def unit(x, weights=1):
    x = np.sign(x) * np.sqrt(abs(x)) * weights
    return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-300)


def search(rows, queries, count, budget, compared, weights=None):
    rows = as_features(rows)
    weights = np.ones(rows.shape[1], np.float32) if weights is None else weights
    index = build_index(rows, weights, budget)
    found = nearest_rows(index, rows, as_features(queries), count, budget, compared)
    return np.split(found.indices, found.indptr[1:-1]), np.split(found.data, found.indptr[1:-1])


@pytest.mark.parametrize(("density", "size"), [(0.1, 1), (1, 1), (0.3, 1e30), (0.3, 1e-30)])
def test_an_ample_budget_finds_the_nearest_rows_of_either_sign(density, size, monkeypatch):
    monkeypatch.setattr(row_index, "_BLOCK_VALUES", 97)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(220, 41)) * (rng.random((220, 41)) < density)
    x[[0, 7, 199, 200, 219]] = 0
    weights = rng.uniform(0.1, 1, 41).astype(np.float32)
    cosines = unit(x[200:], weights) @ unit(x[:200], weights).T
    ids, found = search(size * x[:200], size * x[200:], 9, 10_000, 200, weights)
    for row, expected in enumerate(cosines):
        best = np.argsort(-expected)[: min(9, np.count_nonzero(expected > 0))]
        np.testing.assert_array_equal(ids[row], best)
        np.testing.assert_allclose(found[row], expected[best], atol=1e-5)


def test_a_tight_budget_is_kept_and_spent_on_the_telling_features():
    rng = np.random.default_rng(0)
    x = np.hstack(
        [rng.random((3000, 30)), np.zeros((3000, 500))]
    )  # 30 common features, and 2 rare ones a row
    x[np.arange(3000)[:, None], rng.integers(30, 530, (3000, 2))] = 16
    rows, queries = as_features(x[50:]), as_features(x[:50])
    index = build_index(rows, np.ones(530, np.float32), 100)
    assert np.diff(index.offsets).max() == 100
    reads = np.add.reduceat(row_index._plan_reads(index, queries, 100)[2], queries.indptr[:-1])
    assert 99 <= reads.min() <= reads.max() <= 100
    cosines = unit(x[:50]) @ unit(x[50:]).T
    ids, found = search(x[50:], x[:50], 5, 100, 40)
    np.testing.assert_allclose(found, -np.sort(-cosines)[:, :5], atol=1e-5)
    for row in (0, 31, 49):
        np.testing.assert_array_equal(search(x[50:], x[[row]], 5, 100, 40)[0][0], ids[row])


def test_ties_favour_no_end_of_the_file():
    (ids,), _ = search(np.ones((1000, 3)), np.ones((1, 3)), 50, 300, 100)
    assert len(set(ids)) == 50
    assert 15 <= np.count_nonzero(ids < 500) <= 35


def test_a_row_with_more_features_than_the_budget_still_has_neighbours():
    x = np.kron(np.eye(3), np.ones(500))
    assert [row.tolist() for row in search(x, x, 2, 64, 4)[0]] == [[0], [1], [2]]


def test_rows_without_values_are_nobodys_neighbours():
    zeros = sparse.csr_matrix((np.zeros(2), [0, 1], [0, 2, 2]), (2, 3))
    for rows, queries in [(zeros, np.ones((2, 3))), (np.ones((2, 3)), zeros), (np.zeros((1, 3)), zeros)]:
        assert [len(row) for row in search(rows, queries, 5, 10, 10)[0]] == [0, 0]


def test_one_huge_training_row_costs_little_memory_however_many_queries_find_it():
    import tracemalloc

    rows = sparse.vstack([sparse.eye(50, 200_000), np.ones((1, 200_000))], "csr", np.float32)
    index = build_index(rows, np.ones(200_000, np.float32), 2048)
    tracemalloc.start()
    found = nearest_rows(index, rows, rows[np.arange(256) % 50], 5, 2048, 10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.indices[1::2].tolist() == [50] * 256 and peak < 120e6  # 256 copies of it take 400 MB
