"""Recognised expressions call the tuned kernels, and keep NumPy's and SciPy's results."""

from collections import Counter

import numpy as np
import pytest
from language_cases import assert_matches_sequential, define_program
from matrices import create_random_array

import lambdapack as lp
from lambdapack.kernels import blas

CHOLESKY = """
n = A.grid[0]
L = lp.zeros_like(A)
for k in range(n):
    L[k, k] = np.linalg.cholesky(A[k, k])
    for i in range(k + 1, n):
        L[i, k] = sl.solve_triangular(L[k, k], A[i, k].T, lower=True).T
        for j in range(k + 1, i + 1):
            A[i, j] -= L[i, k] @ L[j, k].T
return L"""
PRODUCT = """
C = lp.zeros(A.rows, B.cols)
for i, j, k in itertools.product(range(A.grid[0]), range(B.grid[1]), range(A.grid[1])):
    C[i, j] += A[i, k] @ B[k, j]
return C"""


@pytest.fixture
def blas_calls(monkeypatch):
    """Counts the calls of each BLAS routine."""
    counts = Counter()

    def count_calls(name, routine):
        return lambda *args, **kwargs: counts.update([name]) or routine(*args, **kwargs)

    for name in "gemm", "geqrt", "potrf", "syrk", "trsm":
        monkeypatch.setattr(blas, name, count_calls(name, getattr(blas, name)))
    return counts


def create_definite_matrix(size, dtype):
    x = create_random_array((size, size), dtype)
    return x @ x.conj().T + size * np.eye(size, dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize(
    "body, shipped", [(CHOLESKY, "cholesky"), (PRODUCT, "matmul")], ids=["cholesky", "matmul"]
)
def test_numpy_syntax_makes_the_calls_of_the_shipped_program(blas_calls, body, shipped, dtype):
    inputs = [create_definite_matrix(11, dtype)] * (1 + (shipped == "matmul"))
    body = body.replace(".T", ".conj().T") if dtype == "complex128" else body
    actual = define_program(body, "A, B"[: 3 * len(inputs)].strip(", "))(*inputs, tile=3)
    calls, _ = Counter(blas_calls), blas_calls.clear()
    expected = getattr(lp.algorithms, shipped)(*inputs, tile=3)
    assert calls == blas_calls and actual.dtype == dtype
    assert np.abs(actual - expected).max() <= 10 * np.finfo(dtype).eps * np.abs(expected).max()


@pytest.mark.parametrize(
    "old, new",
    [
        ("return L", "return L, A"),
        ("return L", "return L, A[1, 1].sum()"),
        ("cholesky(A[k, k])", "cholesky(A[k, k], upper=True).T"),
        ("np.linalg.cholesky(A[k, k])", "sl.cholesky(A[k, k])"),
        ("    for i in", "    L[k, k] += sl.cholesky(A[k, k]) / 100\n    for i in"),
    ],
)
def test_a_symmetric_update_writes_every_triangle_that_is_read(old, new):
    a = create_definite_matrix(9, "float64") + 50 * np.eye(9)
    assert_matches_sequential(define_program(CHOLESKY.replace(old, new)), a, tile=3, epsilons=50)


FORMS = {
    "gemm": [
        "A[0, 0] += A[0, 1] @ A[1, 0].T",
        "A[0, 0] -= 2 * A[0, 1].conj().T @ A[0, 0]",
        "A[0, 0] = -A[0, 1] @ A[1, 1].T.conj() * scale + 0.5 * A[1, 0]",
        "A[0, 0] = np.matmul(A[0, 1], A[0, 1].T) - A[0, 0]",
        "A[0, 0] = A[0, 1].dot(np.transpose(A[1, 1]))",
        "t = A[0, 0]\nt += scale * (t @ t)\nA[0, 0] = t",
    ],
    "potrf": [
        "A[0, 0] = np.linalg.cholesky(A[0, 0])",
        "A[0, 0] = np.linalg.cholesky(A[0, 0], upper=True)",
        "A[0, 0] = sl.cholesky(A[0, 0])",
        "A[0, 0] = 2 * sl.cholesky(A[0, 0].T, lower=scale > 0)",
    ],
    "trsm": [
        "A[0, 0] = sl.solve_triangular(A[1, 1], A[0, 0])",
        "A[0, 0] = sl.solve_triangular(A[1, 1].T, A[0, 1], 'T', True)",
        "A[0, 0] = sl.solve_triangular(A[1, 1].conj().T, A[0, 1], unit_diagonal=True)",
        "A[0, 0] = sl.solve_triangular(A[1, 1], A[0, 1].T, trans=1, lower=True).T",
        "A[0, 0] = sl.solve_triangular(A[1, 1], A[0, 1].conj().T, trans='C').conj().T",
        "A[0, 0] = sl.solve_triangular(A[1, 1], A[0, 1].T, trans=2).T",
        "A[0, 0] = sl.solve_triangular(b=A[0, 1].T - 1, a=A[1, 1])",
    ],
    "geqrt": [
        "A[0, 0], A[0, 1] = np.linalg.qr(A[1, 0])",
        "A[0, 0] = np.linalg.qr(np.vstack(A[:, 0]), mode='r')",
        "A[0, 0] = np.linalg.qr(np.hstack(A[0, :])).R[:, 2:5]",
        "A[0, 0], A[0, 1] = sl.qr(A[1, 0], mode='economic')",
    ],
}


@pytest.mark.parametrize("routine, body", [(key, body) for key in FORMS for body in FORMS[key]])
def test_tuned_forms_keep_the_library_result(blas_calls, device, routine, body):
    subject = define_program(body + "\nreturn A", "A, scale")
    for dtype in "float32", "complex128":
        # It is not Hermitian, so that each triangle gives its own result.
        a = create_random_array((6, 6), dtype) + 6 * np.eye(6, dtype=dtype)
        blas_calls.clear()
        assert_matches_sequential(
            subject, a, 1.5, tile=3, epsilons=50, options={"device": device.name}
        )
        assert blas_calls[routine]


@pytest.mark.parametrize(
    "body, a, b",
    [
        ("A[0, 0] += B[0, 0] @ B[0, 0].T", np.ones((2, 2), "float32"), np.full((2, 2), 0.1)),
        ("A[0, 0] += B[0, 0] @ B[0, 0]", np.ones((2, 2), int), np.full((2, 2), 2**30 + 1)),
        ("A[0, 0] = B[0, 0] @ B[0, 0].T", np.ones((2, 2), bool), np.ones((2, 2), bool)),
        ("B[0, 0] = B[0, 0] > 0\nA[0, 0] += B[0, 0] @ B[0, 0].T", np.eye(2), np.ones((2, 2))),
        ("A[0, 0] += A[0, 0] @ B[0, 0]", np.eye(2), np.ones((2, 1))),
        ("A[0, 0] = 0 * A[0, 0] + B[0, 0] @ B[0, 0]", np.full((2, 2), np.nan), np.eye(2)),
        ("A[0, 0] = np.float64(2) * A[0, 0] @ B[0, 0]", np.eye(2, dtype="f"), np.eye(2, dtype="f")),
        ("A[0, 0] = 1j * A[0, 0] @ B[0, 0]", np.eye(2), np.ones((2, 2))),
        ("A[0, 0] = A[0, 0].conj() @ B[0, 0]", np.eye(2) * 1j, np.eye(2) * 1j),
        ("A[0, 0] = np.linalg.cholesky(B[0, 0])", np.eye(2, dtype=int), 4 * np.eye(2, dtype=int)),
        ("A[0, 0] = np.linalg.cholesky(A[0, 0])", np.diag([1, np.nan]), np.eye(2)),
    ],
)
def test_types_and_shapes_that_blas_would_change_follow_numpy(body, a, b):
    assert_matches_sequential(define_program(body + "\nreturn A", "A, B: lp.Tiles"), a, b)


@pytest.mark.parametrize(
    "expression, diagonal, error",
    [
        ("np.linalg.cholesky(A[0, 0])", -1, np.linalg.LinAlgError),
        ("sl.cholesky(A[0, 0])", np.inf, ValueError),
        ("sl.solve_triangular(A[0, 0], A[0, 0])", 0, np.linalg.LinAlgError),
        ("sl.solve_triangular(A[0, 0], A[0, 0])", np.nan, ValueError),
        ("np.linalg.inv(A[0, 0])", 0, np.linalg.LinAlgError),
    ],
)
def test_library_errors_are_kept(device, expression, diagonal, error):
    subject, a = define_program(f"A[0, 0] = {expression}\nreturn A"), np.diag([1.0, diagonal])
    for run in subject.sequential, lambda a, tile: subject(a, tile=tile, device=device.name):
        with pytest.raises(ValueError) as caught:
            run(a, tile=2)
        assert type(caught.value) is error


@pytest.mark.parametrize(
    "expression, shape, flops",
    [
        ("np.tanh(A[0, 0] @ A[0, 1].T) + 1", (6, 6), 2 * 6 * 6 * 4 + 2 * 36),
        ("A[0, 0][1:3].sum(axis=0)", (4,), 8),
        ("np.linalg.solve(A[0, 0].T @ A[0, 0], A[0, 1].T)", (4, 6), 192 + 2 * 4 * (24 + 16 / 3)),
        ("lp.kernels.multiply(A[0, 0].T, A[0, 1])", (4, 4), 192),
    ],
)
def test_generated_kernels_derive_their_shapes_and_flops(expression, shape, flops):
    (statement,) = define_program(f"return {expression}").ir.statements
    shapes = [(6, 4)] * len(statement.arguments)
    assert statement.kernel.shapes(*shapes) == shape
    assert statement.kernel.flops(*shapes) == pytest.approx(flops)


def test_an_unknown_function_declares_nothing_and_is_not_called_to_plan():
    calls = []
    subject = define_program("A[0, 0] = g(A[0, 0]) + g(1)\nreturn A", g=calls.append)
    assert subject.plan((8, 8), tile=2).tiles and not calls
    assert subject.ir.statements[0].kernel.flops is None
