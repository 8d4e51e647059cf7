import numpy as np
import pytest

from jslide.components.pretrained.groups import GROUP_ROWS, draw_negatives, similar_groups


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


def test_a_group_draws_no_label_that_it_holds_already():
    nearest, true = np.tile(np.arange(12), (3, 1)), np.array([[20, -1], [0, 2], [21, -1]])
    groups, draws = np.array([[0, 1], [2, -1]]), [set(), set(), set()]
    for seed in range(50):
        drawn = draw_negatives(nearest, true, groups, 2, np.random.default_rng(seed))
        assert len(set(drawn[:2].ravel())) == 4 and drawn[2, 0] != drawn[2, 1]
        for seen, ids in zip(draws, drawn, strict=True):
            seen.update(ids)
    assert draws == [{1, 3, 4, 5}, {1, 3, 4, 5, 6, 7}, {0, 1, 2, 3}]


def test_a_row_with_too_few_new_labels_has_empty_places():
    nearest, true = np.array([[5, 6, -1], [7, 5, -1]]), np.array([[8], [6]])
    drawn = draw_negatives(nearest, true, np.array([[0, 1]]), 2, np.random.default_rng(0))
    assert drawn.tolist() == [[5, -1], [7, -1]]
