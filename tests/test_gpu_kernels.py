"""The GPU's own kernels and algorithms for norms, thin products and refined solves."""

import itertools

import numpy as np
import pytest
from matrices import (
    assert_small_error,
    create_positive_definite,
    create_random_array,
    create_with_condition,
)

import lambdapack as lp
from lambdapack.kernels import blas
from lambdapack.kernels.norms import compute_vector_norms
from lambdapack.runtime.recording import record_runs

pytestmark = pytest.mark.usefixtures("acceleration")


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize("power", [1, 2, np.inf])
def test_row_norms(gpu, dtype, power):
    a = create_random_array((6, 7001), dtype)
    a[1], a[2, 5000], a[3, [7, 6000]], a[4, 9] = 0, np.inf, [np.nan, np.inf], np.nan
    expected = np.linalg.norm(abs(a).astype(float), power, axis=1)
    for order, exponent in itertools.product("CF", [0, -0.9, -0.44, 0.44, 0.9]):
        scale = 2.0 ** int(exponent * np.finfo(dtype).maxexp)
        with np.errstate(invalid="ignore"):
            scaled = (a.view(a.real.dtype) * scale).view(dtype)
        norms = gpu.get(compute_vector_norms(gpu.put(np.array(scaled, order=order)), power, 1))
        np.testing.assert_allclose(norms / scale, expected, rtol=20 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_long_syrk_is_split_into_a_batch(gpu, dtype):
    x, c = create_random_array((9, 5003), dtype), create_random_array((9, 9), dtype, 1)
    for trans, order, lower in itertools.product("NC", "CF", [True, False]):
        a, actual, expected = x if trans == "N" else x.conj().T, gpu.put(c), c.copy()
        options = {"alpha": -0.5, "beta": 2, "trans": trans, "lower": lower}
        blas.syrk(actual, gpu.put(np.array(a, order=order)), **options)
        blas.syrk(expected, a, **options)
        assert_small_error(gpu.get(actual) - expected, expected)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize(("condition", "scale"), [(1, 1), (1e5, 1), (1e11, 1), (10, 1e-200)])
def test_tall_least_squares_is_as_accurate_as_lapack(gpu, dtype, condition, scale):
    a, x = (
        create_with_condition((6000, 12), condition, dtype),
        scale * create_random_array((12, 2), dtype),
    )
    with record_runs() as runs:
        solution, _, rank, _ = lp.linalg.lstsq(gpu.put(a), gpu.put(a @ x))
    assert ("reduce_to_triangle" in [run.plan.program.name for run in runs]) == (scale != 1)
    lapack_error = abs(np.linalg.lstsq(a, a @ x)[0] - x).max()
    assert rank == 12 and abs(gpu.get(solution) - x).max() < 20 * lapack_error
    b = create_random_array((6000,), dtype, 2)
    residuals = gpu.get(lp.linalg.lstsq(gpu.put(a), gpu.put(b))[1])
    np.testing.assert_allclose(residuals, np.linalg.lstsq(a, b)[1], rtol=1e-14 * condition)


@pytest.mark.parametrize("assume_a", [None, "pos"])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_refinement_reaches_double_precision(gpu, dtype, assume_a):
    a, b = create_positive_definite(200, dtype), create_random_array((200, 3), dtype)
    with record_runs() as runs:
        x = gpu.get(lp.linalg.solve(gpu.put(a), gpu.put(b), assume_a=assume_a, refine=True))
    factorizations = [run.plan for run in runs if run.plan.program.name in ("lu", "cholesky")]
    assert [plan.job.operands[0].dtype.char for plan in factorizations] in (["f"], ["F"])
    assert (abs(b - a @ x) < 8 * np.finfo(float).eps * (abs(a) @ abs(x) + abs(b))).all()


def test_refinement_keeps_its_vectors_on_the_device(fake_gpu):
    import cupy

    a, b = cupy.asarray(create_positive_definite(200)), cupy.asarray(create_random_array((200, 40)))
    fake_gpu.reset()
    lp.linalg.solve(a, b, refine=True)
    assert fake_gpu.uploaded_bytes + fake_gpu.downloaded_bytes < b.nbytes / 2


@pytest.mark.parametrize("name", ["cholesky", "lu", "qr"])
def test_tile_beyond_32_bit_workspaces_is_factored_by_panels(
    gpu, any_acceleration, monkeypatch, name
):
    from lambdapack.kernels.blas.cuda_factors import cholesky, lu, qr

    module = {"cholesky": cholesky, "lu": lu, "qr": qr}[name]
    sizes, solver = [], module.call_cusolver

    def record_size(routine, dtype, *arguments):
        sizes.append(arguments[2].size)
        return solver(routine, dtype, *arguments)

    monkeypatch.setattr(module, "call_cusolver", record_size)
    monkeypatch.setattr(module, "MAX_SOLVER_ELEMENTS", 2000)
    monkeypatch.setattr(module, "WIDE_BLOCK" if name == "qr" else "PANEL_WIDTH", 16)
    a = create_positive_definite(90, "complex128")
    factors = getattr(lp.linalg, name)(gpu.put(a), tile=90)
    factors = (factors, factors.conj().T) if name == "cholesky" else factors
    assert max(sizes) <= 2000
    assert_small_error(np.linalg.multi_dot([gpu.get(factor) for factor in factors]) - a, a)
