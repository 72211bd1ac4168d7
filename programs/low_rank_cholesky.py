"""A tile low-rank Cholesky factorization of a covariance matrix, and a solve with its factors."""

import time

import numpy as np
from launch import launch
from scipy.linalg import cho_factor, cho_solve, solve_triangular

import lambdapack as lp

TILE_SIZE, TOLERANCE = 500, 1e-10


def compress(tile):
    """Return u and v with u @ v.T within `TOLERANCE` of the tile, by a randomized range finder."""
    generator, sample_count = np.random.default_rng(0), 16
    while True:
        basis = np.linalg.qr(tile @ generator.standard_normal((tile.shape[1], sample_count))).Q
        left, values, right = np.linalg.svd(basis.T @ tile, full_matrices=False)
        rank = np.count_nonzero(values > TOLERANCE)
        if rank + 8 <= sample_count:
            return basis @ left[:, :rank], right[:rank].T * values[:rank]
        sample_count *= 2


def sum_products(left_factors, right_factors):
    """Return the sum of (u vᵀ) (p qᵀ)ᵀ over two lists of low-rank tiles, as one product."""
    columns = [u @ (v.T @ q) for (u, v), (_, q) in zip(left_factors, right_factors)]
    return np.hstack(columns) @ np.hstack([p for p, _ in right_factors]).T


@lp.program
def factor(A):
    """Return pages with a dense tile for each L[j, j], and a pair (u, v) for each L[i, j]."""
    assert A.rows == A.cols
    L = lp.pages()
    for j in range(A.grid[0]):
        for i in range(j, A.grid[0]):
            if j > 0:
                A[i, j] -= sum_products(L[i, 0:j], L[j, 0:j])
            if i == j:
                L[j, j] = np.linalg.cholesky(A[j, j])
            else:
                u, v = compress(A[i, j])
                L[i, j] = u, solve_triangular(L[j, j], v, lower=True)
    return L


@lp.program
def solve(L: lp.Pages, x):
    n = x.grid[0]
    for i in range(n):
        for j in range(i):
            x[i, 0] -= L[i, j][0] @ (L[i, j][1].T @ x[j, 0])
        x[i, 0] = solve_triangular(L[i, i], x[i, 0], lower=True)
    for j in reversed(range(n)):
        for i in range(j + 1, n):
            x[j, 0] -= L[i, j][1] @ (L[i, j][0].T @ x[i, 0])
        x[j, 0] = solve_triangular(L[j, j], x[j, 0], lower=True, trans="T")
    return x


def create_covariance(size):
    """Return a rational quadratic kernel on sorted points, plus noise."""
    points = np.sort(np.random.default_rng(0).uniform(0, 20, size))
    return 1 / (1 + np.subtract.outer(points, points) ** 2) + np.eye(size)


if __name__ == "__main__":
    with launch(__doc__, size=10_000) as n:
        a, b = create_covariance(n), np.random.default_rng(1).standard_normal(n)
        start = time.perf_counter()
        x = solve(factor(a, tile=TILE_SIZE), b, tile=TILE_SIZE)
        print(f"low-rank factorization and solve: {time.perf_counter() - start:.2f} s")
    start = time.perf_counter()
    expected = cho_solve(cho_factor(a), b)
    print(f"scipy.linalg.cho_factor and cho_solve: {time.perf_counter() - start:.2f} s")
    error = np.linalg.norm(x - expected) / np.linalg.norm(expected)
    print(f"relative difference {error:.1e}")
    assert error < 1000 * TOLERANCE
