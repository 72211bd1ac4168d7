"""Unoptimized programs, in which every transpose, product and sum is a separate kernel call."""

import lambdapack as lp
from lambdapack.kernels import add, multiply, potrf, transpose, trsm, zero


@lp.program
def product(A: lp.Tiles, B: lp.Tiles) -> lp.Tiles:
    """A Bᵀ."""
    assert A.cols == B.cols
    m, p = A.grid
    n = B.grid[0]
    Bt, P, C = lp.zeros(B.cols, B.rows), lp.pages(), lp.zeros(A.rows, B.rows)
    for j in range(n):
        for k in range(p):
            Bt[k, j] = transpose(B[j, k])
    for i in range(m):
        for j in range(n):
            for k in range(p):
                P[i, j, k] = multiply(A[i, k], Bt[k, j])
    for i in range(m):
        for j in range(n):
            C[i, j] = zero(C[i, j])
            for k in range(p):
                C[i, j] = add(C[i, j], P[i, j, k])
    return C


@lp.program
def cholesky(A: lp.Tiles) -> lp.Tiles:
    assert A.rows == A.cols
    n = A.grid[0]
    L, Lh, P = lp.zeros_like(A), lp.pages(), lp.pages()
    for k in range(n):
        L[k, k] = potrf(A[k, k])
        for i in range(k + 1, n):
            L[i, k] = trsm(L[k, k], A[i, k], side="right", trans="C")
            Lh[k, i] = transpose(L[i, k], conjugate=True)
            for j in range(k + 1, i + 1):
                P[k, i, j] = multiply(L[i, k], Lh[k, j], alpha=-1)
                A[i, j] = add(A[i, j], P[k, i, j])
    return L
