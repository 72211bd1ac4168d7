"""Run by `test_runtime_query_planning.py`, since the setting must precede the import of Dask."""

import dask
import dask.array as da
import numpy as np
import pytest
from matrices import create_positive_definite, create_random_array

import lambdapack as lp

SQUARE, TALL, VECTOR = (
    create_positive_definite(12),
    create_random_array((12, 5)),
    create_random_array((12,)),
)
CALLS = [
    *((name, [SQUARE], {}) for name in ("cholesky", "cho_factor", "det", "slogdet", "inv", "lu")),
    *((name, [SQUARE], {}) for name in ("lu_factor", "eigh", "eigvalsh", "cond")),
    *((name, [TALL], {}) for name in ("qr", "gram", "norm", "svd", "svdvals", "pinv", "polar")),
    *((name, [SQUARE, VECTOR], {}) for name in ("solve", "matmul")),
    ("solve_triangular", [SQUARE, VECTOR], {"lower": True}),
    ("matrix_rank", [TALL], {}),
    ("matmul", [VECTOR, SQUARE], {}),
    ("lstsq", [TALL, VECTOR], {}),
    ("lstsq", [TALL.T, VECTOR[:5]], {}),
    ("norm", [TALL], {"axis": 0}),
    ("norm", [TALL], {"ord": 2}),
    ("svd", [SQUARE], {"k": 2}),
    ("eigh", [SQUARE], {"k": 2}),
    ("solve", [SQUARE, TALL], {"assume_a": "pos"}),
    ("qr", [TALL], {"mode": "complete"}),
]


def assert_matches(results, expected):
    if not isinstance(results, tuple):
        results, expected = (results,), (expected,)
    for result, value in zip(results, expected, strict=True):
        assert not dask.is_dask_collection(result) or isinstance(result, da.Array)
        np.testing.assert_allclose(*dask.compute(result), value, atol=1e-6)


def test_setting_is_enabled():
    assert hasattr(da.ones(1), "expr")


@pytest.mark.parametrize("tile", [None, 6])
@pytest.mark.parametrize(("name", "arrays", "keywords"), CALLS, ids=[call[0] for call in CALLS])
def test_routine(name, arrays, keywords, tile):
    routine, lazy = getattr(lp.linalg, name), [da.from_array(a, chunks=5) + 0 for a in arrays]
    assert_matches(routine(*lazy, tile=tile, **keywords), routine(*arrays, tile=tile, **keywords))


@pytest.mark.parametrize("subscripts", ["ij,jk->ki", "ij,jk->", "ii,ik->k", "ij,jk->i"])
def test_einsum(subscripts):
    result = lp.linalg.einsum(subscripts, da.from_array(SQUARE), da.from_array(TALL), tile=4)
    assert_matches(result, np.einsum(subscripts, SQUARE, TALL))


def test_results_combine_with_the_users_arrays(scheduler):
    a, expected = da.from_array(SQUARE, chunks=4).persist(), np.linalg.cholesky(SQUARE)
    factor = lp.algorithms.cholesky(a, tile=4)
    assert_matches((factor.T + a).sum(axis=0), (expected.T + SQUARE).sum(axis=0))
    assert_matches(lp.linalg.matmul(factor.persist(), factor.T, tile=4), SQUARE)
    assert_matches(lp.linalg.cho_solve((factor, True), a[:, 0]), np.eye(12)[0])


@pytest.mark.parametrize("suffix", ["zarr", "npy", "csv"])
def test_files(scheduler, suffix, tmp_path):
    assert_matches(
        lp.save(da.from_array(SQUARE, chunks=5) * 4, tmp_path / f"a.{suffix}"), 4 * SQUARE
    )
    options = {"tile": 4, "out": tmp_path / f"l.{suffix}", "checkpoint": tmp_path / "checkpoint"}
    factor = lp.linalg.cholesky(lp.open(tmp_path / f"a.{suffix}") / 4, **options)
    assert_matches(factor, np.linalg.cholesky(SQUARE))


def test_out_of_core_function_input():
    with dask.config.set({"lambdapack.memory": "1MB"}):
        factor = lp.linalg.cholesky(
            lp.from_function(lambda i, j: 4 * np.eye(600)[i, j], (600, 600))
        )
    assert_matches(factor.sum(), 1200)


def test_nonfinite_input_is_reported():
    with pytest.raises((ValueError, np.linalg.LinAlgError), match=r"NaN|nan"):
        lp.linalg.cholesky(da.from_array(SQUARE, chunks=5) * np.nan, tile=4)
