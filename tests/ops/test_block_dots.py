import jax
import numpy as np
import pytest

from jslide.ops import block_dots as op
from jslide.ops.sparse import PAD


@pytest.mark.parametrize("rows", [1, 37])
def test_equals_the_products_one_by_one(rows, monkeypatch):
    monkeypatch.setattr(op, "_CHUNK_VALUES", 500)
    rng = np.random.default_rng(0)
    queries, table = (rng.normal(size=(n, 7)).astype(np.float32) for n in (rows, 50))
    blocks, chosen = (
        rng.integers(50, size=(11, 5), dtype=np.int32),
        rng.integers(9, size=(rows, 3), dtype=np.int32),
    )
    blocks[2, 3:], chosen[:, 0], chosen[::5, 2] = (
        PAD,
        2,
        PAD,
    )  # block 2 needs several tiles, and some need none
    expected = [
        [
            0 if i == PAD else query @ table[i]
            for block in row
            for i in ([PAD] * 5 if block == PAD else blocks[block])
        ]
        for query, row in zip(queries, chosen, strict=True)
    ]
    np.testing.assert_allclose(jax.jit(op.block_dots)(queries, table, blocks, chosen), expected, atol=1e-5)
