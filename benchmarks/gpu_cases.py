"""For each job of `gpu.py`: its inputs, its peers' calls and a check of its result, on CuPy arrays.

Calls are source text, evaluated with the inputs `a`, `b` and `c` in the peer's own array type.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lambdapack.kernels.device import require_cuda

cupy = require_cuda()


@dataclass(frozen=True)
class Case:
    #: The kinds of the inputs, as `create_input` names them.
    inputs: str
    #: The relative error of a result, given it and the inputs.
    measure_error: Callable[..., float]
    lambdapack: str
    #: With `sl` for `cupyx.scipy.linalg` and `lapack` for `cupyx.lapack`.
    cupy: tuple[str, ...]
    #: With `tl` for `torch.linalg`.
    torch: tuple[str, ...]


def create_input(kind: str, shape: tuple[int, int], dtype: str, seed: int) -> Any:
    """Made on the GPU, since the host would take longer than all the timed runs."""
    rows, real = shape[0], np.finfo(dtype).dtype
    if kind in ("factors", "pivots"):
        from cupyx.scipy.linalg import lu_factor

        return lu_factor(create_input("normal", shape, dtype, 0))[kind == "pivots"]
    generator = cupy.random.default_rng(seed)
    if kind == "matern":  # A covariance of points in the unit square.
        x, y = generator.random((2, rows))
        r = cupy.hypot(x - x[:, None], y - y[:, None])
        r *= -8
        a = cupy.exp(r)
        a *= 1 - r
        a[cupy.diag_indices(rows)] += 100 * np.sqrt(np.finfo(real).eps)
        return a.astype(dtype, copy=False)
    cols = 1 if kind == "vector" else shape[1]
    parts = np.dtype(dtype).itemsize // real.itemsize
    a = generator.standard_normal((rows, cols * parts), dtype=real).view(dtype)
    if kind == "unit":  # Its determinant is in range.
        return cupy.eye(rows, dtype=dtype) + a / rows
    if kind in ("dominant", "definite", "lower"):
        a[cupy.diag_indices(rows)] = rows
    if kind in ("definite", "hermitian"):
        return a + a.conj().T
    return cupy.tril(a) if kind == "lower" else a


def compute_norm(a: Any) -> float:
    return float(cupy.linalg.norm(a))


def apply_factors(factors: list[Any]) -> Any:
    """Their product with a random vector."""
    vector = cupy.asarray(np.random.default_rng(0).standard_normal(factors[-1].shape[1]))
    vector = vector.astype(factors[-1].dtype)
    for factor in reversed(factors):
        vector = factor @ vector
    return vector


def compare_values(actual: Any, expected: Any) -> float:
    return compute_norm(cupy.atleast_1d(actual - expected)) / compute_norm(
        cupy.atleast_1d(expected)
    )


def compare_products(actual: list[Any], expected: list[Any]) -> float:
    return compare_values(apply_factors(actual), apply_factors(expected))


def check_orthonormal(q: Any) -> float:
    return compare_products([q.conj().T, q], [cupy.eye(q.shape[1], dtype=q.dtype)])


def check_solution(x: Any, factors: list[Any], b: Any) -> float:
    """The backward error, with each factor's 2-norm estimated from a random vector."""
    product, norm = x, compute_norm(x)
    for factor in reversed(factors):
        product = factor @ product
        norm *= compute_norm(apply_factors([factor])) / np.sqrt(factor.shape[1])
    return compute_norm(product - b) / norm


def split_factors(both: Any) -> list[Any]:
    lower = cupy.tril(both)
    cupy.fill_diagonal(lower, 1)
    return [lower, cupy.triu(both)]


def compute_row_order(pivots: Any) -> Any:
    order = np.arange(len(pivots))
    for row, pivot in enumerate(pivots.get()):
        order[row], order[pivot] = order[pivot], order[row]
    return cupy.asarray(order)


def check_lu_factor(result: Any, a: Any) -> float:
    expected = apply_factors([a])[compute_row_order(result[1])]
    return compare_values(apply_factors(split_factors(result[0])), expected)


def check_least_squares(x: Any, a: Any, b: Any) -> float:
    residual = b - a @ x
    return compute_norm(a.conj().T @ residual) / (compute_norm(a[:, 0]) * compute_norm(b))


def check_inverse(x: Any, a: Any) -> float:
    vector = apply_factors([cupy.eye(len(a), 1, dtype=a.dtype) + 1])
    return check_solution(x @ vector, [a], vector)


def check_eigenvectors(result: Any, a: Any) -> float:
    values, vectors = result
    return max(compare_products([a, vectors], [vectors * values]), check_orthonormal(vectors))


def check_svd(result: Any, a: Any) -> float:
    u, values, vh = result
    return max(compare_products([u * values, vh], [a]), check_orthonormal(u))


def check_qr(result: Any, a: Any) -> float:
    return max(compare_products(list(result), [a]), check_orthonormal(result[0]))


def check_cholesky(factor: Any, a: Any) -> float:
    return compare_products([factor, factor.conj().T], [a])


def check_spectrum(values: Any, a: Any) -> float:
    return compare_values(compute_norm(values), compute_norm(a))


def check_logarithm(logarithm: Any, a: Any) -> float:
    return abs(float(logarithm) - float(cupy.linalg.slogdet(a)[1]))


def check_condition(value: Any, a: Any) -> float:
    values = cupy.sqrt(cupy.linalg.eigvalsh(a.conj().T @ a))
    return compare_values(float(value), values[-1] / values[0])


def define_case(inputs: str, measure_error: Callable[..., float], call: str, **peers: Any) -> Case:
    """By default, each side makes the same call of its own `linalg` module."""
    calls = {"cupy": f"cupy.linalg.{call}", "torch": f"tl.{call}"} | peers
    return Case(
        inputs,
        measure_error,
        f"lp.linalg.{call}",
        *(tuple(np.atleast_1d(calls[name]).tolist()) for name in ("cupy", "torch")),
    )


#: PyTorch's default driver is the Jacobi method, which is the slowest at these sizes.
_TORCH_VALUES = "tl.svdvals(a, driver='gesvd')"
_CUPY_VALUES = "cupy.linalg.svd(a, compute_uv=False)"

CASES = {
    "matmul": define_case(
        "normal normal", lambda c, a, b: compare_products([c], [a, b]), "matmul(a, b)"
    ),
    "einsum": define_case(
        "normal normal",
        lambda c, a, b: compare_products([c], [a, b.T]),
        "einsum('ij,kj->ik', a, b)",
        cupy="cupy.einsum('ij,kj->ik', a, b)",
        torch="torch.einsum('ij,kj->ik', a, b)",
    ),
    "gram": define_case(
        "normal",
        lambda c, a: compare_products([c], [a.conj().T, a]),
        "gram(a)",
        cupy="a.conj().T @ a",
        torch="a.mH @ a",
    ),
    "cholesky": define_case("definite", check_cholesky, "cholesky(a)"),
    "cholesky, Matérn": define_case("matern", check_cholesky, "cholesky(a)"),
    "cho_factor": define_case(
        "definite",
        lambda u, a: check_cholesky(u.conj().T, a),
        "cho_factor(a)[0]",
        cupy="cupy.linalg.cholesky(a).conj().T",
        torch="tl.cholesky(a, upper=True)",
    ),
    "cho_solve": define_case(
        "lower vector",
        lambda x, a, b: check_solution(x, [a, a.conj().T], b),
        "cho_solve((a, True), b)",
        cupy="sl.solve_triangular(a, sl.solve_triangular(a, b, lower=True), 'C', lower=True)",
        torch="torch.cholesky_solve(b, a)",
    ),
    "lu_factor": define_case(
        "normal",
        check_lu_factor,
        "lu_factor(a)",
        cupy="sl.lu_factor(a, check_finite=False)",
        torch="(lambda both, pivots: (both, pivots - 1))(*tl.lu_factor(a))",
    ),
    "lu": define_case(
        "normal",
        lambda factors, a: compare_products(list(factors), [a]),
        "lu(a)",
        cupy="sl.lu(a, check_finite=False)",
    ),
    "lu_solve": define_case(
        "factors pivots vector",
        lambda x, a, b, c: check_solution(x, split_factors(a), c[compute_row_order(b)]),
        "lu_solve((a, b), c)",
        cupy="sl.lu_solve((a, b), c, check_finite=False)",
        torch="tl.lu_solve(a, b + 1, c)",
    ),
    "solve": define_case("normal vector", lambda x, a, b: check_solution(x, [a], b), "solve(a, b)"),
    "solve, dominant": define_case(
        "dominant vector", lambda x, a, b: check_solution(x, [a], b), "solve(a, b)"
    ),
    "solve_triangular": define_case(
        "lower normal",
        lambda x, a, b: compare_products([a, x], [b]),
        "solve_triangular(a, b, lower=True)",
        cupy="sl.solve_triangular(a, b, lower=True)",
        torch="tl.solve_triangular(a, b, upper=False)",
    ),
    "inv": define_case("normal", check_inverse, "inv(a)"),
    "det": define_case("unit", lambda d, a: check_logarithm(np.log(float(abs(d))), a), "det(a)"),
    "slogdet": define_case("unit", lambda r, a: check_logarithm(r[1], a), "slogdet(a)"),
    "norm": define_case(
        "normal", lambda value, a: compare_values(float(value), compute_norm(a)), "norm(a)"
    ),
    "norm, 1": define_case(
        "normal", lambda value, a: compare_values(float(value), abs(a).sum(0).max()), "norm(a, 1)"
    ),
    "qr": define_case("normal", check_qr, "qr(a)"),
    "qr, R": define_case(
        "normal",
        lambda r, a: compare_products([r.conj().T, r], [a.conj().T, a]),
        "qr(a, 'r')",
        torch="tl.qr(a, 'r')[1]",
    ),
    "lstsq": define_case(
        "normal vector", check_least_squares, "lstsq(a, b)[0]", cupy="lapack.gels(a, b)"
    ),
    "eigh": define_case("hermitian", check_eigenvectors, "eigh(a)"),
    "eigvalsh": define_case("hermitian", check_spectrum, "eigvalsh(a)"),
    "svd": define_case("normal", check_svd, "svd(a)", torch="tl.svd(a, driver='gesvd')"),
    "svdvals": define_case(
        "normal", check_spectrum, "svdvals(a)", cupy=_CUPY_VALUES, torch=_TORCH_VALUES
    ),
    "cond": define_case(
        "dominant",
        check_condition,
        "cond(a)",
        torch=f"(lambda values: values[0] / values[-1])({_TORCH_VALUES})",
    ),
    "matrix_rank": define_case(
        "dominant",
        lambda rank, a: abs(int(rank) - len(a)),
        "matrix_rank(a)",
        torch=f"(lambda values: (values > 1e-12 * values[0]).sum())({_TORCH_VALUES})",
    ),
    "pinv": define_case("normal", check_inverse, "pinv(a)"),
    "polar": define_case(
        "normal",
        lambda r, a: max(compare_products(list(r), [a]), check_orthonormal(r[0])),
        "polar(a)",
        cupy="compose_polar(*cupy.linalg.svd(a))",
        torch="compose_polar(*tl.svd(a, driver='gesvd'))",
    ),
}


def compose_polar(u: Any, values: Any, vh: Any) -> tuple[Any, Any]:
    return u @ vh, (vh.conj().T * values) @ vh


def solve_with_refinement(precision: str, a: Any, b: Any) -> Any:
    """cuSOLVER's refining gesv for float64, from factors in "s" (float32), "x" (TF32) or "h"."""
    from cupy_backends.cuda.libs import cusolver

    a, n, x = a.copy(order="F"), len(a), cupy.empty_like(b)
    pivots, status = cupy.empty(n, "int32"), cupy.empty(1, "int32")
    pointers = a.data.ptr, n, pivots.data.ptr, b.data.ptr, n, x.data.ptr, n
    problem = cupy.cuda.Device().cusolver_handle, n, 1, *pointers
    work = cupy.empty(getattr(cusolver, f"d{precision}gesv_bufferSize")(*problem, 0), "int8")
    # Where it does not converge, it goes on in float64.
    getattr(cusolver, f"d{precision}gesv")(*problem, work.data.ptr, work.size, status.data.ptr)
    return x
