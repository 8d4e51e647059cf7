import jax
import numpy as np
import pytest
from scipy import sparse

from jslide.io.matrices import offsets_of
from jslide.ops.assemble import RowQueue, assemble
from jslide.ops.sparse import PAD

ORDER = np.array([4, 0, 6, 2, 5, 1, 3])
MATRIX = sparse.csr_matrix(
    np.arange(1, 2101, dtype=np.float32).reshape(7, 300) * (np.arange(300) < np.c_[[0, 3, 257, 1, 9, 0, 20]])
).astype(np.float32)
QUEUE = RowQueue(MATRIX.indices, MATRIX.data, MATRIX.indptr[ORDER], offsets_of(np.diff(MATRIX.indptr)[ORDER]))


@pytest.mark.parametrize("capacity", [286, 2000])
@pytest.mark.parametrize("window", [(0, 5), (3, 7), (4, 5), (6, 7)])
def test_a_batch_is_its_window_of_the_queue(backend, window, capacity):
    batch = jax.jit(assemble, static_argnums=(2, 3))(QUEUE, np.array(window, np.int32), 5, capacity)
    expected = MATRIX[ORDER[slice(*window)]]
    spare = capacity - expected.nnz
    np.testing.assert_array_equal(batch.ids, np.pad(expected.indices, (0, spare), constant_values=PAD))
    np.testing.assert_array_equal(batch.values, np.pad(expected.data, (0, spare)))
    np.testing.assert_array_equal(batch.rows, np.pad(expected.tocoo().row, (0, spare)))
    np.testing.assert_array_equal(batch.offsets, np.pad(expected.indptr, (0, 5 - expected.shape[0]), "edge"))


def test_lowers_for_cuda(lower_for_cuda):
    assert lower_for_cuda(lambda q, w: assemble(q, w, 5, 300), QUEUE, np.zeros(2, np.int32)) == 1
