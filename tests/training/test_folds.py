import numpy as np
import pytest
from scipy import sparse

from jslide.config import Config
from jslide.data.dataset import Dataset
from jslide.nn.dual_encoder import DualEncoder, text_sizes
from jslide.training.defaults import resolve
from jslide.training.folds import split


def splits_of(ids, hides=False, groups=None, **settings):
    labels = sparse.csr_matrix((np.ones(len(ids), "f"), ids, np.arange(len(ids) + 1)))
    config = resolve(Config(**{"ranker_rows": 4000} | settings), Dataset(labels, labels))
    every = np.arange(len(ids))
    return split(labels, every if groups is None else groups, every, config, config.ranker, hides)


def plan(ids, **options):
    """The folds, and whether a refit follows them."""
    passes, folds, _ = splits_of(ids, **options)
    return folds, len(passes) > max(len(folds), 1)


@pytest.mark.parametrize(
    "settings", [{}, {"ranker_rows": 100, "valid_rows": 50}, {"ranker": False}, {"hides": True}]
)
def test_no_split_parts_a_row_from_its_copies(settings):
    drawn = np.random.default_rng(0).integers(3000, size=9000)
    _, firsts, originals = np.unique(drawn, return_index=True, return_inverse=True)
    passes, folds, valid = splits_of(drawn % 40, groups=firsts[originals], **settings)
    assert len(valid) >= 50 and not np.isin(drawn[valid], drawn[passes[0]]).any()
    assert not any(np.isin(drawn[fold.held], drawn[fold.rows]).any() for fold in folds)


def test_tiny_data_has_no_fold_and_small_data_holds_every_row_out_once():
    assert plan(np.arange(499) % 7) == plan(np.arange(900) % 7, groups=np.arange(900) % 9) == ([], False)
    folds, refits = plan(np.arange(1000) % 7)
    assert refits and sorted(np.concatenate([fold.held for fold in folds])) == list(range(1000))
    assert all(sorted([*fold.rows, *fold.held]) == list(range(1000)) for fold in folds)


def test_without_a_refit_no_label_loses_its_last_row():
    ids = np.concatenate([np.arange(5000), np.arange(5000) % 50])
    (fold,), refits = plan(ids, ranker_rows=200, epochs=1)
    assert not refits and len(fold.held) == 200 and len(set(ids[fold.rows])) == 5000


def test_some_labels_are_hidden_from_a_pass_but_not_from_its_held_rows():
    ids = np.arange(20_000) % 500
    (fold,), refits = plan(ids, hides=True)
    hidden = np.setdiff1d(ids, ids[fold.rows])
    assert refits and 5 < len(hidden) < 15 and np.isin(ids[fold.held], hidden).sum() > 20


def test_neighbouring_rows_are_held_out_together_unless_the_file_is_sorted_by_label():
    def share_beside_another(ids):
        return (np.diff(np.sort(plan(ids)[0][0].held)) == 1).mean()

    assert share_beside_another(np.arange(20_000) % 500) > 0.95
    assert share_beside_another(np.arange(20_000) // 5) < 0.3


@pytest.mark.parametrize("slots", [16, 200, 1100])
def test_the_longest_texts_fit_even_if_empty_slots_repeat_them(slots):
    import jax

    lengths = np.sort(np.random.default_rng(0).pareto(1, 1000).clip(0, 500).astype(int))[::-1]
    texts = sparse.csr_matrix(np.arange(500) < lengths[:, None])
    options = {
        "labels": 1000,
        "sizes": text_sizes(texts),
        "dtype": "float32",
        "mesh": None,
        "init_scale": 0.1,
    }
    encoder = jax.eval_shape(lambda key: DualEncoder(500, [2], None, rngs=key, **options), jax.random.key(0))
    assert encoder.capacity(slots) >= lengths[:slots].sum()
