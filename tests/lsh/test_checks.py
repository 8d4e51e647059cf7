from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest

import jslide
from jslide.ops import noise

LABELS, DRAWS = 200, 40
RNG = np.random.default_rng(0)
TABLE, HIDDEN = RNG.normal(size=(LABELS, 8)), RNG.normal(size=(4, 8))
CHANCE = 1 - (1 - 1 / LABELS) ** DRAWS


@dataclass(frozen=True)
class Uniform:
    """Draws with replacement, and then spoils the set."""

    spoil: object

    def build(self, key, table, queries=None):
        return None

    def sample(self, tables, key, hidden, positives, row_mask):
        drawn = noise.below(key, (DRAWS,), LABELS)
        active = jslide.active_set(positives, drawn, lambda ids: jnp.full(ids.shape, np.log(CHANCE)), LABELS)
        return self.spoil(active)


def claims(chance):
    return lambda a: a._replace(log_chance=jnp.where(a.log_chance < 0, jnp.log(chance(a.ids)), 0))


FAULTS = {
    "no correction": (claims(lambda ids: 1.0), "biased"),
    "the expected count for the chance": (claims(lambda ids: DRAWS / LABELS), "biased"),
    "1% on all labels": (claims(lambda ids: 1.01 * CHANCE), "all labels averages 0.99"),
    "one label": (claims(lambda ids: jnp.where(ids == 17, 0.6, 1) * CHANCE), "label 17 averages 1"),
    "biases that cancel": (claims(lambda ids: CHANCE / jnp.where(ids < 100, 1.06, 0.94)), "group"),
    "weighted true labels": (
        lambda a: a._replace(log_chance=a.log_chance * 0 + np.log(CHANCE).item()),
        "biased",
    ),
    "a label out of reach": (
        lambda a: a._replace(ids=jnp.where(a.ids == 17, jslide.PAD, a.ids)),
        "17 was active",
    ),
    "repeats": (lambda a: a._replace(ids=a.ids.at[-1].set(a.ids[0])), "twice"),
    "-1 for empty": (lambda a: a._replace(ids=jnp.where(a.ids == jslide.PAD, -1, a.ids)), "neither PAD"),
    "wrong slots": (lambda a: a._replace(positive_slots=jnp.minimum(a.positive_slots, 0)), "positive_slots"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_sampler_is_caught(fault):
    spoil, message = FAULTS[fault]
    with pytest.raises(AssertionError, match=message):
        jslide.check_sampler(Uniform(spoil), TABLE, HIDDEN)


def test_the_same_sampler_passes_without_a_fault():
    jslide.check_sampler(Uniform(lambda active: active), TABLE, HIDDEN)


@dataclass(frozen=True)
class CoinsForEachRow:
    stated: float

    def build(self, key, table, queries=None):
        return None

    def sample(self, tables, key, hidden, positives, row_mask):
        true = jnp.zeros((len(hidden), LABELS), bool).at[positives.rows, positives.ids].set(True, mode="drop")
        ids = jnp.where(true | noise.keeps(key, true.shape, 0.75), jnp.arange(LABELS)[None], jslide.PAD)
        return jslide.Active(ids, jnp.where(true, 0, jnp.log(self.stated)), positives.ids)


def test_sets_for_each_row_are_judged_too():
    jslide.check_sampler(CoinsForEachRow(0.25), TABLE, HIDDEN, mask=[1, 1, 0, 1], draws=1000)
    with pytest.raises(AssertionError, match="biased"):
        jslide.check_sampler(CoinsForEachRow(0.27), TABLE, HIDDEN, draws=1000)


def test_misuse_is_named():
    with pytest.raises(jslide.ConfigError, match="200 labels, but the sampler has 9"):
        jslide.check_sampler(jslide.FullSampler(9), TABLE, HIDDEN)
    with pytest.raises(jslide.ConfigError, match="width"):
        jslide.check_sampler(jslide.FullSampler(LABELS), TABLE, HIDDEN.T)
