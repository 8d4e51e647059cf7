import numpy as np
import pytest
from scipy import sparse

from jslide.errors import DataError
from jslide.io.arrays import as_features

X = np.array([[0, 1, 1], [0, 0, 0], [1, 0, 0]])


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float32, np.float64])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
def test_any_sparse_layout_and_type(layout, dtype):
    matrix = as_features(sparse.csr_array(X.astype(dtype)).asformat(layout))
    assert (type(matrix), matrix.dtype, matrix.indices.dtype) == (sparse.csr_matrix, np.float32, np.int32)
    np.testing.assert_array_equal(matrix.toarray(), X)


@pytest.mark.parametrize("dense", [X, X.tolist(), X.astype(np.float16), X.astype(object)])
def test_dense_rows(dense):
    np.testing.assert_array_equal(as_features(dense).toarray(), X)


def test_repeats_add_up_without_wrapping_or_changing_the_input():
    given = sparse.csr_matrix((np.int8([100, 1, 100]), [2, 0, 2], [0, 3]), (1, 3))
    for source in (given, given.tocoo()):
        assert as_features(source).toarray().tolist() == [[1, 0, 200]]
    assert given.indices.tolist() == [2, 0, 2]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ([1, 2], "Reshape"),
        ([[1], [1, 2]], "one length"),
        ([["tea"]], "flat list of strings"),
        ([[1j]], "real numbers"),
        ([[0, 1], [0, np.nan]], "row 1, column 1.*NaN"),
        ([[1e300]], "too large"),
    ],
)
def test_unusable_input_is_refused(given, cause):
    with pytest.raises(DataError, match=cause):
        as_features(given)
