"""Products on int8 tensor cores, against extended precision."""

import itertools
import math

import dask
import numpy as np
import pytest
import scipy.linalg
from matrices import assert_small_error

import lambdapack as lp
from lambdapack.kernels import blas, householder
from lambdapack.kernels.blas.ozaki import moduli
from lambdapack.kernels.blas.policy import override_policy
from lambdapack.kernels.pivoting import compute_row_order
from lambdapack.transforms import DEFAULT_RECIPE, EmulateProducts

DTYPES = ["float64", "complex128", "float32", "complex64"]


@pytest.fixture
def modulus_counts(gpu, monkeypatch):
    """Forces emulation, and records the number of moduli of each emulated block."""
    from lambdapack.kernels.blas.ozaki import contraction

    counts, multiply_planes = [], contraction.multiply_planes

    def record_call(products, left, right):
        counts.extend([len(products)] * (left.dtype == "int8"))
        multiply_planes(products, left, right)

    monkeypatch.setattr(contraction, "multiply_planes", record_call)
    with override_policy(is_accelerated=True, is_forced=True, workspace_bytes=2**28):
        yield counts


def create_normal(shape, dtype="float64", seed=0):
    parts = np.random.default_rng(seed).standard_normal((2, *shape))
    return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


def extend_precision(a):
    return a.astype(np.clongdouble if a.dtype.kind == "c" else np.longdouble)


def measure_error(product, a, b):
    """The largest error over its entry of |a||b|, in unit roundoffs."""
    a, b = extend_precision(a), extend_precision(b)
    errors = abs(product - a @ b)
    bounds = abs(a) @ abs(b) * np.finfo(product.dtype).epsneg
    assert not errors[bounds == 0].any()
    return float((errors[bounds > 0] / bounds[bounds > 0]).max())


def multiply(gpu, a, b):
    c = gpu.xp.empty((len(a), b.shape[1]), a.dtype)
    blas.gemm(c, gpu.put(a), gpu.put(b), beta=0)
    return gpu.get(c)


def apply_trans(a, trans):
    return {"N": a, "T": a.T, "C": a.conj().T}[trans]


def test_moduli_are_coprime_and_sums_fit_int32():
    assert all(math.gcd(*pair) == 1 for pair in itertools.combinations(moduli.MODULI, 2))
    assert max(moduli.MODULI) <= 256 and moduli.MAX_INNER_SIZE * 128**2 < 2**31
    assert moduli.get_count_range(np.dtype(float))[-1] == len(moduli.MODULI)


@pytest.mark.parametrize("dtype", DTYPES)
def test_gemm_in_every_layout(gpu, modulus_counts, dtype):
    scalars = (0.5 - 2j, 1 + 1j) if dtype.startswith("complex") else (-2, 0.5)
    c = create_normal((37, 21), dtype)
    for trans_a, trans_b, orders in itertools.product("NTC", "NTC", ["CCC", "FCF", "CFC", "FFF"]):
        a, b = create_normal((37, 131), dtype, 1), create_normal((131, 21), dtype, 2)
        stored = c, apply_trans(a, trans_a), apply_trans(b, trans_b)
        tiles = [gpu.put(np.array(x, order=order)) for x, order in zip(stored, orders)]
        modulus_counts.clear()
        blas.gemm(*tiles, alpha=scalars[0], beta=scalars[1], trans_a=trans_a, trans_b=trans_b)
        assert modulus_counts
        factors = np.hstack([scalars[0] * a, c]), np.vstack([b, scalars[1] * np.eye(21)])
        assert measure_error(gpu.get(tiles[0]), *factors) < 4


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("lower", [True, False])
def test_syrk_in_small_blocks_writes_one_triangle(gpu, modulus_counts, dtype, lower):
    a, c = create_normal((75, 600), dtype), create_normal((75, 75), dtype, 1)
    written = np.tri(75, dtype=bool) if lower else np.tri(75, dtype=bool).T
    expected = extend_precision(c) - extend_precision(a) @ a.conj().T
    np.fill_diagonal(expected, expected.diagonal().real)
    for trans, order in itertools.product("NC", "CF"):
        target = gpu.put(np.array(c, order=order))
        modulus_counts.clear()
        with override_policy(workspace_bytes=1.5e6):
            blas.syrk(target, gpu.put(apply_trans(a, trans)), alpha=-1, trans=trans, lower=lower)
        result = gpu.get(target)
        assert len(modulus_counts) > 4
        np.testing.assert_array_equal(result[~written], c[~written])
        assert (abs(result - expected) < 4 * 2.0**-53 * (abs(a) @ abs(a).T))[written].all()


DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "uniform": lambda rng, shape: rng.random(shape),
    "constant": lambda rng, shape: np.full(shape, 0.1),
    "log-normal 1": lambda rng, shape: rng.lognormal(0, 1, shape) * rng.standard_normal(shape),
    "log-normal 3": lambda rng, shape: rng.lognormal(0, 3, shape) * rng.standard_normal(shape),
    "log-normal 12": lambda rng, shape: rng.lognormal(0, 12, shape) * rng.standard_normal(shape),
    "Cauchy": lambda rng, shape: rng.standard_cauchy(shape),
    "scaled rows": lambda rng, s: rng.standard_normal(s) * 10 ** rng.uniform(-90, 90, (s[0], 1)),
    "graded": lambda rng, shape: rng.standard_normal(shape) * np.logspace(0, -30, shape[1]),
    "sparse": lambda rng, shape: rng.standard_normal(shape) * (rng.random(shape) < 0.02),
    "zero rows": lambda rng, s: rng.standard_normal(s) * (rng.random((s[0], 1)) < 0.5),
    "outliers": lambda rng, s: rng.standard_normal(s) + 1e14 * np.eye(*s),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_error_is_within_ten_times_that_of_blas(gpu, modulus_counts, name):
    rng = np.random.default_rng(0)
    a, b = DISTRIBUTIONS[name](rng, (150, 700)), DISTRIBUTIONS[name](rng, (140, 700)).T
    emulated = multiply(gpu, a, b)
    with override_policy(workspace_bytes=0):
        native = multiply(gpu, a, b)
    assert measure_error(emulated, a, b) <= 10 * measure_error(native, a, b)
    if name in ("normal", "uniform", "constant", "scaled rows", "zero rows"):
        assert set(modulus_counts) == {14}
    elif name in ("log-normal 3", "Cauchy"):
        assert min(modulus_counts) > 14
    elif name in ("log-normal 12", "sparse", "outliers"):
        assert not modulus_counts


def test_inner_scaling_that_cancels_is_not_emulated(gpu, modulus_counts):
    scales = np.logspace(-20, 20, 300)
    a, b = create_normal((40, 300)) * scales, create_normal((300, 40), seed=1) / scales[:, None]
    assert measure_error(multiply(gpu, a, b), a, b) < 10
    assert not modulus_counts


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e200, 1e-200, 5e-320])
def test_nonfinite_and_extreme_rows_go_to_blas(gpu, modulus_counts, value):
    a, b = create_normal((20, 64)), create_normal((64, 20), seed=1)
    a[7] *= value
    emulated = multiply(gpu, a, b)
    assert not modulus_counts
    with override_policy(workspace_bytes=0):
        np.testing.assert_array_equal(emulated, multiply(gpu, a, b))


@pytest.mark.parametrize(("dtype", "limit"), [("float64", 2**22), ("float32", 2**7)])
def test_integer_products_are_exact(gpu, modulus_counts, dtype, limit):
    a, b = np.random.default_rng(0).integers(-limit, limit, (2, 200, 200))
    b[:, 0], a[0] = 1, np.resize([3, -3], 200)
    product = multiply(gpu, a.astype(dtype), b.astype(dtype))
    assert modulus_counts
    np.testing.assert_array_equal(product, a @ b)


def test_longest_sums_do_not_overflow(gpu, modulus_counts):
    a = np.full((2, 2**17 + 300), -1.0)
    with override_policy(workspace_bytes=2**30):
        np.testing.assert_array_equal(multiply(gpu, a, a.T.copy()), a.shape[1])
    assert len(modulus_counts) == 2


@pytest.fixture
def narrow_panels(gpu, monkeypatch):
    from lambdapack.kernels.blas.cuda_factors import cholesky, lu

    for module in cholesky, lu:
        monkeypatch.setattr(module, "PANEL_WIDTH", 32)


def create_definite(order, dtype):
    """Ill-conditioned, and with rows of very different scales."""
    x = create_normal((order, order), dtype) * np.logspace(0, -1, order, dtype="float32")
    x *= np.logspace(-6, 6, order, dtype="float32")[:, None]
    return x @ x.conj().T + np.diag(1e-3 * np.linalg.norm(x, axis=1) ** 2)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_cholesky_is_accurate_in_every_entry(
    gpu, modulus_counts, narrow_panels, dtype, lower, order
):
    a = create_definite(203, dtype)
    tile = gpu.put(np.array(a, order=order))
    assert blas.potrf(tile, lower=lower) == 0 and len(modulus_counts) >= 6
    result, a = (gpu.get(tile), a) if lower else (gpu.get(tile).T, a.T)
    np.testing.assert_array_equal(np.triu(result, 1), np.triu(a, 1))
    factor, mirrored = np.tril(result), np.tril(a) + np.tril(a, -1).conj().T
    assert measure_error(mirrored, factor, factor.conj().T) < 12


def test_cholesky_keeps_the_digits_of_decaying_entries(gpu, modulus_counts, narrow_panels):
    points = np.arange(200)
    a = 1 / np.cosh(0.5 * (points - points[:, None]))
    factor = gpu.get(lp.kernels.potrf(gpu.put(a)))
    assert measure_error(a, factor, factor.T) < 12


@pytest.mark.parametrize("value", [-1, np.nan])
def test_cholesky_reports_the_first_failing_minor(gpu, modulus_counts, narrow_panels, value):
    a = create_definite(203, "float64")
    a[150, 150] = a[190, 190] = value
    with pytest.raises(np.linalg.LinAlgError, match="order 151 "):
        lp.kernels.potrf(gpu.put(a))


@pytest.mark.parametrize("shape", [(203, 203), (300, 130), (130, 300)])
@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_lu_has_lapacks_pivots(gpu, modulus_counts, narrow_panels, dtype, shape):
    a = create_normal(shape, dtype) * np.logspace(-9, 9, shape[1], dtype="float32")
    tile = gpu.put(np.array(a, order="CF"[shape[0] < shape[1]]))
    pivots, status = map(gpu.get, blas.getrf(tile))
    assert status == 0 and len(modulus_counts) >= 6
    np.testing.assert_array_equal(pivots, scipy.linalg.lu_factor(a)[1])
    both, rank = gpu.get(tile), min(shape)
    lower = np.tril(both[:, :rank], -1) + np.eye(len(a), rank)
    assert measure_error(a[compute_row_order(pivots, len(a))], lower, np.triu(both[:rank])) < 12


def test_lu_reports_the_first_zero_pivot(gpu, modulus_counts, narrow_panels):
    a = create_normal((203, 203))
    a[:, [140, 180]] = 0
    assert blas.getrf(gpu.put(a))[1] == 141


@pytest.mark.parametrize("side", ["left", "right"])
def test_triangular_solve_is_split_into_products(gpu, modulus_counts, side):
    a = np.tril(create_normal((400, 400))) + 50 * np.eye(400)
    b = create_normal((400, 400), seed=1)
    x = gpu.get(lp.kernels.trsm(gpu.put(a), gpu.put(b), side=side))
    assert modulus_counts
    assert measure_error(b, *((a, x) if side == "left" else (x, a))) < 12


@pytest.mark.parametrize(
    ("shape", "block_size", "dtype"),
    [
        ((400, 211), 256, "float64"),
        ((140, 140), 256, "float32"),
        ((700, 70), 512, "float64"),
    ],
)
def test_panel_kernel_has_lapacks_pivots(gpu, monkeypatch, shape, block_size, dtype):
    from lambdapack.kernels.blas.cuda_factors import lu_panel

    monkeypatch.setattr(lu_panel, "SUBPANEL_WIDTH", 128)
    a = create_normal(shape, dtype)
    a[:, 0], a[:, 5] = np.sign(a[:, 0]), 0  # ties, and a zero pivot
    surrounded, pivots = gpu.put(np.pad(a, 3)), gpu.xp.empty(shape[1], "int32")
    lu_panel.factor_panel(surrounded[3:-3, 3:-3], pivots, block_size)
    both, pivots = gpu.get(surrounded)[3:-3, 3:-3], gpu.get(pivots)
    np.testing.assert_array_equal(gpu.get(surrounded), np.pad(both, 3))
    np.testing.assert_array_equal(pivots, blas.getrf(a.copy())[0])
    lower = np.tril(both, -1) + np.eye(*shape)
    assert (
        measure_error(a[compute_row_order(pivots, len(a))], lower, np.triu(both[: shape[1]])) < 12
    )


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("shape", [(230, 200), (150, 260)])
def test_qr_applies_wide_blocks(gpu, modulus_counts, monkeypatch, dtype, shape):
    from lambdapack.kernels.blas.cuda_factors import qr

    monkeypatch.setattr(qr, "WIDE_BLOCK", 48)
    monkeypatch.setattr(householder, "BLOCK_SIZE", 16)
    a = create_normal(shape, dtype)
    v, t, r = householder.factor_panel(gpu.put(a), 0, 0, shape[1])
    factor_count = len(modulus_counts)
    q = gpu.get(householder.form_explicit_q(v, t, min(shape)))
    assert 0 < factor_count < len(modulus_counts)
    assert_small_error(q @ gpu.get(r) - a, a)
    assert_small_error(q.conj().T @ q - np.eye(min(shape)), q)


@pytest.mark.parametrize("program", ["matmul", "gram", "cholesky"])
def test_recipe_step_emulates_within_the_cap(fake_gpu, program):
    a = create_definite(300, "float64") if program == "cholesky" else create_normal((300, 300))
    program, inputs = getattr(lp.algorithms, program), [a] * (1 + (program == "matmul"))
    options = {"tile": 150, "recipe": [EmulateProducts(), *DEFAULT_RECIPE.steps]}
    cap = 12 * a.nbytes
    fake_gpu.capacity = fake_gpu.used + cap
    with dask.config.set({"lambdapack.device-memory": cap, "num_workers": 1}):
        plan = program.plan(*inputs, device="cuda", **options)
        result = program(*inputs, device="cuda", **options)
    assert fake_gpu.tensor_core_products
    assert plan.device_tile_bytes < plan.device_bytes <= cap
    assert_small_error(result - program(*inputs, **options), result)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_cost_model_follows_the_devices_rates(fake_gpu, monkeypatch, is_enabled):
    from lambdapack.kernels.blas.cuda import rates as cuda_rates

    a = create_normal((400, 400))
    with dask.config.set({"lambdapack.gpu-acceleration": is_enabled}):
        lp.linalg.matmul(a, a, device="cuda")
        assert not fake_gpu.tensor_core_products
        slow_in_double = cuda_rates.get_device_rates()._replace(float64=1e11)
        monkeypatch.setitem(cuda_rates._measured_rates, 0, slow_in_double)
        flop_rate = lp.algorithms.matmul.plan(a, a, device="cuda").machine.flop_rate
        assert (flop_rate <= 1e11) == is_enabled
        assert_small_error(lp.linalg.matmul(a, a, device="cuda") - a @ a, a, a)
        assert bool(fake_gpu.tensor_core_products) == is_enabled
