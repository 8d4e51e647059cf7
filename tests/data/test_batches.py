import numpy as np
import pytest
from scipy import sparse

from jslide.data import batches
from jslide.data.batches import batch_capacity, cut_batches, network_inputs
from jslide.io.matrices import offsets_of

LENGTHS = {
    "even": lambda rng, n: np.full(n, 7),
    "empty": lambda rng, n: np.zeros(n, int),
    "heavy tail": lambda rng, n: (3 * rng.pareto(1.1, n)).astype(int),
    "one giant": lambda rng, n: np.where(np.arange(n) == n // 2, 5000, 1),
    "sorted": lambda rng, n: np.sort(rng.integers(200, size=n)),
}


@pytest.mark.parametrize("kind", LENGTHS)
@pytest.mark.parametrize(("rows", "size"), [(1, 1), (1, 32), (33, 32), (997, 1), (997, 64)])
def test_each_row_is_whole_in_one_batch_and_none_closes_without_need(kind, rows, size):
    rng = np.random.default_rng(rows)
    sides = [LENGTHS[kind](rng, rows), LENGTHS["heavy tail"](rng, rows)]
    capacities = [batch_capacity(lengths, size) for lengths in sides]
    expected, start = [0], 0
    for row in range(rows):
        if row - start == size or any(
            s[start : row + 1].sum() > c for s, c in zip(sides, capacities, strict=True)
        ):
            expected.append(start := row)
    bounds = cut_batches([offsets_of(lengths) for lengths in sides], capacities, size)
    assert bounds.tolist() == [*expected, rows]
    for lengths, capacity in zip(sides, capacities, strict=True):
        assert np.add.reduceat(lengths, bounds[:-1]).max() <= capacity


def test_usual_batches_are_nearly_all_full_with_little_padding():
    lengths = np.random.default_rng(0).geometric(1 / 75, 100_000)
    capacity = batch_capacity(lengths, 256)
    sizes = np.diff(cut_batches([offsets_of(lengths)], [capacity], 256))
    assert (sizes == 256).mean() > 0.97
    assert capacity < 1.2 * 256 * 75


def test_a_row_that_fits_no_batch_is_an_error_and_not_dropped():
    with pytest.raises(ValueError, match="more entries"):
        cut_batches([offsets_of(np.array([1, 9, 1]))], [8], 4)


@pytest.mark.parametrize("block", [3, 1 << 20])
def test_unit_rows_scales_any_size_of_value_and_leaves_zeros(block, monkeypatch):
    monkeypatch.setattr(batches, "_BLOCK_ENTRIES", block)
    dense = np.array([[0, 0], [3, 4], [0, 0], [3e30, -4e30], [3e-30, 4e-30], [1, 0], [0, 0]], np.float32)
    matrix = sparse.csr_matrix(dense)
    matrix.data[-1] = dense[5, 0] = 0  # a stored zero
    expected = [[0, 0], [0.6, 0.8], [0, 0], [0.6, -0.8], [0.6, 0.8], [0, 0], [0, 0]]
    np.testing.assert_allclose(network_inputs(matrix, 1, True).toarray(), expected, rtol=1e-6)
    np.testing.assert_array_equal(matrix.toarray(), dense)


@pytest.mark.parametrize(
    ("power", "normalize", "row"), [(0.5, False, [3, -4]), (0.5, True, [0.6, -0.8]), (1, False, [9, -16])]
)
def test_values_keep_their_sign_under_a_power_and_are_scaled_after_it(power, normalize, row):
    matrix = sparse.csr_matrix(np.array([[0, 0], [9, -16]], np.float32))
    np.testing.assert_allclose(network_inputs(matrix, power, normalize).toarray(), [[0, 0], row], rtol=1e-6)
    assert matrix.data.tolist() == [9, -16]
