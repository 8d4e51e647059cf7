import numpy as np
from scipy import sparse

from jslide.scoring import batching
from jslide.scoring.jax_ops import JaxOps


def test_rows_of_any_length_arrive_whole_in_few_shapes(monkeypatch):
    monkeypatch.setattr(batching, "_MOST_SLOTS", 1 << 14)
    lengths, shapes = np.array([3, 0, 50_000, 9000, 9000, 0, 0, 7, 1, 1, 2]), set()
    values = (np.arange(50_000) < lengths[:, None]) * np.arange(1, 12)[:, None]

    def sums(ops, batch):
        shapes.add((rows := batch["rows"].read(ops.xp)).ids.shape)
        return {"sums": rows.values.sum(axis=1), "numbers": batch["numbers"]}

    ops = JaxOps.on(1, "xla")
    inputs = {"rows": sparse.csr_matrix(np.float32(values)), "numbers": np.arange(11)}
    found = ops.map_batches(lambda batch: ops.call(sums, batch), inputs)
    np.testing.assert_array_equal(found["sums"], values.sum(axis=1))
    assert found["numbers"].tolist() == list(range(11))
    assert shapes == {(16, 128), (1, 32_768), (1, 131_072)}
