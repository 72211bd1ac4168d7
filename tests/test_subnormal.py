"""Matrices in the subnormal range. Their entries are integers times a power of two, so exact."""

import dask.array as da
import numpy as np
import pytest
from matrices import DTYPES, assert_orthonormal, assert_small_error

import lambdapack as lp

ORDER = 7


def create_integer_system(dtype):
    """Return a positive definite matrix and a solution."""
    real, imaginary = np.random.default_rng(0).integers(-3, 4, (2, ORDER, ORDER + 2))
    values = (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)
    factor = values[:, :ORDER]
    return factor @ factor.conj().T + 9 * np.eye(ORDER, dtype=dtype), values[:, ORDER:]


def to_subnormal(a):
    return a * np.finfo(a.dtype).smallest_subnormal


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tile, transposed", [(None, False), (3, True)])
@pytest.mark.parametrize(
    "assume_a, first, last",
    [
        (None, -ORDER, ORDER),
        ("pos", -ORDER, ORDER),
        ("her", -ORDER, ORDER),
        ("lower triangular", -ORDER, 0),
        ("upper triangular", 0, ORDER),
        ("tridiagonal", -1, 1),
        ("diagonal", 0, 0),
    ],
)
def test_solve(assume_a, first, last, tile, transposed, dtype):
    a, expected = create_integer_system(dtype)
    a = np.tril(np.triu(a, first), last)
    b = (a.T if transposed else a) @ expected
    is_read = np.tril(
        np.triu(np.ones(a.shape, bool), 0 if assume_a in ("pos", "her") else first), last
    )
    stored = np.where(is_read, to_subnormal(a), np.finfo(dtype).max)
    x = lp.linalg.solve(
        stored, to_subnormal(b), assume_a=assume_a, transposed=transposed, tile=tile
    )
    assert_small_error(x - expected, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("lower, trans", [(True, "N"), (True, "C"), (False, "N"), (False, "T")])
@pytest.mark.parametrize("scaled_rows", [np.s_[:], np.s_[2:5]], ids=["all", "some"])
def test_solve_triangular(scaled_rows, lower, trans, dtype):
    a, expected = create_integer_system(dtype)
    a = np.tril(a) if lower == (trans == "N") else np.triu(a)
    b = a @ expected
    a[scaled_rows], b[scaled_rows] = to_subnormal(a[scaled_rows]), to_subnormal(b[scaled_rows])
    a = {"N": a, "T": a.T, "C": a.conj().T}[trans]
    assert_small_error(lp.linalg.solve_triangular(a, b, trans, lower=lower) - expected, expected)


@pytest.mark.parametrize("trans", ["N", "T"])
def test_trsm_on_the_right(trans):
    a, expected = create_integer_system("float64")
    b = expected.T @ (np.tril(a) if trans == "N" else np.tril(a).T)
    x = lp.kernels.trsm(to_subnormal(a), to_subnormal(b), side="right", trans=trans)
    assert_small_error(x - expected.T, expected)


def test_lu_solve():
    a, expected = create_integer_system("complex128")
    scale = 2.0**-1033
    x = lp.linalg.lu_solve(lp.linalg.lu_factor(a * scale), a @ expected * scale)
    assert np.abs(x - expected).max() < 1e-12


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rcond", [None, 1e-3])
def test_lstsq_and_qr(dtype, rcond):
    a, expected = create_integer_system(dtype)
    a, expected = a[:, :4], expected[:4]
    x, _, rank, _ = lp.linalg.lstsq(to_subnormal(a), to_subnormal(a @ expected), rcond)
    assert rank == 4
    assert_small_error(x - expected, expected)
    q, r = lp.linalg.qr(to_subnormal(a))
    assert_orthonormal(q)
    assert_small_error(np.tril(q.conj().T @ a, -1), a)
    assert np.abs(r - to_subnormal(np.triu(q.conj().T @ a))).max() <= to_subnormal(
        a.real.dtype.type(1)
    )


def test_dask_arrays_on_each_device(device, scheduler):
    a, expected = create_integer_system("complex128")
    a, b = (da.from_array(to_subnormal(x), chunks=4) for x in (a, a @ expected))
    x = lp.linalg.solve(a, b, tile=4, device=device.name)
    assert_small_error(x.compute() - expected, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("lower, tile, factor", [(True, None, 1), (False, 3, 2)])
def test_cholesky(lower, tile, factor, dtype, device):
    a = factor * create_integer_system(dtype)[0]
    is_read = np.tri(ORDER, dtype=bool) if lower else np.tri(ORDER, dtype=bool).T
    stored = np.where(is_read, to_subnormal(a), np.finfo(dtype).max)
    actual = device.get(lp.linalg.cholesky(device.put(stored), lower, tile=tile))
    scale = float(np.finfo(dtype).smallest_subnormal) ** 0.5
    expected = np.linalg.cholesky(a, upper=not lower)
    assert actual.dtype == dtype
    assert_small_error(actual / scale - expected, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tile", [None, 3])
def test_determinants(tile, dtype):
    limits, a = np.finfo(dtype), create_integer_system(dtype)[0][::-1]
    expected_sign, logarithm = np.linalg.slogdet(a.astype(complex))
    expected = logarithm + ORDER * np.log(float(limits.smallest_subnormal))
    sign, actual = lp.linalg.slogdet(to_subnormal(a), tile=tile)
    assert abs(sign - expected_sign) < 30 * limits.eps
    assert abs(actual / expected - 1) < 4 * limits.eps
    assert lp.linalg.det(to_subnormal(a[:1, :1])) == to_subnormal(a[0, 0])


@pytest.mark.filterwarnings("error")
def test_the_smallest_integer_does_not_overflow_in_the_check():
    a = np.array([[-128, 1], [1, 2]], np.int8)
    assert lp.linalg.solve(a, a[:, 0]) == pytest.approx([1, 0])
