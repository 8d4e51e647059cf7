import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jslide.nn.label_index import LabelIndex
from jslide.nn.near_labels import NearLabels
from jslide.ops.shards import Shards, make_mesh
from jslide.ops.sparse import SparseRows

LABELS, FAMILY = 1004, 4


def in_families(spread):
    """Label i is of family i % 251, so a family lies on several shards."""
    rng = np.random.default_rng(0)
    centres = np.tile(rng.normal(size=(LABELS // FAMILY, 32)), (FAMILY, 1))
    lengths = rng.uniform(0.1, 10, (LABELS, 1))
    return (lengths * (centres + spread * rng.normal(size=centres.shape))).astype(np.float32)


def mined(vectors, times, devices=1):
    shards = Shards.along(make_mesh(devices))
    near = NearLabels(LABELS, FAMILY - 1, shards)
    index = LabelIndex.of(shards.put(vectors, shards.split), None, 1.0, LABELS, shards)
    for seed in range(times):
        near.mine(index, jax.random.key(seed))
    return near


def share_of_siblings(near):
    found = np.asarray(near(SparseRows.from_padded(jnp.arange(LABELS)[:, None]), 0))
    own = np.arange(LABELS)[:, None]
    assert not (found == own).any() and found.max() < LABELS
    assert all(len(set(row)) == FAMILY - 1 for row in found.tolist())
    return ((found - own) % (LABELS // FAMILY) == 0).mean()


@pytest.mark.parametrize("devices", [1, 3])
def test_a_label_gets_its_near_duplicates_from_every_shard(devices):
    if devices > jax.device_count():
        pytest.skip("needs simulated devices")
    assert share_of_siblings(mined(in_families(0.1), 2, devices)) == 1


def test_each_mining_adds_to_the_last():
    once, often = (share_of_siblings(mined(in_families(0.6), times)) for times in (1, 6))
    assert once < 0.93 and often > 0.97


def test_a_row_takes_its_labels_in_turn_and_an_empty_row_gets_none():
    targets = SparseRows(
        ids=jnp.array([5, 9, 7, 0]),
        values=jnp.ones(4),
        offsets=jnp.array([0, 2, 2, 3]),
        rows=jnp.zeros(4, int),
    )
    assert (np.asarray(mined(in_families(0.1), 0)(targets, 0)) == -1).all()
    near = mined(in_families(0.1), 2)
    for step, label in enumerate([5, 9, 5]):
        found = np.sort(near(targets, step)).tolist()
        assert found == [[label + 251, label + 502, label + 753], [-1] * 3, [258, 509, 760]]
