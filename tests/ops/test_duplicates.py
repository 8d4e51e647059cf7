import jax
import numpy as np
import pytest

from jslide.ops.duplicates import first_indices
from jslide.ops.sparse import PAD


@pytest.mark.parametrize(("count", "size"), [(0, 5), (1, 1), (129, 40), (1009, 100_003)])
def test_each_id_gets_its_first_place(backend, count, size):
    rng = np.random.default_rng(count)
    ids = np.where(rng.random(count) < 0.2, PAD, rng.integers(max(0, size - 300), size, count)).astype(
        np.int32
    )
    expected = [PAD if i == PAD else ids.tolist().index(i) for i in ids]
    assert jax.jit(first_indices, static_argnums=1)(ids, size).tolist() == expected


def test_lowers_for_cuda(lower_for_cuda):
    assert lower_for_cuda(lambda ids: first_indices(ids, 1000), np.zeros(300, np.int32)) >= 1
