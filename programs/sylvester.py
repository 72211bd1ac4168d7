"""Solves A X + X B = C for upper triangular A and B: the core of the Bartels–Stewart method."""

import numpy as np
import scipy.linalg
from launch import launch

import lambdapack as lp


@lp.kernel(
    shapes=lambda a, b, c: c,
    flops=lambda a, b, c: c[0] * c[1] * (c[0] + c[1]),
    efficiency=0.02,  # LAPACK's trsyl goes element by element, so small tiles are faster.
)
def solve_tile(a, b, c):
    trsyl = scipy.linalg.get_lapack_funcs("trsyl", (a, b, c))
    x, scale, info = trsyl(np.triu(a), np.triu(b), c)
    if info:
        raise np.linalg.LinAlgError("A and -B have an eigenvalue in common")
    return x / scale


@lp.program
def sylvester(A, B, C):
    assert A.rows == A.cols == C.rows
    assert B.rows == B.cols == C.cols
    m, n = C.grid
    for i in reversed(range(m)):
        for j in range(n):
            # Unlike `-=`, this lets a real C become complex.
            for k in reversed(range(i + 1, m)):
                C[i, j] = C[i, j] - A[i, k] @ C[k, j]
            for k in range(j):
                C[i, j] = C[i, j] - C[i, k] @ B[k, j]
            C[i, j] = solve_tile(A[i, i], B[j, j], C[i, j])
    return C


def random_equation(m, n):
    rng = np.random.default_rng(0)
    a, b = (np.triu(rng.standard_normal((k, k))) + 5 * np.sqrt(k) * np.eye(k) for k in (m, n))
    return a, b, rng.standard_normal((m, n))


def residual(a, b, c, x):
    return np.linalg.norm(a @ x + x @ b - c) / np.linalg.norm(c)


if __name__ == "__main__":
    with launch(__doc__, size=2000) as n:
        a, b, c = random_equation(n, n)
        x = sylvester(a, b, c)
    error = residual(a, b, c, x)
    print(f"relative residual {error:.1e}")
    assert error < 1e-13
