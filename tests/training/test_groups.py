import numpy as np
import pytest

from jslide.training.groups import GROUP_ROWS, similar_groups


@pytest.mark.parametrize("rows", [1, 6, 37])
def test_every_row_is_in_one_group(rows):
    vectors = np.random.default_rng(0).normal(size=(rows, 3)).astype(np.float32)
    found = similar_groups(vectors, np.random.default_rng(0)).ravel()
    assert sorted(found[:rows]) == list(range(rows)) and (found[rows:] == -1).all()
    assert len(found) < rows + GROUP_ROWS


def test_groups_keep_to_clusters_and_change_with_the_seed():
    rng = np.random.default_rng(0)
    clusters = rng.integers(20, size=2000)
    vectors = (rng.normal(size=(20, 32))[clusters] + 0.3 * rng.normal(size=(2000, 32))).astype(np.float32)
    one, other = (similar_groups(vectors, np.random.default_rng(seed)) for seed in range(2))
    assert (clusters[one] == clusters[one[:, :1]]).all(axis=1).mean() > 0.8
    assert len(set(map(frozenset, one.tolist())) & set(map(frozenset, other.tolist()))) < 10
