import collections
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jslide.errors import ConfigError
from jslide.lsh.families import make_family
from jslide.lsh.per_row import PerRowSampler
from jslide.lsh.tables import Tables
from jslide.ops.noise import mix
from jslide.ops.sparse import PAD, SparseRows

KEY = jax.random.key(0)


def flat_rows(rows, spare=2):
    """`spare` empty entries follow the last row."""
    ids = np.array([label for row in rows for label in row] + [PAD] * spare, np.int32)
    owners = np.array([index for index, row in enumerate(rows) for _ in row] + [0] * spare, np.int32)
    offsets = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    return SparseRows(ids, np.ones(len(ids), np.float32), offsets, owners)


def checked_sets(active, positives, row_mask):
    """Each row's set, after checking what holds for every sample."""
    ids, slots = np.asarray(active.ids), np.asarray(active.positive_slots)
    real = (positives.ids != PAD) & row_mask[positives.rows]
    np.testing.assert_array_equal(ids[positives.rows[real], slots[real]], positives.ids[real])
    assert (slots[~real] == PAD).all() and (ids[~row_mask] == PAD).all()
    np.testing.assert_array_equal(active.log_chance, np.zeros(ids.shape, np.float32), strict=True)
    sets = [set(row[row != PAD].tolist()) for row in ids]
    assert [len(row) for row in sets] == list((ids != PAD).sum(axis=1))
    return sets


def slow_code(name, family, functions, vector, table):
    if name == "simhash":
        planes = functions[:, table * family.digits : (table + 1) * family.digits].astype(np.float64)
        return sum(1 << digit for digit, plane in enumerate(planes.T) if vector @ plane > 0)
    code = 0
    for digit in range(family.digits):
        if name == "minhash":
            top = np.argsort(-vector, kind="stable")[: len(vector) // 8].astype(np.uint32)
            value = mix(mix(top ^ functions[digit, table]).min(keepdims=True))[0] % family.bin_size
        else:
            own = digit * family.tables + table
            tried = [own] if name == "wta" else [own, *functions.donors[:, own]]
            bins = (vector[functions.units[:, index]] for index in tried)
            value = next((values.argmax() for values in bins if values.any()), 0)
        code = code * family.bin_size + int(value)
    return code


@pytest.mark.parametrize(
    ("name", "threshold"), [("wta", 1), ("densified_wta", 2), ("minhash", 3), ("simhash", 4)]
)
def test_hash_table_and_query_equal_a_slow_version(backend, name, threshold):
    rng = np.random.default_rng(0)
    # Small whole numbers tie often, and bfloat16 holds them exactly.
    table = rng.integers(-20, 21, (64, 19)).astype(np.float32)  # the last 3 rows are padding
    hidden = np.maximum(rng.integers(-30, 15, (5, 19)), 0).astype(np.float32)
    labels = [[3, 60, 0], [], [7, PAD, 7, 5], [1, 2], [60]]
    positives, row_mask = flat_rows(labels), np.array([True, True, True, False, True])
    family = make_family(name, tables=6, digits=2, bin_size=3)
    sampler = PerRowSampler(61, family, bucket_capacity=61, capacity=70, threshold=threshold)

    @jax.jit
    def run(table, hidden, positives, row_mask):
        tables = sampler.build(KEY, table)
        return tables, sampler.sample(tables, KEY, hidden, positives, row_mask)

    tables, active = jax.device_get(run(table, hidden, positives, row_mask))
    buckets = collections.defaultdict(list)
    for label, index in np.ndindex(61, 6):
        buckets[index, slow_code(name, family, tables.functions, table[label], index)].append(label)
    for index, code in np.ndindex(6, family.buckets):
        assert sorted(label for label in tables.slots[index, code] if label != PAD) == buckets[index, code]
    sets = checked_sets(active, positives, row_mask)
    for row in np.flatnonzero(row_mask):
        codes = [slow_code(name, family, tables.functions, hidden[row], index) for index in range(6)]
        counts = collections.Counter(label for place in enumerate(codes) for label in buckets[place])
        assert sets[row] == {label for label in counts if counts[label] >= threshold} | set(labels[row]) - {
            PAD
        }
    assert active.trimmed == 0 and sum(map(len, sets)) > 10


def test_a_rebuild_keeps_the_hash_functions_and_follows_the_weights():
    sampler = PerRowSampler(30, make_family("wta", tables=4, digits=2), bucket_capacity=30, capacity=30)
    table = np.random.default_rng(0).normal(size=(30, 16)).astype(np.float32)
    build = jax.jit(sampler.build)
    first, reshuffled = build(KEY, table), build(jax.random.key(1), table)
    rebuilt = jax.jit(sampler.rebuild)(first, jax.random.key(1), table[::-1])
    np.testing.assert_array_equal(rebuilt.bucket_of, np.asarray(first.bucket_of)[::-1])
    assert np.not_equal(reshuffled.bucket_of, first.bucket_of).mean() > 0.9


@dataclass(frozen=True)
class OneBucket:
    """Every row reads the same, hand-filled bucket of each table."""

    tables: int
    buckets = 1

    def codes(self, functions, vectors, centre=None):
        return jnp.zeros((vectors.shape[0], self.tables), jnp.int32)


def sample_from(buckets, true_labels, **settings):
    slots = np.array(buckets, np.int32)[:, None, :]
    sampler = PerRowSampler(family=OneBucket(len(buckets)), bucket_capacity=slots.shape[2], **settings)
    positives, row_mask = flat_rows([*true_labels, [0]]), np.arange(len(true_labels) + 1) < len(true_labels)
    hidden = np.zeros((len(row_mask), 1), np.float32)
    active = jax.jit(sampler.sample)(Tables(None, None, slots, None, None), KEY, hidden, positives, row_mask)
    return checked_sets(active, positives, row_mask)[:-1], int(active.trimmed)


def shares(sets):
    counts = collections.Counter(label for row in sets for label in row)
    return {label: count / len(sets) for label, count in counts.items()}


def test_trimming_is_fair_counted_and_spares_true_labels():
    last = 2**31 - 3
    buckets = [[0, 1, 2, 3, 4, PAD], [4, 5, 9, 2**30, last, 0]]
    sets, trimmed = sample_from(buckets, [[9, 77]] * 2000, labels=last + 1, capacity=5, min_active=4)
    assert {len(row) for row in sets} == {5}
    assert trimmed == 2000 * (8 - 3)
    wanted = {9: 1, 77: 1} | dict.fromkeys([0, 1, 2, 3, 4, 5, 2**30, last], 3 / 8)
    assert shares(sets) == pytest.approx(wanted, abs=0.04)


def test_true_labels_may_take_all_the_room():
    sets, trimmed = sample_from([[1, 2, 3]], [[8, 2], [9], []], labels=10, capacity=2)
    assert sets[0] == {2, 8} and [len(row) for row in sets] == [2, 2, 2]
    assert trimmed == 2 + 2 + 1


def test_random_labels_fill_a_set_evenly():
    buckets = [[0, 1, 2, 3], [1, 2, 5, PAD]]  # 0, 3 and 5 miss the threshold, but may be drawn
    sets, trimmed = sample_from(buckets, [[2, 20]] * 3000, labels=23, capacity=12, min_active=8, threshold=2)
    assert {len(row) for row in sets} == {8} and trimmed == 0
    assert shares(sets) == pytest.approx(dict.fromkeys(range(23), 5 / 20) | {1: 1, 2: 1, 20: 1}, abs=0.05)


def test_the_fill_spans_the_most_labels_allowed():
    sets, _ = sample_from([[PAD]], [[]] * 50, labels=2**31 - 2, capacity=8, min_active=8)
    for row in sets:
        assert len(row) == 8 and min(row) >= 0 and 2**30 < max(row) < 2**31 - 2


@pytest.mark.parametrize("labels", [1, 7])
def test_the_fill_stops_at_all_labels(labels):
    sets, _ = sample_from([[0, PAD]], [[labels - 1], []], labels=labels, capacity=9, min_active=1500)
    assert sets == [set(range(labels))] * 2


def test_a_threshold_that_nothing_can_reach_is_refused():
    with pytest.raises(ConfigError, match="threshold must be from 1 to the number of tables, 2; got 3"):
        PerRowSampler(10, OneBucket(2), bucket_capacity=4, capacity=4, threshold=3)


def test_the_wiki_shape_lowers_for_cuda(lower_for_cuda):
    sampler = PerRowSampler(325_056, make_family("wta", 350, 5, 8, True), 128, 45_056, min_active=1500)
    tables = jax.eval_shape(sampler.build, KEY, jax.ShapeDtypeStruct((325_056, 128), np.float32))
    batch = np.zeros((128, 128), np.float32), flat_rows([[1, 2]] * 128), np.ones(128, bool)
    assert lower_for_cuda(sampler.sample, tables, KEY, *batch) == 1
