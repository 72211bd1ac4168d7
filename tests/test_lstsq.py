"""Least squares against NumPy, and against exact answers where NumPy loses digits."""

import dask
import dask.array as da
import numpy as np
import pytest
import sympy
from matrices import DTYPES, create_random_array, create_with_condition
from numpy.testing import assert_allclose

import lambdapack as lp
from lambdapack.linalg import minimum_norm

#: Small integers times a tiny power of two would look like the result of cancellation.
LONG_MANTISSA = 1 + 2.0**-30


def assert_close(actual, expected, epsilons=1000):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    tolerance = epsilons * np.finfo(actual.dtype).eps * np.abs(expected).max(initial=0)
    assert_allclose(actual, expected, rtol=0, atol=tolerance)


def assert_matches_numpy(actual, a, b, rcond=None):
    x, residuals, rank, values = np.linalg.lstsq(a, b, rcond)
    assert actual[2] == rank
    for actual_part, expected_part in zip(
        (actual[0], actual[1], actual[3]), (x, residuals, values)
    ):
        assert_close(np.asarray(actual_part), expected_part)


def create_with_rank(shape, rank, dtype="float64"):
    return create_random_array((shape[0], rank), dtype, 1) @ create_random_array(
        (rank, shape[1]), dtype, 2
    )


def solve_exactly(a, b):
    a, b = (sympy.Matrix(x.tolist()).applyfunc(sympy.Rational) for x in (a, b))
    left, right = a.rank_decomposition()
    x = right.T * (right * right.T).LUsolve((left.T * left).LUsolve(left.T * b))
    return np.array(x, dtype=float)[:, 0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(23, 9), (9, 9), (7, 19)])
@pytest.mark.parametrize("tile, rhs_shape", [(None, ()), (5, (7,)), ((4, 6), ())])
def test_full_rank(shape, dtype, tile, rhs_shape):
    a, b = (
        create_with_condition(shape, 5, dtype),
        create_random_array((shape[0], *rhs_shape), dtype, 3),
    )
    assert_matches_numpy(lp.linalg.lstsq(a, b, tile=tile), a, b)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(23, 9), (9, 9), (7, 19)])
@pytest.mark.parametrize("rcond", [None, 1e-4])
def test_rank_deficient(shape, dtype, rcond):
    a, b = create_with_rank(shape, 4, dtype), create_random_array((shape[0], 2), dtype, 3)
    assert_matches_numpy(lp.linalg.lstsq(a, b, rcond), a, b, 1e-4)


@pytest.mark.parametrize("shape", [(40, 9), (9, 40)])
def test_dask_input_gives_dask_results(shape, scheduler):
    a, b = create_with_condition(shape, 5), create_random_array(shape[:1], seed=3)
    actual = lp.linalg.lstsq(da.from_array(a, chunks=(7, 4)), da.from_array(b, chunks=11), tile=16)
    assert all(isinstance(actual[i], da.Array) for i in (0, 1, 3))
    assert_matches_numpy(actual, a, b)


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0), (1, 1), (1, 3), (3, 1), (4, 2)])
@pytest.mark.parametrize("rhs_shape", [(), (0,), (2,)])
@pytest.mark.parametrize("scale", [1, 0])
def test_smallest_sizes_and_zero_matrices(shape, rhs_shape, scale):
    a, b = scale * create_random_array(shape), create_random_array((shape[0], *rhs_shape), seed=1)
    assert_matches_numpy(lp.linalg.lstsq(a, b), a, b)


@pytest.mark.parametrize("shape", [(20, 6), (6, 20)])
@pytest.mark.parametrize("rank", [3, 6])
@pytest.mark.parametrize("scale", [1e-170, 1e170])
def test_extreme_scales(shape, rank, scale):
    a, b = create_with_rank(shape, rank), create_random_array(shape[:1])
    x, _, actual_rank, values = lp.linalg.lstsq(a * scale, b)
    assert actual_rank == rank
    assert_close(x * scale, np.linalg.lstsq(a, b)[0])
    assert_close(values / scale, np.linalg.svdvals(a))


def test_badly_scaled_columns_keep_their_digits():
    a, b, scales = (
        create_random_array((30, 8)),
        create_random_array((30,), seed=1),
        np.geomspace(1e-20, 1e20, 8),
    )
    x, residuals, rank, values = lp.linalg.lstsq(a * scales, b, tile=5)
    expected = np.linalg.lstsq(a, b)
    assert rank == 8
    assert_close(x * scales, expected[0])
    assert_close(residuals, expected[1])
    assert_close(values, np.linalg.svdvals(a * scales))


def test_rcond_refers_to_the_unscaled_matrix():
    a, b = create_random_array((30, 4)) * [1, 1e-9, 2, 1e-12], create_random_array((30,), seed=1)
    assert_matches_numpy(lp.linalg.lstsq(a, b, 1e-6), a, b, 1e-6)


def test_tiny_rcond_on_a_singular_matrix():
    a, b = create_random_array((30, 12)), create_random_array((30,), seed=1)
    a[:, [3, 7]] = 0
    x = lp.linalg.lstsq(a, b, 1e-300)[0]
    assert np.isfinite(x).all()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("rows", [4, 12])
def test_minimum_norm_solution_with_badly_scaled_columns(rows, seed):
    rng = np.random.default_rng(seed)
    a = rng.integers(-9, 10, (rows, 4)).astype(float)
    a = np.c_[a, a[:, 0], a[:, 1] + a[:, 2], np.zeros(rows)]
    a[:, :6] *= LONG_MANTISSA * 2.0 ** (20 * rng.permutation(6) - 50)
    b = rng.integers(-9, 10, rows).astype(float)
    x, _, rank, _ = lp.linalg.lstsq(a, b)
    expected = solve_exactly(a, b)
    assert rank == 4
    assert_close(x, expected, 1e4)
    assert_close(a @ x, a @ expected, 1e4)


def test_large_badly_scaled_equations_are_sorted(monkeypatch):
    monkeypatch.setattr(minimum_norm, "MAX_PIVOTED_ELEMENTS", 0)
    a = np.round(9 * create_random_array((4, 9))) * 2.0 ** np.array(
        [-60, 0, -45, -60, 25, -70, -20, -60, -55]
    )
    a, b = a * LONG_MANTISSA, np.arange(4.0)
    assert_close(lp.linalg.lstsq(a, b, tile=(4, 5))[0], solve_exactly(a, b), 1e4)


@pytest.mark.parametrize("rows", [4, 12])
def test_sorted_equations_are_checked(rows, monkeypatch):
    """The errors of the two largest columns, which are parallel, exceed the smallest."""
    monkeypatch.setattr(minimum_norm, "MAX_PIVOTED_ELEMENTS", 0)
    a, b = np.round(9 * create_random_array((rows, 4))), np.arange(1.0, rows + 1)
    a = np.c_[a, 3 * a[:, 0]] * LONG_MANTISSA * 2.0 ** np.array([80, 40, 20, 0, 60])
    assert_close(a @ lp.linalg.lstsq(a, b)[0], a @ solve_exactly(a, b), 1e4)
    monkeypatch.setattr(minimum_norm, "PIVOTING_COPY_COUNT", 1e15)
    with pytest.raises(np.linalg.LinAlgError, match="too large for column pivoting"):
        lp.linalg.lstsq(a, b)


def test_many_single_precision_rows_do_not_lower_the_rank():
    a = create_with_condition((300_000, 3), 100, "float32")
    assert lp.linalg.lstsq(a, a[:, 0])[2] == 3
    assert lp.linalg.lstsq(np.full_like(a, 0.1), a[:, 0])[2] == 1


def test_out_of_core(tmp_path):
    a, b = create_random_array((6000, 100)), create_random_array((6000,), seed=1)
    with dask.config.set({"lambdapack.memory": "2MiB", "lambdapack.scratch": str(tmp_path)}):
        assert_matches_numpy(lp.linalg.lstsq(a, b), a, b)


def test_out_takes_the_solution(tmp_path):
    a, b = create_random_array((20, 6)), create_random_array((20, 2), seed=1)
    lp.linalg.lstsq(a, b, out=tmp_path / "x.npy")
    assert_close(np.load(tmp_path / "x.npy"), np.linalg.lstsq(a, b)[0])


@pytest.mark.parametrize("shape", [(9, 5), (5, 9)])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nonfinite_input_is_located(shape, value):
    a, b = create_random_array(shape), create_random_array(shape[:1])
    b[4] = value
    with pytest.raises(ValueError, match=r"b\[4\] is"):
        lp.linalg.lstsq(a, b)
    a[4, 2] = value
    with pytest.raises(ValueError, match=r"a\[4, 2\] is"):
        lp.linalg.lstsq(a, np.ones(len(a)))


def test_bad_shapes():
    with pytest.raises(np.linalg.LinAlgError, match="b must have 3 rows"):
        lp.linalg.lstsq(np.ones((3, 2)), np.ones(4))
    with pytest.raises(np.linalg.LinAlgError, match="a must be a matrix"):
        lp.linalg.lstsq(np.ones(3), np.ones(3))


@pytest.mark.parametrize("shape, rank", [((20, 6), 6), ((6, 20), 6), ((20, 6), 3)])
def test_on_a_device(shape, rank, device):
    a, b = create_with_rank(shape, rank), create_random_array(shape[:1])
    assert_close(
        device.get(lp.linalg.lstsq(device.put(a), device.put(b))[0]), np.linalg.lstsq(a, b)[0]
    )


def test_a_deficient_problem_whose_scales_span_too_much_is_refused():
    a, scales = create_random_array((60, 49)), np.geomspace(1e-170, 1e170, 50)
    with pytest.raises(np.linalg.LinAlgError, match="differ in scale"):
        lp.linalg.lstsq(np.c_[a, a[:, 1]] * scales, a.sum(axis=1))


def assert_column_is_ignored(a, index, **options):
    b = create_random_array(a.shape[:1], a.dtype, 7) + 1
    others = np.delete(a, index, axis=1)
    scales = np.abs(others).max(axis=0)
    x, residuals, rank, _ = lp.linalg.lstsq(a, b, **options)
    x = np.asarray(x)
    assert (rank, x[index], residuals.size) == (others.shape[1], 0, 0)
    assert_close(np.delete(x, index) * scales, np.linalg.lstsq(others / scales, b)[0])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows, constant, tile", [(25, 0.7, 4), (3000, 0.3, None)])
def test_centered_constant_column_is_ignored(rows, constant, tile, dtype):
    a = create_random_array((rows, 4), dtype) * np.array([1e-9, 1, 1, 1e3], dtype)
    a[:, 1] = constant
    a -= a.mean(axis=0)
    assert a[0, 1] != 0
    assert_column_is_ignored(a, 1, tile=tile)


@pytest.mark.parametrize("scale", [1e-150, 1, 1e150])
def test_column_of_unstructured_rounding_errors_is_ignored(scale, every_device):
    a = create_random_array((40, 4)) * [1, 1e5, 1e-17, 1e-3]
    assert_column_is_ignored(a * scale, 2)


def test_columns_that_differ_by_the_errors_of_centering_are_dependent():
    a, b = create_random_array((20, 3)) * [1e6, 1, 1], create_random_array((20,), seed=1)
    a[:, 2] = a[:, 1] + 1e4
    a -= a.mean(axis=0)
    assert_matches_numpy(lp.linalg.lstsq(a, b), a, b)


def test_rounding_errors_do_not_make_equations_independent(scheduler):
    a, b = (
        np.c_[create_with_rank((4, 6), 3), 1e-17 * create_random_array((4,))],
        create_random_array((4,), seed=3),
    )
    assert_matches_numpy(lp.linalg.lstsq(da.from_array(a, chunks=3), b, tile=4), a, b)


@pytest.mark.parametrize(
    "points, degree", [(np.arange(20) * 100.0, 7), (2.0**31 + 2.0**24 * np.arange(20), 2)]
)
def test_polynomial_whose_powers_span_more_than_the_precision(points, degree):
    a, b = np.vander(points, degree + 1), create_random_array((20,))
    x, _, rank, _ = lp.linalg.lstsq(a, b)
    assert rank == degree + 1
    assert_allclose(x, solve_exactly(a, b), rtol=1e-8)


def test_small_single_precision_column_is_kept_as_in_numpy():
    a, b = (
        create_random_array((30, 3), "float32") * np.float32([1, 1e-9, 1]),
        create_random_array((30,), "float32", 1),
    )
    assert_matches_numpy(lp.linalg.lstsq(a, b), a, b)
