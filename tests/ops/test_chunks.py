import jax.numpy as jnp
import numpy as np
import pytest

from jslide.ops.chunks import in_chunks


@pytest.mark.parametrize("count", [0, 3, 4, 5, 8, 11])
def test_chunks_give_each_row_its_own_result(count):
    vectors = np.arange(count * 6, dtype=np.int32).reshape(count, 6)

    def function(rows):
        assert len(rows) <= 4
        return 2 * rows.reshape(len(rows), 2, 3)

    np.testing.assert_array_equal(in_chunks(function, jnp.asarray(vectors), 4), 2 * vectors.reshape(-1, 2, 3))
