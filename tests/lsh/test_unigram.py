import jax
import numpy as np
import pytest

import jslide
from jslide.lsh.unigram import _block_size

RNG = np.random.default_rng(0)
TABLE, HIDDEN = RNG.normal(size=(200, 8)), RNG.normal(size=(4, 8))
COUNTS = RNG.permutation(2000 // np.arange(1, 201) - 10)  # with zeros


def chances(sampler):
    return np.exp(np.asarray(sampler.build(None, None).log_chance, np.float64))


@pytest.mark.parametrize(
    "sampler", [jslide.UnigramSampler(COUNTS, 60), jslide.LogUniformSampler(200, 40)], ids=repr
)
def test_the_weights_are_unbiased(sampler):
    jslide.check_sampler(sampler, TABLE, HIDDEN, draws=8000)


def test_rare_labels_are_drawn_in_proportion():
    for sampler, weights in (
        (jslide.UnigramSampler(np.arange(1000) % 7, 3, power=0.5), np.sqrt(np.arange(1000) % 7 + 1)),
        (jslide.LogUniformSampler(1000, 1), np.log(np.arange(2, 1002) / np.arange(1, 1001))),
    ):
        np.testing.assert_allclose(chances(sampler), sampler.negatives * weights / weights.sum(), rtol=2e-3)


def test_the_commonest_labels_are_always_active_and_waste_no_draws():
    found = chances(jslide.UnigramSampler([0, 10**9, 0, 0, 10**6, 0], 3))
    np.testing.assert_allclose(found, [0.25, 1, 0.25, 0.25, 1, 0.25], rtol=1e-6)


@pytest.mark.parametrize("negatives", [1, 1024, 99_999])
def test_the_chances_are_those_of_the_tickets_however_skewed(negatives):
    counts = np.concatenate([np.zeros(50_000), np.geomspace(1, 1e18, 50_000)])
    lottery = jslide.UnigramSampler(counts, negatives, power=1).build(None, None)
    certain = [] if lottery.certain is None else lottery.certain.tolist()
    ends, blocks = np.asarray(lottery.ends, np.int64), negatives - len(certain)
    size, starts = _block_size(blocks), np.concatenate([[0], ends[:-1]])
    assert ends[-1] == blocks * size
    miss = np.ones(len(ends))
    for block in starts // size + np.arange(3)[:, None]:
        miss *= (
            1 - np.maximum(np.minimum(ends, (block + 1) * size) - np.maximum(starts, block * size), 0) / size
        )
    miss[certain] = 0
    assert miss.max() < 1
    np.testing.assert_allclose(lottery.log_chance, np.log1p(-miss), atol=1e-5)


def test_enough_negatives_make_every_label_active():
    sampler, positives = jslide.LogUniformSampler(5, 9), jslide.SparseRows.from_padded(np.array([[3]]))
    active = jax.jit(sampler.sample)(sampler.build(None, None), jax.random.key(0), None, positives, None)
    assert sorted(set(active.ids.tolist())) == [0, 1, 2, 3, 4, jslide.PAD]
    assert not np.any(active.log_chance)


@pytest.mark.parametrize("arguments", [([], 1), ([[1]], 1), ([-1], 1), ([np.nan], 1), ([1], 0), ([1], 1, -1)])
def test_bad_settings_are_refused(arguments):
    with pytest.raises(jslide.ConfigError):
        jslide.UnigramSampler(*arguments)
