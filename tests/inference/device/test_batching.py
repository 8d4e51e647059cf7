import numpy as np
from scipy import sparse

from jslide.inference.device.batching import batches
from jslide.ops.sparse import PAD


def test_rows_of_any_length_arrive_whole_in_few_shapes():
    lengths = [3, 0, 50_000, 9000, 9000, 0, 0, 7, 1, 1, 2]
    X = sparse.csr_matrix((np.arange(50_000) < np.array(lengths)[:, None]) * np.arange(1.0, 12)[:, None])
    X = X.astype(np.float32)
    rebuilt, shapes, end = np.zeros(X.shape), set(), 0
    for start, stop, rows in batches(X, (1, 4)):
        assert start == end
        end, real = stop, rows.ids != PAD
        np.add.at(rebuilt, (start + rows.rows[real], rows.ids[real]), rows.values[real])
        assert np.diff(rows.offsets).tolist() == [*lengths[start:stop], 0, 0, 0][:4]
        shapes.add(rows.ids.shape)
    assert end == len(lengths)
    np.testing.assert_array_equal(rebuilt, X.toarray())
    assert shapes == {(8192,), (32_768,), (131_072,)}
