import numpy as np
import pytest
from scipy import sparse

from jslide.data.sources import read_training, stream_rows
from jslide.errors import DataError
from jslide.io.options import ReadOptions

X, Y = np.array([[0, 0.5, 2], [0, 0, 0], [1, 0, 0]]), np.array([[0, 3], [1, 1], [0, 0]])
ROWS = [([1], {1: 0.5, 2: 2}), ([0, 1], {}), ([], {0: 1})]


def read(source):
    return read_training(source, ReadOptions())


@pytest.mark.parametrize("layout", [sparse.csr_matrix, sparse.csc_matrix, sparse.coo_array])
def test_npz_pairs(layout, tmp_path, as_rows):
    x, y = tmp_path / "X.trn.npz", tmp_path / "Y.trn.npz"
    sparse.save_npz(x, layout(X))
    sparse.save_npz(y, layout(Y))
    data, schema = read(x)
    assert as_rows(data) == as_rows(read(f"{x},{y}")[0]) == ROWS
    np.testing.assert_array_equal(next(stream_rows(x, schema)).features.toarray(), X)


def test_dense_features_beside_sparse_labels(tmp_path, as_rows):
    np.save(tmp_path / "X.trn.npy", X)
    sparse.save_npz(tmp_path / "Y.trn.npz", sparse.csr_matrix(Y))
    assert as_rows(read(tmp_path / "X.trn.npy")[0]) == ROWS


def test_split_text_files_keep_their_empty_rows(write, as_rows, any_block_size):
    x = write("3 3\n1:0.5 2:2\n\n0:1\n", "a,b/trn_X_Xf.txt")
    y = write("3 2\n0:0 1:1\n0:1 1:1\n\n", "a,b/trn_X_Y.txt")
    data, schema = read(x)
    assert as_rows(data) == as_rows(read(f"{x},{y}")[0]) == ROWS
    np.testing.assert_array_equal(sparse.vstack([b.features for b in stream_rows(x, schema)]).toarray(), X)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [(None, "FEATURES,LABELS"), ("2 2\n0:1\n1:1\n", "2 rows, but .* has 1"), ("1 2\n0:-1\n", "negative")],
)
def test_labels_must_match_the_features(labels, cause, write):
    if labels:
        write(labels, "trn_X_Y.txt")
    with pytest.raises(DataError, match=cause):
        read(write("1 3\n0:1\n", "trn_X_Xf.txt"))


@pytest.mark.parametrize("change", [{"indices": [7]}, {"indptr": [0, 9]}, {"data": np.array([{}], object)}])
def test_a_malformed_or_pickled_matrix_is_refused(change, tmp_path):
    parts = {"format": "csr", "shape": (1, 2), "data": [1.0], "indices": [0], "indptr": [0, 1]}
    np.savez(tmp_path / "Y.npz", **parts)
    np.savez(tmp_path / "X.npz", **parts | change)
    with pytest.raises(DataError, match=r"X\.npz: cannot be read as a matrix"):
        read(tmp_path / "X.npz")


def test_pecos_s_test_split(tmp_path, as_rows):
    for name, matrix in (("Xt", X), ("Yt", Y), ("Y", 0 * Y)):
        sparse.save_npz(tmp_path / f"{name}.npz", sparse.csr_matrix(matrix))
    assert as_rows(read(tmp_path / "Xt.npz")[0]) == ROWS
