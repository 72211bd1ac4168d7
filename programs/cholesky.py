"""A textbook blocked Cholesky factorization, for real and complex matrices."""

import numpy as np
from launch import launch
from scipy.linalg import solve_triangular

import lambdapack as lp


@lp.program
def cholesky(A):
    assert A.rows == A.cols
    n = A.grid[0]
    L = lp.zeros_like(A)
    for k in range(n):
        L[k, k] = np.linalg.cholesky(A[k, k])
        for i in range(k + 1, n):
            L[i, k] = solve_triangular(L[k, k], A[i, k].conj().T, lower=True).conj().T
            for j in range(k + 1, i + 1):
                A[i, j] -= L[i, k] @ L[j, k].conj().T
    return L


if __name__ == "__main__":
    with launch(__doc__, size=3000) as n:
        b = np.random.default_rng(0).standard_normal((n, n))
        a = b + b.T + 3 * n * np.eye(n)
        lower = cholesky(a)
    residual = np.linalg.norm(lower @ (lower.T @ b[0]) - a @ b[0]) / np.linalg.norm(a @ b[0])
    print(f"relative residual {residual:.1e}")
    assert residual < 1e-13
