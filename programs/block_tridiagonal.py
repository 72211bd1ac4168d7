"""Solves a sparse positive definite system by a block-tridiagonal Cholesky factorization."""

import time

import numpy as np
import scipy.sparse
from launch import launch
from scipy.linalg import solve_triangular
from scipy.sparse.linalg import spsolve

import lambdapack as lp

#: The tile size, which is at least the bandwidth.
BLOCK_SIZE = 100


@lp.program
def solve_tridiagonal(A, x):
    """Only the tiles on and just below the diagonal of A are ever made dense."""
    assert A.rows == A.cols == x.rows
    n = A.grid[0]
    Diagonal, Below = lp.pages(), lp.pages()
    for k in range(n):
        if k > 0:
            Below[k] = solve_triangular(Diagonal[k - 1], A[k, k - 1].T, lower=True).T
            A[k, k] -= Below[k] @ Below[k].T
            x[k, 0] -= Below[k] @ x[k - 1, 0]
        Diagonal[k] = np.linalg.cholesky(A[k, k])
        x[k, 0] = solve_triangular(Diagonal[k], x[k, 0], lower=True)
    for k in reversed(range(n)):
        if k < n - 1:
            x[k, 0] -= Below[k + 1].T @ x[k + 1, 0]
        x[k, 0] = solve_triangular(Diagonal[k], x[k, 0], lower=True, trans="T")
    return x


def create_laplacian(size):
    """Return the five-point stencil on a strip of `BLOCK_SIZE` points, shifted by the identity."""
    offsets = [offset for offset in (1, BLOCK_SIZE) if offset < size]
    upper = sum(scipy.sparse.eye_array(size, k=offset) for offset in [0, *offsets])
    return (7 * scipy.sparse.eye_array(size) - upper - upper.T).tocsr()


if __name__ == "__main__":
    with launch(__doc__, size=1_000_000) as n:
        a, b = create_laplacian(n), np.random.default_rng(0).standard_normal(n)
        x = np.asarray(solve_tridiagonal(a, b, tile=BLOCK_SIZE))
    start = time.perf_counter()
    expected = spsolve(a, b)
    print(f"scipy.sparse.linalg.spsolve: {time.perf_counter() - start:.2f} s")
    error = np.linalg.norm(x - expected) / np.linalg.norm(expected)
    print(f"relative difference {error:.1e}")
    assert error < 1e-13
