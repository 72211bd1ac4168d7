"""Benchmark jobs that several scripts share: their inputs and their residuals."""

from typing import Any

import dask
import numpy as np
from harness import (
    BenchmarkJob,
    RandomMatrix,
    compute_scaled_residual,
    make_positive_definite,
    make_probe,
)

from lambdapack.kernels.pivoting import compute_row_order


def make_cholesky_job(n: int, title: str = "Cholesky") -> BenchmarkJob:
    def compute_residual(factor: Any, a: Any) -> float:
        v = make_probe(n)
        return compute_scaled_residual(factor @ (v @ factor), a @ v, n)

    return BenchmarkJob(f"{title}, n = {n}", [make_positive_definite(n)], compute_residual)


def make_product_job(
    n: int, title: str = "matmul", transposed: bool = False, tolerance_factor: float = 1
) -> BenchmarkJob:
    """Return the job A B, or A Bᵀ. `tolerance_factor` multiplies the allowed error."""

    def compute_residual(c: Any, a: Any, b: Any) -> float:
        v = make_probe(n)
        return (
            compute_scaled_residual(c @ v, a @ (v @ b if transposed else b @ v), n)
            / tolerance_factor
        )

    return BenchmarkJob(
        f"{title}, n = {n}", [RandomMatrix((n, n)), RandomMatrix((n, n), seed=1)], compute_residual
    )


def make_gram_job(rows: int, cols: int) -> BenchmarkJob:
    def compute_residual(g: Any, x: Any) -> float:
        v = make_probe(cols)
        return compute_scaled_residual(g @ v, x @ v @ x, rows)

    return BenchmarkJob(f"gram, {rows}×{cols}", [RandomMatrix((rows, cols))], compute_residual)


def make_lu_job(n: int) -> BenchmarkJob:
    """The result is L and U in one matrix and then the pivots, or dask.array's P, L and U."""

    def compute_residual(factors: tuple[Any, ...], a: Any) -> float:
        v = make_probe(n)
        if factors[1].ndim == 2:
            p, lower, upper = factors
            # Pivoting only inside chunks loses digits, so the tolerance is n times looser.
            return compute_scaled_residual(p @ (lower @ (upper @ v)), a @ v, n * n)
        packed, pivots = factors[:2]
        u, pivots = dask.compute(np.triu(packed) @ v, pivots)
        return compute_scaled_residual(
            np.tril(packed, -1) @ u + u, (a @ v)[compute_row_order(pivots, n)], n
        )

    return BenchmarkJob(f"LU, n = {n}", [RandomMatrix((n, n))], compute_residual)


def make_qr_job(a: RandomMatrix, title: str) -> BenchmarkJob:
    def compute_residual(factors: Any, a: Any) -> float:
        (q, r), n = factors, a.shape[1]
        v = make_probe(n)
        return max(
            compute_scaled_residual(q @ (r @ v), a @ v, n), compute_scaled_residual(q @ v @ q, v, n)
        )

    return BenchmarkJob(f"Q and R of {title}", [a], compute_residual)


def make_r_job(a: RandomMatrix, title: str) -> BenchmarkJob:
    def compute_residual(r: Any, a: Any) -> float:
        v = make_probe(a.shape[1])
        return compute_scaled_residual(r @ v @ r, a @ v @ a, len(v))

    return BenchmarkJob(f"R of {title}", [a], compute_residual)


def compute_backward_error(a: Any, x: Any, b: Any) -> float:
    """Return ‖A x − b‖ / (ε ‖A‖ ‖x‖ log n), with Frobenius norms."""
    scale = np.linalg.norm(a) * np.linalg.norm(x) * np.finfo(float).eps * np.log(len(a))
    return float(np.linalg.norm(a @ x - b) / scale)


def make_solve_job(n: int) -> BenchmarkJob:
    inputs = [RandomMatrix((n, n)), RandomMatrix((n, 1), seed=1)]
    return BenchmarkJob(f"solve, n = {n}", inputs, lambda x, a, b: compute_backward_error(a, x, b))


def make_inverse_job(n: int) -> BenchmarkJob:
    def compute_residual(inverse: Any, a: Any) -> float:
        v = make_probe(n)
        return compute_backward_error(a, inverse @ v, v)

    return BenchmarkJob(f"inv, n = {n}", [RandomMatrix((n, n))], compute_residual)
