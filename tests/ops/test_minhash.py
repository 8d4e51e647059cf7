import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jslide.ops import hash_chunks, noise
from jslide.ops.backend import use_backend
from jslide.ops.minhash import minhash_codes

mix = noise.mix.__wrapped__  # without its `jit`, it runs in NumPy


def awkward_vectors(count, width, dtype):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(count, width))
    vectors[1::3] = rng.choice([0.0, -0.0, -1], vectors[1::3].shape)
    vectors[2::3] = rng.choice([0, 1, -1, np.nan, np.inf, -np.inf], vectors[2::3].shape)
    for row, value in zip(range(3, count), [0, np.nan, -np.inf, np.inf, -2], strict=False):
        vectors[row] = value
    return vectors.astype(dtype)


def random_seeds(digits, tables):
    return np.random.default_rng(1).integers(0, 2**32, (digits, tables), np.uint32)


def slow_codes(vectors, seeds, top, base):
    codes = np.zeros((len(vectors), seeds.shape[1]), np.int64)
    for row, vector in enumerate(vectors.astype(np.float64)):
        units = np.argsort(-np.where(np.isnan(vector), -np.inf, vector), kind="stable")[:top].astype(
            np.uint32
        )
        for (_, table), seed in np.ndenumerate(seeds):
            codes[row, table] = codes[row, table] * base + mix(mix(units ^ seed).min(keepdims=True))[0] % base
    return codes


@pytest.mark.parametrize(
    ("count", "width", "tables", "digits", "top", "base", "dtype"),
    [(1, 1, 1, 1, 1, 2, np.float32), (23, 131, 67, 2, 5, 8, np.float32), (9, 5, 3, 7, 2, 21, jnp.bfloat16)],
)
def test_codes_are_right(backend, monkeypatch, count, width, tables, digits, top, base, dtype):
    monkeypatch.setattr(hash_chunks, "_CHUNK_VALUES", 2500)
    inputs = awkward_vectors(count, width, dtype), random_seeds(digits, tables)
    codes = jax.jit(functools.partial(minhash_codes, top=top, base=base))(*inputs)
    assert codes.dtype == np.int32
    np.testing.assert_array_equal(codes, slow_codes(*inputs, top, base))


def test_digits_agree_by_jaccard_similarity():
    vectors = np.zeros((2, 64), np.float32)
    vectors[0, :8] = vectors[1, 4:12] = 1
    with use_backend("xla"):
        first, second = jax.jit(functools.partial(minhash_codes, top=8, base=4))(
            vectors, random_seeds(1, 20_000)
        )
    assert np.mean(np.equal(first, second)) == pytest.approx(1 / 3 + (2 / 3) / 4, abs=0.015)


@pytest.mark.parametrize(("count", "tables"), [(0, 3), (3, 0)])
def test_nothing_to_hash(backend, count, tables):
    codes = minhash_codes(np.ones((count, 4), np.float32), random_seeds(2, tables), top=1, base=4)
    assert codes.shape == (count, tables)


def test_xla_needs_less_memory_than_the_table():
    table = jax.ShapeDtypeStruct((670_091, 128), np.float32)
    with use_backend("xla"):
        hashing = jax.jit(functools.partial(minhash_codes, top=16, base=8))
        compiled = hashing.lower(table, random_seeds(5, 350)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < table.size * 4


@pytest.mark.parametrize(("count", "width", "dtype"), [(670_091, 128, np.float32), (3, 16_384, jnp.bfloat16)])
def test_lowers_for_cuda(lower_for_cuda, count, width, dtype):
    inputs = jax.ShapeDtypeStruct((count, width), dtype), random_seeds(5, 50)
    assert lower_for_cuda(functools.partial(minhash_codes, top=4, base=7), *inputs) >= 2
