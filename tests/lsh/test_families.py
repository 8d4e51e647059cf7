import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jslide.errors import ConfigError
from jslide.lsh.cross_polytope import CrossPolytope
from jslide.lsh.families import digits_for, make_family
from jslide.lsh.wta import WTA, DensifiedWTA
from jslide.ops.backend import use_backend

NAMES = ["simhash", "wta", "densified_wta", "minhash"]


def hash_with(family, vectors):
    with use_backend("xla"):
        hashing = jax.jit(lambda key, vectors: family.codes(family.draw(key, vectors.shape[1]), vectors))
        return np.asarray(hashing(jax.random.key(0), vectors))


@pytest.mark.parametrize("name", NAMES)
def test_closer_vectors_collide_more_often(name):
    anchors, others = np.random.default_rng(0).normal(size=(2, 40, 50))
    vectors = [cosine * anchors + np.sqrt(1 - cosine**2) * others for cosine in (1, 0.95, 0.7, 0.4, 0)]
    family = make_family(name, tables=60, digits=2, bin_size=4)
    codes = hash_with(family, np.concatenate(vectors, dtype=np.float32)).reshape(5, 40, 60)
    rates = (codes == codes[0]).mean(axis=(1, 2))
    assert (np.diff(rates) < -0.02).all(), rates
    assert rates[-1] < 2 / family.buckets
    assert set(codes.ravel()) == set(range(family.buckets))


@pytest.mark.parametrize("name", NAMES)
def test_any_input_gets_codes_in_range(backend, name):
    vectors = np.random.default_rng(0).choice([0, 0, 1, -1, 3e38, np.nan, np.inf, -np.inf], (40, 3))
    vectors[0] = 0
    family = make_family(name, tables=3, digits=3, bin_size=5, overlapping_digits=name == "wta")

    @jax.jit
    def hashing(key, vectors):
        functions = family.draw(key, 3)
        return jnp.stack([family.codes(functions, vectors, centre) for centre in (None, jnp.full(3, 0.1))])

    codes = np.asarray(hashing(jax.random.key(0), vectors.astype(jnp.bfloat16)))
    assert (codes.shape, codes.dtype) == ((2, 40, 3), np.int32)
    assert codes.min() >= 0 and codes.max() < family.buckets


def test_bins_are_cut_from_different_permutations():
    units = jax.jit(WTA(tables=4, digits=2, bin_size=6).draw, static_argnums=1)(jax.random.key(0), 12).units
    by_table = np.asarray(units).reshape(12, 4).T
    np.testing.assert_array_equal(np.sort(by_table), np.tile(np.arange(12), (4, 1)))
    assert len(np.unique(by_table, axis=0)) == 4


def test_densifying_keeps_unrelated_sparse_vectors_apart():
    rng = np.random.default_rng(0)
    vectors = np.maximum(rng.normal(size=(100, 128)) - 1.8, 0).astype(np.float32)
    plain, densified = (hash_with(kind(tables=200, digits=1), vectors) for kind in (WTA, DensifiedWTA))
    assert (plain[:50] == plain[50:]).mean() > 0.5
    assert (densified[:50] == densified[50:]).mean() < 0.2


def test_overlapping_digits_reach_exactly_g_slides_buckets():
    assert WTA(50, 6, 8, overlapping_digits=True).buckets == 9556
    assert WTA(50, 6, 8).buckets == 262_144
    family = WTA(50, 2, 8, overlapping_digits=True)
    codes = hash_with(family, np.random.default_rng(0).normal(size=(100, 32)).astype(np.float32))
    assert set(codes.ravel()) == set(range(family.buckets)) == set(range(7 * 4 + 7 + 1))


@pytest.mark.parametrize(
    ("name", "wanted", "overlapping", "digits"),
    [
        ("simhash", 1000, False, 10),
        ("simhash", 0, False, 1),
        ("simhash", 2**40, False, 24),
        ("wta", 1000, False, 3),
        ("wta", 2000, False, 4),
        ("densified_wta", 9556, True, 6),
        ("minhash", 2**40, False, 10),
    ],
)
def test_digits_give_the_nearest_number_of_buckets(name, wanted, overlapping, digits):
    assert digits_for(name, wanted, 8, overlapping) == digits


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("wta", 1, 11, 8, False), "digits to at most 10"),
        (("minhash", 1, 4, 256, False), "digits to at most 3"),
        (("simhash", 1, 31, 8, False), "1 to 24 digits"),
        (("wta", 1, 0, 8, False), "digits >= 1"),
        (("minhash", 1, 2, 8, True), "overlapping_digits is for the wta hashes"),
        (("md5", 1, 2, 8, False), "hash must be one of"),
    ],
)
def test_impossible_families_are_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        make_family(*arguments)


@pytest.mark.parametrize("name", [*NAMES, "cross-polytope"])
def test_hashing_makes_no_copy_of_the_table(name):
    family = make_family(name, tables=4, digits=3, bin_size=8) if name in NAMES else CrossPolytope(4, 50)
    table = jax.ShapeDtypeStruct((5_000_001, 384), np.float32)
    with use_backend("xla"):
        compiled = jax.jit(family.codes).lower(family.draw(jax.random.key(0), 384), table).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < table.size
