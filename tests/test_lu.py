"""LU factorizations and determinants."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.linalg
from matrices import DTYPES, assert_small_error, create_random_array
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import LinAlgWarning

import lambdapack as lp
from lambdapack import algorithms
from lambdapack.kernels import pivoting, tournament
from lambdapack.plan import rules
from lambdapack.runtime.recording import record_runs

SHAPES = [(13, 13), (17, 7), (7, 17), (3, 10), (10, 3), (1, 1), (1, 6), (6, 1)]


def assert_factors(a, packed, pivots):
    packed, rank = np.asarray(packed), min(a.shape)
    lower = np.tril(packed, -1)[:, :rank] + np.eye(len(a), rank, dtype=a.dtype)
    assert packed.dtype == a.dtype and (pivots >= np.arange(rank)).all()
    assert_small_error(
        lower @ np.triu(packed[:rank]) - a[pivoting.compute_row_order(pivots, len(a))], a
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_pivots_and_factors_match_lapack(shape, dtype):
    a = create_random_array(shape, dtype)
    for tile in None, 4, (5, 3):
        packed, pivots = lp.linalg.lu_factor(a, tile=tile)
        assert_array_equal(pivots, scipy.linalg.lu_factor(a)[1], strict=True)
        assert_factors(a, packed, pivots)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.usefixtures("every_device")
def test_tournament(shape, dtype):
    a = create_random_array(shape, dtype)
    packed, pivots, diagonal = algorithms.tournament_lu(a, tile=4)
    assert_factors(a, packed, pivots)
    assert_array_equal(diagonal, packed.diagonal())


@pytest.mark.parametrize("program", [algorithms.lu, algorithms.tournament_lu])
@pytest.mark.parametrize("shape, tile", [((19, 19), 4), ((40, 3), (7, 3))])
def test_programs_as_tasks(scheduler, program, shape, tile):
    a = create_random_array(shape)
    packed, pivots, _ = program(da.from_array(a, chunks=(6, 2)), tile=tile)
    assert_factors(a, packed, pivots)
    assert_array_equal(pivots, program.sequential(a, tile=tile)[1])


def create_rank_deficient(seed):
    generator = np.random.default_rng(seed)
    sparse = generator.integers(-2, 3, (12, 12)) * (generator.random((12, 12)) < 0.3)
    return sparse[:, generator.integers(0, 12, 12)].astype(float)


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
def test_tournament_on_singular_matrices(monkeypatch):
    monkeypatch.setattr(rules, "make_plan", raise_memory_limit)
    for a in np.zeros((12, 12)), np.ones((12, 12)), *map(create_rank_deficient, range(25)):
        assert_factors(a, *lp.linalg.lu_factor(a, tile=3))


def raise_memory_limit(*args, **kwargs):
    raise lp.MemoryLimitError("a panel does not fit")


def test_an_unstable_tournament_falls_back_to_partial_pivoting(monkeypatch):
    monkeypatch.setattr(rules, "make_plan", raise_memory_limit)
    a = create_random_array((24, 24))
    partial = scipy.linalg.lu_factor(a)[1]
    assert (lp.linalg.lu_factor(a, tile=4)[1] != partial).any()
    monkeypatch.setattr(tournament, "MAX_MULTIPLIER", 1)
    assert_array_equal(lp.linalg.lu_factor(a, tile=4)[1], partial)


@pytest.mark.parametrize("shape", [(768, 768), (900, 700)])
def test_large_matrices_are_distributed_by_columns(monkeypatch, shape):
    monkeypatch.setattr(rules, "MIN_PARALLEL_PANEL_ORDER", 500)
    monkeypatch.setattr(rules, "PANEL_WIDTH_RANGE", (128, 1000))
    a = create_random_array(shape)
    settings = {"num_workers": 2, "lambdapack.task-seconds": 1e-3}
    with dask.config.set(settings), record_runs() as runs:
        assert_factors(a, *dask.compute(*lp.linalg.lu_factor(da.from_array(a))))
        assert_factors(a, *lp.linalg.lu_factor(a))
    chunked, local = (run.plan for run in runs if run.plan.program.name == "lu")
    assert chunked.tiles[0][1] in range(128, 200)
    assert local.is_inline


def test_out_of_core(tmp_path):
    a, b = create_random_array((640, 640)), create_random_array((640,))
    with dask.config.set({"lambdapack.memory": a.nbytes // 4, "lambdapack.scratch": tmp_path}):
        stored = lp.save(a, tmp_path / "a.npy")
        with pytest.raises(lp.MemoryLimitError):
            algorithms.lu.plan(stored, tile=80)
        assert_factors(a, *lp.linalg.lu_factor(stored, tile=80))
        x = np.asarray(lp.linalg.solve(stored, b, tile=80))
    assert_small_error(a @ x - b, a, x)


@pytest.mark.parametrize("shape", [*SHAPES, (0, 0), (0, 3), (3, 0)])
@pytest.mark.parametrize("keywords", [{}, {"permute_l": True}, {"p_indices": True}])
def test_lu_matches_scipy(shape, keywords):
    a = create_random_array(shape, "complex64")
    for actual, expected in zip(
        lp.linalg.lu(a, tile=4, **keywords), scipy.linalg.lu(a, **keywords), strict=True
    ):
        assert actual.shape == expected.shape and (a.size == 1 or actual.dtype == expected.dtype)
        assert_allclose(actual, expected, atol=1e-5)


def test_lu_of_a_dask_array(scheduler):
    a = create_random_array((11, 8))
    p, lower, upper = lp.linalg.lu(da.from_array(a, chunks=((2, 9), (5, 3))), tile=4)
    assert_small_error((p @ lower @ upper).compute() - a, a)


@pytest.mark.parametrize("trans", [0, 1, 2])
@pytest.mark.parametrize("convert", [np.asarray, da.asarray])
def test_factors_interoperate_with_scipy(trans, convert):
    a, b = (
        create_random_array((11, 11), "complex128"),
        create_random_array((11, 6), "complex128", seed=1),
    )
    op = [a, a.T, a.conj().T][trans]
    packed, pivots = scipy.linalg.lu_factor(a)
    for x in (
        scipy.linalg.lu_solve(lp.linalg.lu_factor(convert(a), tile=4), b, trans),
        np.asarray(
            lp.linalg.lu_solve((convert(packed), convert(pivots)), convert(b), trans, tile=4)
        ),
    ):
        assert_small_error(op @ x - b, a, x)


@pytest.mark.parametrize("pivots", [[0, 1], [0, 1, 3], [-1, 1, 2], [0.5, 1, 2]])
def test_bad_pivots(pivots):
    with pytest.raises(ValueError, match="piv must hold 3"):
        lp.linalg.lu_solve((np.eye(3), pivots), np.ones(3))


def test_singular_factors_warn_and_cannot_solve():
    with pytest.warns(LinAlgWarning, match="number 3 is exactly zero"):
        factors = lp.linalg.lu_factor(np.diag([1.0, 2, 0, 4]), tile=2)
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        lp.linalg.lu_solve(factors, np.ones(4))


@pytest.mark.parametrize("base", [np.eye(5), np.zeros((5, 5)), np.eye(5, 3), np.eye(3, 5)])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("tile", [None, 2])
def test_every_entry_must_be_finite(base, value, tile):
    for i, j in np.ndindex(base.shape):
        a = base.copy()
        a[i, j] = value
        with pytest.raises(ValueError, match=rf"a\[{i}, {j}\] is {value}"):
            lp.linalg.lu_factor(a, tile=tile)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n", [0, 1, 2, 11])
@pytest.mark.usefixtures("every_device")
def test_determinants(n, dtype):
    a = create_random_array((n, n), dtype)
    results = lp.linalg.det(a, tile=4), *lp.linalg.slogdet(a, tile=4)
    for actual, expected in zip(results, (np.linalg.det(a), *np.linalg.slogdet(a))):
        assert actual.dtype == expected.dtype
        assert_allclose(actual, expected, rtol=1000 * np.finfo(dtype).eps)


def test_determinants_out_of_range():
    assert lp.linalg.slogdet(np.ones((4, 4)), tile=2) == (0, -np.inf)
    assert lp.linalg.det(np.ones((4, 4))) == 0
    assert_allclose(lp.linalg.det(np.diag([1e300, 1e300, -1e-300, 1e-300])), -1)
    result = lp.linalg.slogdet(-1.9e-170 * np.eye(1201))
    assert_allclose((result.sign, result.logabsdet), (-1, 1201 * np.log(1.9e-170)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tile", [None, 4])
def test_subnormal_pivots(dtype, tile):
    a, scale = create_random_array((9, 9), dtype), np.finfo(dtype).tiny / 16
    sign, logarithm = lp.linalg.slogdet(a * scale, tile=tile)
    assert_allclose((sign, logarithm - 9 * np.log(scale)), tuple(np.linalg.slogdet(a)), atol=1e-3)


def test_subnormal_pivot_below_a_zero():
    packed, pivots = lp.linalg.lu_factor([[0, 1], [1e-310, 2]], tile=2)
    assert_array_equal(packed, [[1e-310, 2], [0, 1]])
    assert_array_equal(pivots, [1, 1])
