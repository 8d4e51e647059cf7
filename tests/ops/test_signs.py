import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jslide.ops.signs import sign_codes


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize(
    ("count", "width", "tables", "digits"), [(1, 1, 1, 1), (65, 67, 19, 5), (7, 130, 6, 24)]
)
def test_codes_are_the_signs_of_the_projections(backend, count, width, tables, digits, centred):
    rng = np.random.default_rng(width)
    # Small whole numbers are exact in bfloat16, so no sign depends on rounding.
    vectors = rng.integers(-4, 5, (count, width)).astype(np.float32)
    planes = rng.integers(-4, 5, (width, tables * digits)).astype(np.float32)
    centre = rng.normal(0, 0.1, width).astype(np.float32) if centred else None
    vectors[count // 2] = 0
    shifted = vectors - np.linalg.norm(vectors, axis=1, keepdims=True) * centre if centred else vectors
    expected = (shifted @ planes > 0).reshape(count, tables, digits) @ (1 << np.arange(digits))
    np.testing.assert_array_equal(
        jax.jit(sign_codes, static_argnums=2)(vectors, planes, digits, centre), expected
    )


def test_lowers_for_cuda(lower_for_cuda):
    vectors, planes = np.ones((100, 200), np.float32), np.ones((200, 60), np.float32)
    assert (
        lower_for_cuda(lambda v, p: (sign_codes(v, p, 15, v[0]), sign_codes(v, p, 3, None)), vectors, planes)
        == 2
    )


@pytest.mark.parametrize("is_centred", [False, True])
def test_a_large_table_gets_the_codes_of_its_rows(backend, is_centred, monkeypatch):
    if backend.endswith("mosaic"):
        monkeypatch.setattr("jslide.ops.mosaic.signs._MOST_TERMS", 1)
    rng = np.random.default_rng(0)
    table, planes = (rng.normal(size=shape).astype(jnp.bfloat16) for shape in ((139, 128), (128, 3 * 7)))
    centre = np.float32(rng.normal(size=128) / 20 * is_centred)
    units = np.float32(table) / np.linalg.norm(np.float32(table), axis=1, keepdims=True)
    bits = ((units - centre) @ np.float32(planes) > 0).reshape(139, 3, 7)
    found = jax.jit(lambda table: sign_codes(table, jnp.asarray(planes), 7, centre if is_centred else None))(
        table
    )
    np.testing.assert_array_equal(found, (bits << np.arange(7)).sum(axis=2))
