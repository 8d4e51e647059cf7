import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jslide.ops import hash_chunks
from jslide.ops.backend import use_backend
from jslide.ops.wta import wta_codes


def awkward_vectors(count, width, dtype):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(count, width))
    vectors[1::3] = np.maximum(vectors[1::3] - 1.3, 0)  # mostly zeros
    vectors[2::3] = rng.choice([0.0, -0.0, 1, -1, np.nan, np.inf, -np.inf], vectors[2::3].shape)
    for row, value in zip(range(3, count), [0, np.nan, -np.inf, np.inf, -2], strict=False):
        vectors[row] = value
    return vectors.astype(dtype)


def random_bins(width, tables, digits, bin_size, densified):
    rng = np.random.default_rng(1)
    donors = rng.integers(0, digits * tables, (3, digits * tables), np.int32) if densified else None
    return rng.integers(0, width, (bin_size, digits * tables), np.int32), donors


def slow_codes(vectors, units, donors, digits, base):
    tables = units.shape[1] // digits
    codes = np.zeros((len(vectors), tables), np.int64)
    for row, vector in enumerate(vectors.astype(np.float64)):
        for own in range(digits * tables):
            values = vector[units[:, own]]
            if donors is not None:
                tried = [vector[units[:, other]] for other in [own, *donors[:, own]]]
                values = next((values for values in tried if (abs(values) > 0).any()), np.zeros(1))
            digit, table = divmod(own, tables)
            codes[row, table] += np.where(np.isnan(values), -np.inf, values).argmax() * base ** (
                digits - 1 - digit
            )
    return codes


@pytest.mark.parametrize(
    ("count", "width", "tables", "digits", "bin_size", "base", "densified", "dtype"),
    [
        (1, 1, 1, 1, 2, 2, True, np.float32),
        (23, 37, 67, 3, 8, 4, False, np.float32),
        (23, 37, 67, 3, 8, 8, True, jnp.bfloat16),
        (53, 5, 5, 7, 21, 21, False, jnp.bfloat16),  # codes near 2 ** 31, which float32 would round
    ],
)
def test_codes_are_right(
    backend, monkeypatch, count, width, tables, digits, bin_size, base, densified, dtype
):
    monkeypatch.setattr(hash_chunks, "_CHUNK_VALUES", 10_000)
    inputs = awkward_vectors(count, width, dtype), *random_bins(width, tables, digits, bin_size, densified)
    codes = jax.jit(functools.partial(wta_codes, digits=digits, base=base))(*inputs)
    assert codes.dtype == np.int32
    np.testing.assert_array_equal(codes, slow_codes(*inputs, digits, base))


def test_a_centre_is_taken_from_the_direction(backend, monkeypatch):
    monkeypatch.setattr(hash_chunks, "_CHUNK_VALUES", 100)
    rng = np.random.default_rng(2)
    vectors, centre = rng.normal(0, 9, (11, 20)).astype(np.float32), rng.normal(0, 0.2, 20).astype(np.float32)
    vectors[0] = 0
    bins = random_bins(20, 3, 2, 4, False)
    codes = jax.jit(functools.partial(wta_codes, digits=2, base=4))(vectors, *bins, centre=centre)
    directions = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
    np.testing.assert_array_equal(codes, slow_codes(directions - centre, *bins, 2, 4))


@pytest.mark.parametrize(("count", "tables"), [(0, 3), (3, 0)])
def test_nothing_to_hash(backend, count, tables):
    codes = wta_codes(np.ones((count, 4), np.float32), *random_bins(4, tables, 2, 4, False), digits=2, base=4)
    assert codes.shape == (count, tables)


def test_xla_needs_less_memory_than_the_table():
    table = jax.ShapeDtypeStruct((670_091, 128), np.float32)
    with use_backend("xla"):
        hashing = jax.jit(functools.partial(wta_codes, digits=5, base=4))
        compiled = hashing.lower(table, *random_bins(128, 350, 5, 8, True)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < table.size * 4


@pytest.mark.parametrize(
    ("count", "width", "tables", "bin_size", "densified", "dtype"),
    [(670_091, 128, 50, 8, False, np.float32), (9_000_001, 515, 350, 21, True, jnp.bfloat16)],
)
def test_lowers_for_cuda(lower_for_cuda, count, width, tables, bin_size, densified, dtype):
    inputs = jax.ShapeDtypeStruct((count, width), dtype), *random_bins(width, tables, 5, bin_size, densified)
    assert lower_for_cuda(functools.partial(wta_codes, digits=5, base=bin_size), *inputs) == 1
