"""Linear systems and inverses."""

import warnings

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.linalg
from matrices import (
    DTYPES,
    assert_small_error,
    create_positive_definite,
    create_random_array,
    create_with_condition,
)
from numpy.linalg import LinAlgError, norm
from numpy.testing import assert_allclose
from scipy.linalg import LinAlgWarning

import lambdapack as lp
from lambdapack.linalg import solvers

pytestmark = pytest.mark.filterwarnings("error")

STRUCTURES = [
    *("gen", "banded", "pos", "sym", "her"),
    *("lower triangular", "upper triangular", "tridiagonal", "diagonal"),
]


def create_structured(name, n, dtype, lower):
    """Return a matrix, and a copy with NaN in every entry that a solver must not read."""
    a, i = create_random_array((n, n), dtype), np.arange(n)
    above = i - i[:, None]
    zero = {
        "lower triangular": above > 0,
        "upper triangular": above < 0,
        "tridiagonal": abs(above) > 1,
        "diagonal": above != 0,
    }
    if name in zero:
        a = np.where(zero[name], 0, a + 4 * np.eye(n, dtype=dtype))
        return a, np.where(zero[name], np.nan, a)
    mirrored = {"pos": create_positive_definite(n, dtype), "sym": a + a.T, "her": a + a.conj().T}
    if name in mirrored:
        return mirrored[name], np.where(above > 0 if lower else above < 0, np.nan, mirrored[name])
    return a, a


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.usefixtures("every_device")
def test_each_structure(name, dtype, lower):
    transposed = dtype in ("float32", "complex128")
    a, stored = create_structured(name, 10, dtype, lower)
    b = create_random_array((10, 5), dtype, seed=1)
    x = lp.linalg.solve(stored, b, lower, assume_a=name, transposed=transposed, tile=4)
    assert x.dtype == dtype
    assert_small_error((a.T if transposed else a) @ x - b, a, x)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.parametrize("n, tile", [(0, None), (1, None), (10, None), (10, (4, 6))])
def test_inverses_and_single_right_hand_sides(name, dtype, n, tile):
    a, stored = create_structured(name, n, dtype, lower=False)
    inverse = lp.linalg.inv(stored, assume_a=name, tile=tile)
    x = lp.linalg.solve(stored, np.ones(n, dtype), assume_a=name, tile=tile)
    assert (inverse.dtype, inverse.shape, x.dtype, x.shape) == (dtype, (n, n), dtype, (n,))
    assert_small_error(a @ inverse - np.eye(n), a, inverse)
    assert_small_error(a @ x - 1, a, x)


@pytest.mark.parametrize("name", ["gen", "pos", "her", "tridiagonal"])
def test_dask_arrays_in_any_chunks(scheduler, name):
    a, stored = create_structured(name, 9, "complex128", lower=False)
    stored, b = da.from_array(stored, chunks=((1, 8), (4, 2, 3))), create_random_array((9, 6))
    x = lp.linalg.solve(stored, da.from_array(b, chunks=2), assume_a=name, tile=5)
    inverse = lp.linalg.inv(stored, assume_a=name).compute()
    assert_small_error(a @ x.compute() - b, a, x.compute())
    assert_small_error(a @ inverse - np.eye(9), a, inverse)


def test_pivots_come_from_other_tiles():
    a = np.kron([[1e-20, 1], [1, 1]], np.eye(2))
    assert_allclose(lp.linalg.solve(a, [1, 1, 2, 2], tile=2), np.ones(4))


@pytest.mark.parametrize("name", STRUCTURES)
def test_singular_and_nearly_singular(name):
    for routine in lp.linalg.inv, lambda a, **options: lp.linalg.solve(a, np.ones(4), **options):
        with pytest.raises(LinAlgError):
            routine(np.diag([1.0, 2, 0, 4]), assume_a=name, tile=2)
        with pytest.warns(LinAlgWarning, match="rcond = 2.5e-19") as caught:
            routine(np.diag([1.0, 2, 1e-18, 4]), assume_a=name, tile=2)
        assert caught[0].filename == __file__


def get_warning_categories(solve, *args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        solve(*args, **options)
    return [warning.category for warning in caught]


@pytest.mark.parametrize("dtype", DTYPES)
def test_warnings_match_scipy_at_any_scale(dtype):
    limits = np.finfo(dtype)
    for factor in 1e-4, 1e-2, 10:
        a, b = create_with_condition((30, 30), factor / limits.eps, dtype), np.ones(30, dtype)
        expected = get_warning_categories(scipy.linalg.solve, a, b)
        assert expected == [LinAlgWarning] * (factor > 1)
        for scale in 2.0 ** (np.array([-0.55, 0, 0.55]) * limits.maxexp // 1):
            scaled = (a * scale).astype(dtype), (b * scale).astype(dtype)
            assert get_warning_categories(lp.linalg.solve, *scaled, tile=16) == expected


@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.parametrize("refine", [False, True])
def test_input_must_be_finite(name, refine):
    a, b = np.diag([1, 1, np.inf, 1]), np.array([1, np.nan, 1, 1])
    with pytest.raises(ValueError, match=r"a\[2, 2\] is inf"):
        lp.linalg.solve(a, np.ones(4), assume_a=name, refine=refine)
    with pytest.raises(ValueError, match=r"b\[1\] is nan"):
        lp.linalg.solve(np.eye(4), b, assume_a=name, refine=refine)


def test_bad_arguments():
    with pytest.raises(ValueError, match="not a recognized matrix structure"):
        lp.linalg.solve(np.eye(2), np.ones(2), assume_a="round")
    with pytest.raises(ValueError, match="b must have 2 rows"):
        lp.linalg.solve(np.eye(2), np.ones(3))
    with pytest.raises(LinAlgError, match="square"):
        lp.linalg.inv(np.ones((2, 3)))


@pytest.fixture
def accepted(monkeypatch):
    """Whether each attempt in single precision was accepted."""
    outcomes, attempt = [], solvers.solve_with_refinement

    def record_outcome(*args):
        outcomes.append((x := attempt(*args)) is not None)
        return x

    monkeypatch.setattr(solvers, "solve_with_refinement", record_outcome)
    return outcomes


def assert_as_accurate_as_lapack(a, x, b):
    lapack = scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), b)
    error, lapack_error = (norm(a @ y - b, np.inf) / norm(y, np.inf) for y in (x, lapack))
    assert error <= 10 * lapack_error


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("condition", [1, 1e3, 1e5, 1e7, 1e8, 1e10, 1e14])
def test_refinement_is_accepted_only_if_accurate(accepted, dtype, condition):
    a, b = create_with_condition((60, 60), condition, dtype), create_random_array((60, 2), dtype)
    for a_scale, b_scale in (1, 1), (1, 1e-170), (1e9, 1e170), (1e170, 1), (1e-170, 1e-170):
        x = lp.linalg.solve(a * a_scale, b * b_scale, refine=True, tile=32)
        assert_as_accurate_as_lapack(a * a_scale, x, b * b_scale)
    if not 1e5 < condition < 1e10:
        assert accepted == [condition <= 1e5] * 3 + [False] * 2


@pytest.mark.parametrize("name", ["gen", "pos", "sym", "her"])
@pytest.mark.parametrize("lower, transposed", list(np.ndindex(2, 2)))
@pytest.mark.usefixtures("every_device")
def test_refinement_of_each_structure(accepted, name, lower, transposed):
    a, stored = create_structured(name, 40, "complex128", lower)
    b = np.c_[create_random_array((40,)), np.zeros(40)]
    x = lp.linalg.solve(
        stored, b, lower, assume_a=name, transposed=transposed, refine=True, tile=16
    )
    assert accepted == [True]
    assert_as_accurate_as_lapack(a.T if transposed else a, x, b)


@pytest.mark.parametrize("lower", [False, True])
def test_refinement_on_one_large_definite_tile(accepted, lower):
    a, stored = create_structured("pos", 300, "complex128", lower)
    b = create_random_array((300,))
    assert_as_accurate_as_lapack(
        a, lp.linalg.solve(stored, b, lower, assume_a="pos", refine=True), b
    )
    assert accepted == [True]


def test_refinement_of_a_dask_array(scheduler, accepted):
    a, b = create_random_array((30, 30)), create_random_array((30,))
    x = lp.linalg.solve(da.from_array(a, chunks=7), b, refine=True, tile=16)
    assert accepted == [True]
    assert_as_accurate_as_lapack(a, x.compute(), b)


def test_refinement_warns_of_singularity():
    a = create_random_array((40, 40))
    a[:, 7] = a[:, 3] + a[:, 20]
    with pytest.warns(LinAlgWarning):
        lp.linalg.solve(a, a @ np.ones(40), refine=True)
    with pytest.warns(LinAlgWarning):
        lp.linalg.solve(np.diag([1, 1e-20]), np.ones(2), refine=True)


def test_refinement_keeps_the_digits_of_small_unknowns():
    small = create_with_condition((20, 20), 1e6)
    a, x = scipy.linalg.block_diag(np.eye(20), small), np.repeat([1, 1e-30], 20)
    assert_allclose(lp.linalg.solve(a, a @ x, refine=True), x, rtol=1e-8)


def test_refinement_out_of_core(accepted, tmp_path):
    a, b = create_random_array((400, 400)), create_random_array((400,))
    with dask.config.set({"lambdapack.memory": a.nbytes // 4, "lambdapack.scratch": tmp_path}):
        x = np.asarray(lp.linalg.solve(lp.save(a, tmp_path / "a.npy"), b, refine=True))
    assert accepted == [True]
    assert_as_accurate_as_lapack(a, x, b)


def test_out(tmp_path):
    a = create_random_array((6, 6))
    lp.linalg.inv(a, tile=4, out=tmp_path / "x.npy")
    assert_allclose(np.load(tmp_path / "x.npy") @ a, np.eye(6), atol=1e-12)
