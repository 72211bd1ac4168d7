"""Norms, and the elementwise programs and reductions."""

import dask.array as da
import numpy as np
import pytest
from matrices import DTYPES, create_random_array
from numpy.testing import assert_allclose, assert_array_equal

import lambdapack as lp
from lambdapack.algorithms import elementwise, reductions
from lambdapack.kernels import masks, norms, systems

MATRIX_ORDERS = [None, "fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf]
VECTOR_ORDERS = [None, 0, 1, -1, 2, 2.5, np.inf, -np.inf]


def assert_matches_numpy(x, *args, **options):
    actual, expected = lp.linalg.norm(x, *args, **options), np.linalg.norm(np.asarray(x), *args)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert_allclose(actual, expected, rtol=50 * np.finfo(actual.dtype).eps)


@pytest.mark.parametrize("dtype", DTYPES)
def test_numpy_conventions(dtype):
    a = create_random_array((11, 7), dtype)
    a[2, 3] = 1e-3
    for order in MATRIX_ORDERS:
        assert_matches_numpy(a, order, tile=(4, 3))
        assert_matches_numpy(a, order, (1, 0), True)
    for order in VECTOR_ORDERS:
        assert_matches_numpy(a[:, 0], order, tile=4)
        assert_matches_numpy(a, order, 1, tile=4)
        assert_matches_numpy(a, order, -2, True)


def test_dask_input(scheduler):
    a = da.from_array(create_random_array((11, 7)), chunks=(3, 5))
    assert_matches_numpy(a, np.inf, tile=4)
    assert isinstance(lp.linalg.norm(a, axis=0), da.Array)


@pytest.mark.parametrize("shape", [(0,), (0, 0), (0, 3), (3, 0), (1, 1)])
def test_empty_and_integer_input(shape):
    assert_matches_numpy(np.ones(shape, int))
    assert_matches_numpy(np.ones(shape, int), 2, 0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("exponent_fraction", [-0.9, 0.9])
def test_no_square_overflows_or_underflows(dtype, exponent_fraction):
    a, scale = (
        create_random_array((9, 6), dtype),
        2.0 ** int(exponent_fraction * np.finfo(dtype).maxexp),
    )
    for x, order in (a, None), (a, 1), (a[0], 3):
        actual = lp.linalg.norm(x * scale, order, tile=4)
        assert_allclose(actual / scale, np.linalg.norm(x, order), rtol=50 * np.finfo(dtype).eps)


@pytest.mark.parametrize("order", [None, 1, np.inf])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_and_infinity_propagate(order, value):
    assert_array_equal(lp.linalg.norm(np.diag([1, 0, value]), order, tile=2), value)


@pytest.mark.parametrize("x, order", [(np.ones(3), "fro"), (np.eye(3), 3)])
def test_bad_order(x, order):
    with pytest.raises(ValueError, match="Invalid norm order"):
        lp.linalg.norm(x, order)


A, S, D = create_random_array((11, 7)), create_random_array((7, 7), "complex128"), np.arange(1.0, 8)
PROGRAMS = [
    (elementwise.copy_matrix, (A,), A),
    (elementwise.ldexp, (S * 2.0**-600, 1100), S * 2.0**500),
    (elementwise.add_matrices, (A, A**2, 2, 3), 2 * A + 3 * A**2),
    (elementwise.shift_diagonal, (S, 2), S + 2 * np.eye(7)),
    (elementwise.identity, (A,), np.eye(11)),
    (elementwise.scale_rows, (S, D), S * D[:, None]),
    (elementwise.scale_rows, (A.T, D, True), (A / D).T),
    (elementwise.transpose, (S, True), S.conj().T),
    (elementwise.extract_triangle, (A, True), np.tril(A)),
    (elementwise.extract_triangle, (A, False, True), np.triu(A, 1) + np.eye(11, 7)),
    (elementwise.mirror_triangle, (S, True, False), np.tril(S) + np.tril(S, -1).T),
    (elementwise.take_rows, (A, np.array([5, 1, 9, 5])), A[[5, 1, 9, 5]]),
    (reductions.reduce_column_norms, (A,), np.linalg.norm(A, axis=0)),
    (reductions.gather_diagonal, (S,), S.diagonal()),
    (reductions.reduce_entrywise_norm, (A, np.inf), np.array([abs(A).max()])),
]


@pytest.mark.parametrize("program, args, expected", PROGRAMS, ids=[repr(p[0]) for p in PROGRAMS])
def test_programs(program, args, expected):
    for tile in None, 3, (3, 3) if args[0].shape == (7, 7) else (2, 5):
        assert_allclose(program(*args, tile=tile), expected, rtol=1e-14)


@pytest.mark.parametrize(
    "call_kernel",
    [
        lambda s: masks.add_to_diagonal(s, 2.0, -1),
        lambda s: masks.keep_triangle(s, 1, lower=False, unit_diagonal=True),
        lambda s: masks.mirror_triangle(s, lower=False, conjugate=True),
        lambda s: masks.ldexp(s, 3),
        lambda s: norms.compute_column_norms(s, 2.0),
        lambda s: systems.subtract_product(s, s, s, "lower", True),
        lambda s: systems.extract_tridiagonal([s, s], 1),
    ],
)
def test_kernels_on_each_device(device, call_kernel):
    assert_allclose(device.get(call_kernel(device.put(S))), call_kernel(S))
