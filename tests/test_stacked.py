"""LU, solutions and inverses on a two-dimensional distribution."""

import warnings

import dask.array as da
import numpy as np
import pytest
import scipy.linalg
from matrices import DTYPES, assert_small_error, create_random_array, create_with_condition
from numpy.linalg import LinAlgError
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import LinAlgWarning
from test_lu import SHAPES, assert_factors, create_rank_deficient
from test_solve import assert_as_accurate_as_lapack, create_structured, get_warning_categories

import lambdapack as lp
from lambdapack.algorithms.stacked import stacked_lu
from lambdapack.kernels import tournament
from lambdapack.linalg import distributed_refinement, distribution, pivoted, refinement, solvers
from lambdapack.plan import Machine
from lambdapack.runtime.recording import record_runs

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def stacks(monkeypatch):
    """Routines use three row classes and tiles of 4, on any machine."""
    monkeypatch.setattr(refinement, "can_distribute", lambda *_: True)
    monkeypatch.setattr(solvers.RoutineContext, "machine", Machine(workers=4))
    for module in pivoted, distributed_refinement, solvers:
        layout = distribution.StackLayout(3, (4, 4))
        monkeypatch.setattr(module, "choose_stack_layout", lambda *_, layout=layout: layout)


def list_programs(routine, *args, **options):
    """Return the routine's result, and the names of the programs that it ran."""
    with record_runs() as runs:
        result = routine(*args, **options)
    return result, [run.plan.program.name for run in runs]


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("shape", [*SHAPES, (30, 30)])
def test_factors(shape, dtype):
    a = create_random_array(shape, dtype)
    for class_count in 1, 2, 5:
        packed, pivots, diagonal = stacked_lu(a, class_count, tile=4)
        assert_factors(a, packed, pivots)
        assert_array_equal(diagonal, packed.diagonal())
        assert_array_equal(pivots, stacked_lu.sequential(a, class_count, tile=4)[1], strict=True)
    assert_array_equal(stacked_lu(a, 1, tile=4)[1], scipy.linalg.lu_factor(a)[1], strict=True)


@pytest.mark.usefixtures("stacks")
def test_one_class_runs_out_of_rows():
    a = create_random_array((26, 26)) * 1e6 ** (np.arange(26) // 4 % 3)[:, None]
    factors, programs = list_programs(lp.linalg.lu_factor, a)
    assert programs == ["stacked_lu"]
    assert_factors(a, *factors)
    assert_allclose(scipy.linalg.lu_solve(factors, a[:, 3]), np.eye(26)[3], atol=1e-12)
    assert_allclose(lp.linalg.inv(a) @ a, np.eye(26), atol=1e-12)


@pytest.mark.usefixtures("stacks")
def test_singular_factors():
    for a in np.zeros((12, 12)), np.ones((12, 12)), *map(create_rank_deficient, range(25)):
        with warnings.catch_warnings(action="ignore", category=LinAlgWarning):
            assert_factors(a, *lp.linalg.lu_factor(a))


@pytest.mark.usefixtures("stacks")
def test_unstable_pivots_fall_back_to_partial_pivoting(monkeypatch):
    monkeypatch.setattr(tournament, "MAX_MULTIPLIER", 0.5)
    a, b = create_random_array((24, 24)), create_random_array((24,))
    assert_array_equal(lp.linalg.lu_factor(a)[1], scipy.linalg.lu_factor(a)[1])
    assert_small_error(a @ lp.linalg.inv(a) - np.eye(24), a, np.linalg.inv(a))
    for refine in False, True:
        assert_as_accurate_as_lapack(a, lp.linalg.solve(a, b, refine=refine), b)


@pytest.mark.usefixtures("stacks")
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("index", [(0, 0), (1, 9), (9, 2), (9, 9)])
def test_input_must_be_finite(value, index):
    a, b = np.eye(10), np.ones(10)
    a[index] = value
    message = rf"a\[{index[0]}, {index[1]}\] is {value}"
    for routine, args in (lp.linalg.lu_factor, ()), (lp.linalg.inv, ()), (lp.linalg.solve, (b,)):
        with pytest.raises(ValueError, match=message):
            routine(a, *args)
    b[index[1]] = value
    for refine in False, True:
        with pytest.raises(ValueError, match=rf"b\[{index[1]}\] is {value}"):
            lp.linalg.solve(np.eye(10), b, refine=refine)
    assert not np.isfinite(lp.linalg.solve(np.eye(10), b, check_finite=False)).all()


@pytest.mark.usefixtures("stacks")
@pytest.mark.parametrize("dtype", DTYPES)
def test_subnormal_pivots(dtype):
    a, scale = create_random_array((9, 9), dtype), np.finfo(dtype).tiny / 16
    packed, pivots = lp.linalg.lu_factor(a * scale)
    assert_array_equal(pivots, lp.linalg.lu_factor(a)[1])
    assert_allclose(np.tril(packed, -1), np.tril(lp.linalg.lu_factor(a)[0], -1), atol=1e-3)
    with pytest.raises(LinAlgError, match="solution overflows"):
        lp.linalg.inv(a * scale)


@pytest.mark.usefixtures("stacks")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n", [1, 6, 21])
def test_solutions_and_inverses(dtype, n):
    a = create_with_condition((n, n), np.finfo(dtype).eps ** -0.5, dtype)
    inverse, programs = list_programs(lp.linalg.inv, a)
    assert programs == ["stacked_inverse"] and inverse.dtype == dtype
    assert_small_error(a @ inverse - np.eye(n), a, inverse)
    for b in create_random_array((n,), dtype), create_random_array((n, 9), dtype):
        x = lp.linalg.solve(a, b, transposed=True)
        assert (x.dtype, x.shape) == (dtype, b.shape)
        assert_small_error(a.T @ x - b, a, x)


@pytest.mark.usefixtures("stacks")
def test_singular_and_nearly_singular():
    for routine in lp.linalg.inv, lambda a: lp.linalg.solve(a, np.ones(7)):
        with pytest.raises(LinAlgError, match="singular: pivot 5 is zero"):
            routine(np.diag([1.0, 2, 1, 1, 1, 0, 4]))
        with pytest.warns(LinAlgWarning, match="rcond = 2.5e-19") as caught:
            routine(np.diag([1.0, 2, 1, 1, 1, 1e-18, 4]))
        assert caught[0].filename == __file__


@pytest.mark.usefixtures("stacks")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_warnings_match_scipy_at_any_scale(dtype):
    limits = np.finfo(dtype)
    for factor in 1e-2, 10:
        a, b = create_with_condition((10, 10), factor / limits.eps, dtype), np.ones(10, dtype)
        for scale in 2.0 ** (np.array([-0.55, 0, 0.55]) * limits.maxexp // 1):
            scaled, expected = (a * scale).astype(dtype), [LinAlgWarning] * (factor > 1)
            assert get_warning_categories(lp.linalg.solve, scaled, b) == expected
            assert get_warning_categories(lp.linalg.inv, scaled) == expected


@pytest.mark.usefixtures("stacks")
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("condition", [1, 1e5, 1e7, 1e10, 1e14])
def test_refinement_is_accepted_only_if_accurate(dtype, condition):
    a = create_with_condition((22, 22), condition, dtype)
    b = create_random_array((22, 3), dtype) * [1, 1e-170, 1e170]
    x, programs = list_programs(lp.linalg.solve, a, np.c_[b, np.zeros(22)], refine=True)
    assert programs[0] == "factor_and_start_refinement" and not x[:, 3].any()
    for column in range(3):
        assert_as_accurate_as_lapack(a, x[:, column], b[:, column])
    if condition != 1e7:
        assert ("stacked_solve" in programs) == (condition > 1e7)


@pytest.mark.usefixtures("stacks")
def test_refinement_converges_to_exact_zeros():
    a = create_random_array((40, 40))
    x, programs = list_programs(lp.linalg.solve, a, a[:, 0], refine=True)
    assert "stacked_solve" not in programs
    assert_allclose(x, np.eye(40)[0], atol=1e-14)


@pytest.mark.usefixtures("stacks")
def test_refinement_warns_of_singularity():
    a = create_random_array((20, 20))
    a[:, 7] = a[:, 3] + a[:, 15]
    for singular in a, np.diag([1, 1e-20]):
        with pytest.warns(LinAlgWarning):
            lp.linalg.solve(singular, singular.sum(1), refine=True)


def test_routines_on_a_cluster(client, monkeypatch, tmp_path):
    monkeypatch.setattr(distribution, "_is_faster", lambda *_: True)
    monkeypatch.setattr(distribution, "count_row_classes", lambda _: 2)
    monkeypatch.setattr(distributed_refinement.refinement, "FIRST_STEP_COUNT", 2)
    a, b = create_random_array((21, 21)), create_random_array((21,))
    chunked, rhs = da.from_array(a, chunks=9).persist(), da.from_array(b, chunks=5)
    client.gather(client.futures_of(chunked))
    factors, programs = list_programs(lp.linalg.lu_factor, chunked, tile=6)
    assert programs == ["stacked_lu"]
    assert_factors(a, *factors)
    inverse, programs = list_programs(lp.linalg.inv, a, tile=6)
    assert programs == ["stacked_inverse"]
    assert_small_error(a @ inverse - np.eye(21), a, inverse)
    for refine, expected in (
        (0, {"stacked_solve"}),
        (1, {"factor_and_start_refinement", "refine_solution"}),
    ):
        x, programs = list_programs(lp.linalg.solve, chunked, rhs, refine=refine, tile=6)
        assert set(programs) == expected
        assert_as_accurate_as_lapack(a, x.compute(), b)
    assert list_programs(lp.linalg.lu_factor, a, tile=6, checkpoint=tmp_path)[1] == ["lu"]


@pytest.mark.usefixtures("stacks")
@pytest.mark.parametrize("name, lower", [("gen", False), ("pos", False), ("pos", True)])
@pytest.mark.parametrize("transposed", [False, True])
def test_refinement_from_other_factors(monkeypatch, name, lower, transposed):
    monkeypatch.setattr(distributed_refinement, "choose_stack_layout", lambda *_: None)
    (a, stored), b = create_structured(name, 22, "complex128", lower), create_random_array((22,))
    options = {"assume_a": name, "transposed": transposed, "refine": True, "tile": 5}
    x, programs = list_programs(lp.linalg.solve, stored, b, lower, **options)
    assert programs[1] == "start_refinement" and set(programs[2:]) <= {"refine_solution"}
    assert_as_accurate_as_lapack(a.T if transposed else a, x, b)


@pytest.mark.usefixtures("stacks")
def test_refinement_is_chosen_from_the_machine_rates(monkeypatch):
    def should_refine(n, rhs_count, shrink=1):
        rates = {"flop_rate": 200e9 / shrink**3, "read_rate": 20e9 / shrink**2}
        machine = Machine(16, cluster=True, network_rate=1.25e9 / shrink**2, **rates)
        monkeypatch.setattr(solvers.RoutineContext, "machine", machine)
        return refinement.should_refine(solvers.RoutineContext({}, a=[[1.0]]), n, rhs_count, False)

    assert should_refine(49152, 1) and should_refine(1536, 1, shrink=32)
    assert not should_refine(3072, 1) and not should_refine(49152, 2000)
