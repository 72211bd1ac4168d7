"""Cholesky, triangular solves and products, checked by scaled residuals."""

import itertools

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
from numpy.linalg import LinAlgError

import lambdapack as lp
from lambdapack.plan import planner
from lambdapack.runtime.recording import record_runs

pytestmark = pytest.mark.usefixtures("every_device")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n, tile", [(0, None), (0, 2), (1, None), (23, 5), (23, None), (8, 100)])
def test_cholesky_reads_one_triangle_in_any_layout(dtype, n, tile):
    a = create_positive_definite(n, dtype)
    for lower, order in itertools.product((True, False), "CF"):
        argument = np.array(
            np.where(np.tri(n, dtype=bool) if lower else np.tri(n, dtype=bool).T, a, np.nan),
            order=order,
        )
        factor = lp.linalg.cholesky(argument, lower=lower, tile=tile)
        factor = factor if lower else factor.conj().T
        assert factor.dtype == dtype and not np.triu(factor, 1).any()
        assert_small_error(factor @ factor.conj().T - a, a)


@pytest.mark.parametrize("scale", [1e-170, 1, 1e170])
def test_cholesky_of_an_ill_conditioned_matrix(scheduler, scale):
    b = create_with_condition((40, 40), 1e6)
    a = b @ b.T
    factor = lp.linalg.cholesky(
        da.from_array(a * scale, chunks=(7, 13)), upper=True, tile=9
    ).compute()
    factor /= np.sqrt(scale)
    assert_small_error(factor.T @ factor - a, a)


def test_strided_integer_and_half_precision_inputs():
    a = np.kron(np.diag([9, 4, 1]), np.ones((2, 2), int))[::-2, ::-2]
    for argument, dtype in (
        (a, "float64"),
        (a.tolist(), "float64"),
        (a.astype("float16"), "float32"),
    ):
        np.testing.assert_array_equal(
            lp.linalg.cholesky(argument, tile=2), np.diag([1, 2, 3]).astype(dtype), strict=True
        )


@pytest.mark.parametrize("tile", [None, 1, 4])
def test_errors_give_indices_in_the_whole_matrix(scheduler, tile):
    a = np.eye(9)
    a[6, 6] = 0
    with pytest.raises(LinAlgError, match="order 7 "):
        lp.linalg.cholesky(a, tile=tile)
    for value, (i, j), convert in zip(
        [np.nan, np.inf, -np.inf], [(8, 0), (3, 3), (5, 4)], [np.asarray, da.from_array, np.asarray]
    ):
        a = np.eye(9)
        a[i, j], a[0, 8] = value, np.nan
        with pytest.raises(ValueError, match=rf"a\[{i}, {j}\] is {value}") as error_info:
            lp.linalg.cholesky(convert(a), tile=tile)
        assert not isinstance(error_info.value, LinAlgError)
        with pytest.raises(ValueError, match=rf"a\[{j}, {i}\]"):
            lp.linalg.cholesky(convert(a.T), upper=True, tile=tile)


def test_bad_arguments_are_named():
    with pytest.raises(LinAlgError, match=r"square matrix, but has shape \(2, 3\)"):
        lp.linalg.cholesky(np.ones((2, 3)))
    with pytest.raises(ValueError, match=r"shape \(2, 2, 2\)"):
        lp.linalg.cholesky(np.ones((2, 2, 2)))
    with pytest.raises(ValueError, match=r"\(2, 3\) and \(2, 3\)"):
        lp.linalg.matmul(np.ones((2, 3)), np.ones((2, 3)))
    with pytest.raises(TypeError, match="lower"):
        lp.linalg.solve_triangular(np.eye(2), np.ones(2))
    with pytest.raises(TypeError, match="'tiles'"):
        lp.linalg.cholesky(np.eye(2), tiles=2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("columns", [(), (0,), (7,)])
def test_solve_triangular(dtype, columns):
    a, b = (
        create_random_array((11, 11), dtype) / 4 + 2 * np.eye(11, dtype=dtype),
        create_random_array((11, *columns), dtype),
    )
    for lower, trans, unit in itertools.product((True, False), "NTC", (True, False)):
        t = np.tril(a) if lower else np.triu(a)
        if unit:
            np.fill_diagonal(t, 1)
        t = {"N": t, "T": t.T, "C": t.conj().T}[trans]
        x = lp.linalg.solve_triangular(a, b, trans, lower=lower, unit_diagonal=unit, tile=4)
        assert x.shape == b.shape and x.dtype == dtype
        assert_small_error(t @ x - b, t, x)


def test_singular_and_nonfinite_triangles():
    a, b = np.tril(np.ones((6, 6))), np.zeros(6)
    for i, j, value in (5, 0, np.nan), (4, 4, np.inf):
        nonfinite = a.copy()
        nonfinite[i, j] = value
        with pytest.raises(ValueError, match=rf"a\[{i}, {j}\]"):
            lp.linalg.solve_triangular(nonfinite, b, lower=True, tile=2)
    with pytest.raises(ValueError, match=r"b\[3\] is nan"):
        lp.linalg.solve_triangular(a, np.where(np.arange(6) == 3, np.nan, b), lower=True, tile=2)
    a[3, 3] = 0
    with pytest.raises(LinAlgError, match="row 3"):
        lp.linalg.solve_triangular(a, b, lower=True, tile=2)


@pytest.mark.parametrize("lower", [True, False])
def test_cho_factor_and_cho_solve_interoperate_with_scipy(scheduler, lower):
    a, b = create_positive_definite(13, "complex128"), create_random_array((13, 2))
    actual, expected = lp.linalg.cho_factor(a, lower, tile=5), scipy.linalg.cho_factor(a, lower)
    for x in lp.linalg.cho_solve(expected, b, tile=4), scipy.linalg.cho_solve(actual, b):
        assert_small_error(a @ x - b, a, x)


@pytest.mark.parametrize("tile", [None, 4, (2, 5)])
@pytest.mark.parametrize("convert", [np.asarray, da.from_array])
def test_matmul_of_every_shape(tile, convert):
    for left, right in [
        ((9, 6), (6, 11)),
        ((6,), (6, 5)),
        ((5, 6), (6,)),
        ((6,), (6,)),
        ((3, 0), (0, 4)),
        ((0, 3), (3, 2)),
    ]:
        a, b = create_random_array(left, "complex64"), create_random_array(right, "float64", 1)
        product = lp.linalg.matmul(convert(a), convert(b), tile=tile)
        assert product.shape == (a @ b).shape and product.dtype == "complex128"
        assert_small_error(np.asarray(product) - a @ b, b, a)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(30, 7), (3, 11), (0, 3)])
def test_gram_is_exactly_hermitian(scheduler, dtype, shape):
    x = create_random_array(shape, dtype)
    gram = lp.linalg.gram(x, tile=4)
    np.testing.assert_array_equal(gram, gram.conj().T)
    assert_small_error(gram - x.conj().T @ x, x, x)


@pytest.mark.parametrize(
    "shapes", [[(9, 8), (8,)], [(9,), (9, 8)], [(2, 9), (9, 8)], [(9, 8), (8, 2)], [(9,), (9,)]]
)
@pytest.mark.parametrize("chunked", [0, 1])
def test_a_product_with_a_few_vectors_keeps_the_chunks(shapes, chunked, monkeypatch):
    monkeypatch.setattr(planner, "CHUNK_BYTES", range(2**20))
    operands = [create_random_array(shape, "complex128") for shape in shapes]
    expected = operands[0] @ operands[1]
    operands[chunked] = da.from_array(operands[chunked], chunks=4)
    with dask.config.set({"lambdapack.task-seconds": 0}), record_runs() as runs:
        product = lp.linalg.matmul(*operands)
    assert product.shape == expected.shape
    assert abs(product - expected).max().compute() < 1e-13
    if shapes[chunked] == (9, 8):
        assert runs[0].plan.tiles[0] == (4, 4)


@pytest.mark.parametrize(
    ("columns", "chunks", "threads", "keeps_chunks"),
    [
        (8, (1000, 1000), 4, True),
        (8, (500, 6000), 4, True),
        (4000, (100, 1000), 4, False),  # Re-tiling is cheap relative to the product.
        (8, (3000, 6000), 4, False),  # Two chunks would leave threads idle.
    ],
)
def test_a_light_program_is_planned_on_its_chunks(columns, chunks, threads, keeps_chunks):
    a = da.zeros((6000, 6000), chunks=chunks)
    plan = lp.algorithms.matmul.plan(a, (6000, columns), threads=threads, device="cpu")
    assert (plan.tiles[0] == chunks) == keeps_chunks


def test_the_transpose_of_a_file_is_read_from_the_file(tmp_path):
    x, y = create_random_array((9, 5), "complex128"), create_random_array((9, 7))
    np.save(tmp_path / "x.npy", x)
    lazy, chunked = lp.open(tmp_path / "x.npy"), da.from_array(y, chunks=((2, 7), (3, 4)))
    with record_runs() as runs:
        assert_small_error(lp.linalg.matmul(lazy.T, chunked, tile=4).compute() - x.T @ y, x, y)
    assert runs[0].plan.job.operands[0].kind == "files"
    product = lp.linalg.matmul((2 * chunked).T, lazy.conj().T.T, tile=4)
    assert_small_error(product.compute() - 2 * y.T @ x.conj(), x, y)


def test_a_chunkwise_transpose_is_not_a_matrix_transpose():
    a = np.arange(36.0).reshape(6, 6)
    x = da.from_array(a, chunks=3).map_blocks(np.transpose, axes=(1, 0))
    np.testing.assert_array_equal(lp.linalg.matmul(x, a, tile=3).compute(), x.compute() @ a)
