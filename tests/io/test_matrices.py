import numpy as np
import pytest
from scipy import sparse

from jslide.io import matrices


@pytest.mark.parametrize("ordered", [True, False])
def test_the_largest_of_very_uneven_rows(ordered, monkeypatch):
    monkeypatch.setattr(matrices, "SLICE_ROWS", 400)
    x = np.float32(np.random.default_rng(0).normal(size=(1000, 2000)) * (np.arange(2000) < 2))
    x[17] = np.arange(2000)
    expected = np.where(x >= np.sort(x)[:, [-3]], np.maximum(x, 0), 0)
    np.testing.assert_array_equal(matrices.largest(sparse.csr_matrix(x), 3, ordered).toarray(), expected)
