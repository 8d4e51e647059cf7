"""The sampled partition function is unbiased, whatever state the tables are in."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jslide
from jslide import PAD, SharedSampler, SparseRows

LABELS, WIDTH, ROWS, DRAWS = 200, 16, 6, 4000
RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(LABELS, WIDTH)).astype(np.float32)
HIDDEN = (0.4 * TABLE[:ROWS] + 0.1 * RNG.normal(size=(ROWS, WIDTH))).astype(np.float32)
ALL = np.ones(ROWS, bool)
SAMPLER = SharedSampler(LABELS, 96, tables=2, bucket_capacity=16)
CLUMPED = np.where(np.arange(LABELS)[:, None] < 150, TABLE[0], TABLE)

# The table and hidden vectors to score, the table that was hashed, and the real rows.
STATES = {
    "fresh": (TABLE, HIDDEN, TABLE, ALL),
    "overflowing buckets": (CLUMPED, HIDDEN, CLUMPED, ALL),
    "identical rows": (TABLE, np.tile(HIDDEN[:1], (ROWS, 1)), TABLE, ALL),
    "stale tables": (TABLE, HIDDEN, TABLE[::-1], ALL),
    "masked rows": (TABLE, HIDDEN, TABLE, np.arange(ROWS) % 2 == 0),
    "zero vectors": (TABLE, 0 * HIDDEN, 0 * TABLE, ALL),
}


def positives_of(mask):
    return SparseRows.from_padded(np.where(mask, 100 + np.arange(ROWS), -1)[:, None])


@jax.jit
def draw(table, hidden, hashed, mask, positives):
    """For each draw: the sum over each row's negatives, as the loss sees it, and each label's weight."""
    tables = SAMPLER.build(jax.random.key(0), hashed, hidden)

    def one(key):
        active = SAMPLER.sample(tables, key, hidden, positives, mask)
        negatives, _ = jslide.score(hidden, table[active.ids], active, positives)
        weights = jnp.zeros(LABELS).at[active.ids].add(jnp.exp(-active.log_chance), mode="drop")
        return jnp.exp(negatives), weights

    return tables, *jax.lax.map(one, jax.random.split(jax.random.key(1), DRAWS))


@pytest.mark.parametrize("state", STATES)
def test_the_partition_function_is_unbiased(state):
    table, hidden, hashed, mask = STATES[state]
    tables, sums, weights = jax.device_get(draw(table, hidden, hashed, mask, positives_of(mask)))
    if state == "overflowing buckets":
        assert np.mean(tables.bucket_of == PAD) > 0.5
    powers = np.exp(hidden.astype(np.float64) @ table.T)
    powers[np.arange(ROWS), 100 + np.arange(ROWS)] = 0
    ratios = np.hstack([(sums / powers.sum(axis=1))[:, mask], weights])
    errors = ratios.std(axis=0) / np.sqrt(DRAWS)
    assert errors.max() < 0.03
    np.testing.assert_array_less(np.abs(ratios.mean(axis=0) - 1), 5 * errors + 1e-4)


def test_the_tables_favour_the_labels_near_a_row():
    rates = {}
    for name, hashed in (("fresh", TABLE), ("opposite", -TABLE)):
        weights = draw(TABLE, TABLE[:ROWS], hashed, ALL, positives_of(ALL))[2]
        rates[name] = np.mean(np.asarray(weights)[:, :ROWS] > 0)
    assert rates["fresh"] > rates["opposite"] + 0.05


@pytest.mark.parametrize(
    "options",
    [
        {"tables": 0},
        {"family": jslide.SimHash(4, 3)},  # fewer probes than rows, and full buckets
        {"family": jslide.WTA(2, 2, 4)},
        {"family": jslide.DensifiedWTA(2, 2, 4)},
        {"family": jslide.MinHash(2, 2, 4)},
    ],
    ids=str,
)
def test_every_family_gives_unbiased_weights(options):
    sampler = SharedSampler(LABELS, 64, bucket_capacity=16, **options)
    jslide.check_sampler(sampler, TABLE, np.maximum(HIDDEN, 0), mask=np.arange(ROWS) != 2)


def test_the_kernels_give_unbiased_weights():
    from jslide.ops.backend import supports_pallas

    with jslide.use_backend("pallas" if supports_pallas() else "interpret"):
        jslide.check_sampler(SAMPLER, TABLE, HIDDEN, draws=500)


@pytest.mark.parametrize("make", [jax.random.PRNGKey, lambda seed: jax.random.key(seed, impl="rbg")])
def test_other_kinds_of_key_work(make):
    @jax.jit
    def sample(key):
        return SAMPLER.sample(SAMPLER.build(key, TABLE), key, HIDDEN, positives_of(ALL), ALL).ids

    first, second = (set(sample(make(seed)).tolist()) for seed in (0, 1))
    assert len(first) > 60
    assert len(first & second) < 0.7 * len(first)
