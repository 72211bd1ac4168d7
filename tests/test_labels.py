"""The labels of pandas and xarray arguments are aligned, or rejected."""

import numpy as np
import pandas as pd
import pytest
import xarray
from numpy.testing import assert_allclose

import lambdapack as lp

A = pd.DataFrame([[4.0, 0, 0], [1, 5, 0], [2, 3, 6]], index=list("abc"), columns=list("xyz"))
B = pd.Series([1.0, 2, 3], index=list("abc"))
EXPECTED = np.linalg.solve(A, B)


@pytest.mark.parametrize(
    "convert", [lambda x: x, xarray.DataArray, lambda x: xarray.DataArray(x).chunk(2)]
)
def test_a_right_hand_side_is_aligned_with_the_rows(convert):
    a, b = convert(A), convert(B[list("cab")])
    assert_allclose(lp.linalg.solve(a, b), EXPECTED)
    assert_allclose(lp.linalg.solve_triangular(a, b, lower=True), EXPECTED)


def test_default_labels_are_positions():
    assert_allclose(lp.linalg.solve(A, B.reset_index(drop=True)), EXPECTED)
    shuffled = B.reset_index(drop=True)[[2, 0, 1]]
    assert_allclose(lp.linalg.solve(A.reset_index(drop=True), shuffled), EXPECTED)


@pytest.mark.parametrize(
    ("labels", "message"), [("abd", "only one has 'c'"), ("aab", "duplicates")]
)
def test_labels_that_cannot_be_aligned_are_rejected(labels, message):
    with pytest.raises(ValueError, match=f"axis 0 of a and axis 0 of b.*{message}"):
        lp.linalg.solve(A, B.set_axis(list(labels)))


def test_each_routine_aligns_the_axes_that_it_combines():
    x = pd.Series([1.0, 2, 3], index=list("xyz"))
    shuffled_x, shuffled_b = x[list("zxy")], B[list("cab")]
    assert_allclose(lp.linalg.matmul(A, shuffled_x), A @ x)
    assert_allclose(lp.linalg.matmul(shuffled_b, A), B @ A)
    assert_allclose(lp.linalg.einsum("ij,ij->ij", A, A.iloc[::-1, [1, 2, 0]]), A * A)
    assert_allclose(lp.linalg.einsum("i,j->ij", x, shuffled_b), np.outer(x, shuffled_b))
    assert_allclose(lp.linalg.lstsq(A, shuffled_b)[0], EXPECTED)
    expected = np.linalg.solve(A.T, x)
    assert_allclose(lp.linalg.solve(A, shuffled_x, transposed=True), expected)
    assert_allclose(lp.linalg.solve_triangular(A, shuffled_x, "T", lower=True), expected)


def test_a_program_rejects_mismatched_labels():
    assert_allclose(lp.algorithms.matmul(A, A.T), A @ A.T)
    with pytest.raises(ValueError, match="not aligned"):
        lp.algorithms.matmul(A, A.T[::-1])
