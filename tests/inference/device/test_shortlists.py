import jax
import numpy as np
import pytest

from jslide.inference.device.shortlists import NearestCentroids
from jslide.lsh.tables import query_codes
from jslide.ops.label_vectors import LabelVectors
from jslide.ops.sparse import PAD
from jslide.saved.format_1 import Architecture


def test_centroids_store_each_real_label_once_and_find_the_near_ones():
    rng = np.random.default_rng(0)
    topics = rng.normal(size=(50, 16))
    table = (topics[rng.integers(50, size=5003)] + 0.5 * rng.normal(size=(5003, 16))).astype(np.float32)
    queries = (table[:40] + 0.5 * rng.normal(size=(40, 16))).astype(np.float32)
    shortlister = NearestCentroids()

    @jax.jit
    def run(table, queries):
        tables = shortlister.build(LabelVectors(table), 5000)
        return tables, shortlister.candidates(tables, queries, table, 5)

    tables, (found, dots) = jax.device_get(run(table, queries))
    assert sorted(tables.blocks[tables.blocks != PAD]) == list(range(5000))
    assert found.shape[1] < 5000 / 4
    assert all(len(set(row) & set(range(5000))) == len(row) - row.count(PAD) for row in found.tolist())
    rows, places = np.nonzero(found != PAD)
    np.testing.assert_allclose(dots[rows, places], (queries @ table.T)[rows, found[rows, places]], atol=1e-4)
    best = np.argsort(-queries @ table[:5000].T, axis=1)[:, :5]
    assert np.mean([np.isin(wanted, row) for wanted, row in zip(best, found, strict=True)]) > 0.95


@pytest.mark.parametrize("make_model", ["jax"], indirect=True)
def test_a_per_row_model_ranks_what_its_own_buckets_hold(make_model, X, dense_logits, assert_best):
    settings = {"sampler": "per_row", "hash": "wta", "tables": 6, "digits": 2, "bin_size": 4, "threshold": 3}
    model = make_model(Architecture(41, 301, (16,), scale=None), settings=settings | {"bucket_capacity": 64})
    found = model.predict(X, 60, search="tables")

    shortlister, tables = model._backend.hash_tables()
    tables = jax.device_get(tables)
    codes = jax.jit(query_codes, static_argnums=0)(shortlister.family, tables, model.encode(X))
    assert tables.slots.shape == (6, 16, 64)
    logits = dense_logits(model, X)
    for row, buckets in enumerate(tables.slots[np.arange(6), np.asarray(codes)]):
        logits[row, np.bincount(buckets[buckets != PAD], minlength=301) < 3] = -np.inf
    assert_best(found, logits, 60)
    assert (found[0][:, 0] >= 0).any()
    assert (found[0][:, -1] == -1).all()
