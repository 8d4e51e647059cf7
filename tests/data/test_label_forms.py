import numpy as np
import pytest
from scipy import sparse

from jslide.data.label_forms import read_labels
from jslide.errors import DataError

MARKS = np.array([[1, 0, 1], [0, 0, 0], [0, 1, 0]])
FORMATS = [
    f"{name}_{kind}"
    for name in ("csr", "csc", "coo", "lil", "dok", "bsr", "dia")
    for kind in ("matrix", "array")
]


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float64])
@pytest.mark.parametrize("make", [np.array, *(getattr(sparse, name) for name in FORMATS)])
def test_a_matrix_comes_back_in_its_own_type(make, dtype):
    y = make(MARKS.astype(dtype))
    labels, form = read_labels(y)
    back = form.write(labels)
    assert (type(back), back.dtype, form.classes.tolist()) == (type(y), dtype, [0, 1, 2])
    for matrix in (labels, back):
        np.testing.assert_array_equal(sparse.csr_matrix(matrix).toarray(), MARKS)


@pytest.mark.parametrize("row", [list, tuple, set, frozenset])
@pytest.mark.parametrize("names", [(0, 1, 2), (-5, 7, 10**12), ("007", "NA", "thé"), (1.0, 2.0, 3.0)])
def test_lists_come_back_as_they_were(row, names):
    y = [row([names[0], names[2]]), row([]), row([names[1]])]
    labels, form = read_labels(y)
    np.testing.assert_array_equal(labels.toarray(), MARKS)
    back = form.write(labels)
    assert back == y
    assert (type(back[2]), type(*back[2])) == (row, type(names[1]))


def test_an_array_of_arrays_comes_back_as_one():
    y = np.fromiter([np.array([9, 4, 9], np.int16), np.array([5], np.int16)], object)
    labels, form = read_labels(y)
    back = form.write(labels)
    assert (back.dtype, back[0].dtype, [row.tolist() for row in back]) == (object, np.int16, [[4, 9], [5]])


@pytest.mark.parametrize(
    "y",
    [
        ["b", "a", "b"],
        (7, 3, 7),
        [True, False, True],
        np.array([2.0, 1, 2]),
        np.array(["b", "a", "b"], object),
    ],
)
def test_one_label_a_row_keeps_its_dtype(y):
    labels, form = read_labels(y)
    assert (form.kind, labels.indices.tolist()) == ("single", [1, 0, 1])
    np.testing.assert_array_equal(form.classes[labels.indices], np.asarray(y), strict=True)


@pytest.mark.parametrize(
    ("y", "kind"),
    [
        (MARKS.tolist(), "matrix"),
        ([[0], [1]], "lists"),
        ([[0, 1], [1]], "lists"),
        ([[0, 1], [1, 2]], "lists"),
    ],
)
def test_nested_lists_are_a_matrix_only_where_they_make_no_sense_as_ids(y, kind):
    assert read_labels(y)[1].kind == kind


def test_stored_zeros_are_no_labels_and_the_matrix_is_not_changed():
    y = sparse.csr_matrix((np.array([2, 0, 1, 1], np.float32), [2, 1, 0, 0], [0, 4]), (1, 3))
    assert read_labels(y)[0].toarray().tolist() == [[1, 0, 1]]
    assert (y.data.tolist(), y.indices.tolist()) == ([2, 0, 1, 1], [2, 1, 0, 0])


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        (None, "is None"),
        ("tea", "is a str"),
        ([1, "1"], "int, str"),
        (["a", None], "missing"),
        ([["a"], [float("nan")]], "missing"),
        ([0.5, 1.0], "continuous"),
        (np.array([1.0, np.nan]), "NaN"),
        ([["a"], "b"], "row 1"),
        ([[["a"]]], "holds list"),
        (np.array([[3, 7], [1, 2]]), "tolist"),
        (np.zeros((2, 2, 2)), "shape"),
        (sparse.csr_matrix([[1, -1]]), "negative"),
    ],
)
def test_what_is_no_labels_is_refused(y, expected):
    with pytest.raises(DataError, match=expected):
        read_labels(y)
