"""Single-precision inputs whose sums or condition numbers exceed that precision."""

import dask.array as da
import numpy as np
import pytest
from matrices import create_random_array, create_with_condition

import lambdapack as lp
from lambdapack.runtime.recording import record_runs

SINGLE_TYPES = ["float32", "complex64"]
EPSILON = np.finfo("float32").eps


def to_double(x):
    return x.astype(np.promote_types(x.dtype, float))


def assert_error_below(actual, expected, epsilons):
    error = np.linalg.norm(np.ravel(np.asarray(actual) - expected), np.inf)
    assert error <= epsilons * EPSILON * np.abs(expected).max()


def create_positive(shape, dtype, seed=0):
    return (create_random_array(shape, dtype, seed) / 64 + 0.7).astype(dtype)


@pytest.mark.parametrize("dtype", SINGLE_TYPES)
@pytest.mark.parametrize(
    "subscripts, shapes",
    [
        ("i->", [(500_001,)]),
        ("i,i->", [(500_001,)] * 2),
        ("ij->", [(200_001, 3)]),
        ("ij->j", [(40_001, 70)]),
        ("ij->i", [(3, 200_001)]),
        ("ij,ij->j", [(200_001, 3)] * 2),
        ("i,ij->j", [(200_001,), (200_001, 3)]),
    ],
)
def test_long_einsum(subscripts, shapes, dtype, device):
    operands = [create_positive(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    actual = lp.linalg.einsum(subscripts, *map(device.put, operands))
    assert actual.dtype == dtype
    if device.name == "cpu" or shapes[0][1:] != (70,):
        assert_error_below(device.get(actual), np.einsum(subscripts, *map(to_double, operands)), 2)


@pytest.mark.parametrize("trans_a", "NTC")
@pytest.mark.parametrize("trans_b", "NTC")
@pytest.mark.parametrize("m, n", [(1, 1), (1, 3), (3, 1)])
def test_gemm_with_a_long_vector(m, n, trans_a, trans_b):
    a, b, c = (
        create_random_array(shape, "complex64") + 2 + 1j for shape in [(m, 3001), (3001, n), (m, n)]
    )
    stored = [{"N": x, "T": x.T, "C": x.conj().T}[t] for x, t in ((a, trans_a), (b, trans_b))]
    actual = lp.kernels.gemm(c, *stored, alpha=2j, beta=-3, trans_a=trans_a, trans_b=trans_b)
    assert_error_below(actual, 2j * to_double(a) @ to_double(b) - 3 * c, 4)


@pytest.mark.parametrize("wrap", [np.asarray, da.from_array])
def test_sums_over_many_tiles(wrap):
    x = np.full(6000, 0.3, "float32")
    ones, total = np.ones_like(x), to_double(x).sum()
    for actual, expected in [
        (lp.linalg.einsum("i->", wrap(x), tile=3), total),
        (lp.linalg.matmul(wrap(x), ones, tile=3), total),
        (lp.linalg.gram(wrap(x[:, None]), tile=3), total * x[0]),
    ]:
        assert actual.dtype == x.dtype
        assert_error_below(actual, expected, 1)


def test_add_of_many_tiles():
    tile = np.full((2, 2), 0.3, "float32")
    actual = lp.kernels.add([tile] * 5000)
    assert actual.dtype == tile.dtype
    assert_error_below(actual, 5000 * to_double(tile), 1)


@pytest.mark.parametrize("dtype", SINGLE_TYPES)
@pytest.mark.parametrize("condition", [1e3, 1e5, 1e6])
@pytest.mark.parametrize("shape, tile", [((600, 12), None), ((30, 12), 8), ((12, 30), None)])
@pytest.mark.parametrize("rcond", [None, 1e-8])
def test_ill_conditioned_lstsq(shape, tile, condition, dtype, rcond):
    a, b = create_with_condition(shape, condition, dtype), create_random_array(shape[:1], dtype, 5)
    x, residuals, rank, values = lp.linalg.lstsq(a, b, rcond, tile=tile)
    assert (rank, x.dtype, residuals.dtype, values.dtype) == (12, a.dtype, *[a.real.dtype] * 2)
    assert_error_below(x, np.linalg.lstsq(to_double(a), to_double(b))[0], 2)


def test_ill_conditioned_lstsq_on_dask_arrays(scheduler, tmp_path):
    a, b = create_with_condition((40, 6), 1e5, "float32"), create_random_array((40,), "float32", 5)
    for _ in range(2):
        x = lp.linalg.lstsq(da.from_array(a, chunks=20), b, tile=20, checkpoint=tmp_path)[0]
        assert x.compute().dtype == a.dtype
        assert_error_below(x, np.linalg.lstsq(to_double(a), to_double(b))[0], 2)


def test_lstsq_solution_that_overflows_single_precision():
    a = create_with_condition((20, 4), 1e5, "float32") * np.float32(1e-10)
    with pytest.raises(np.linalg.LinAlgError, match="overflows"):
        lp.linalg.lstsq(a, create_random_array((20,), "float32", 5) * np.float32(1e30))


@pytest.mark.parametrize("dtype", SINGLE_TYPES)
def test_ill_conditioned_pinv(dtype, device):
    a = create_with_condition((900, 8), 1e5, dtype)
    actual = device.get(lp.linalg.pinv(device.put(a)))
    assert actual.dtype == dtype
    assert_error_below(actual, np.linalg.pinv(to_double(a)), 2)


@pytest.mark.parametrize("dtype", SINGLE_TYPES)
@pytest.mark.parametrize("tile", [None, 50_000])
def test_rank_of_tall_matrices(dtype, tile):
    a = create_with_condition((100_000, 3), 1e5, dtype)
    assert lp.linalg.matrix_rank(a, tile=tile) == 3
    assert lp.linalg.matrix_rank(a[:, :2] @ create_random_array((2, 3), dtype), tile=tile) == 2
    assert lp.linalg.matrix_rank(np.full_like(a, 0.1), tile=tile) == 1


@pytest.mark.parametrize("rows, expected_dtype", [(100, "float64"), (200, "float32")])
def test_small_lstsq_is_factored_once(rows, expected_dtype):
    a, b = create_random_array((rows, 100), "float32"), create_random_array((rows,), "float32", 5)
    with record_runs() as runs:
        x = lp.linalg.lstsq(a, b)[0]
    jobs = [run.plan.job for run in runs if run.plan.program.name == "run_single_tile_svdvals"]
    assert [job.operands[0].dtype for job in jobs] == [expected_dtype]
    assert x.dtype == a.dtype
    assert_error_below(x, np.linalg.lstsq(to_double(a), to_double(b))[0], 30)
