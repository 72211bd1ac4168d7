"""The Cholesky factorization."""

import lambdapack as lp
from lambdapack.kernels import gemm, potrf, syrk, trsm
from lambdapack.programs import shipped_program


@shipped_program("cholesky", version=1)
def cholesky(A: lp.Tiles) -> lp.Tiles:
    """Return the lower triangular L with L Lᴴ = A, from the lower triangle of A."""
    assert A.rows == A.cols
    n = A.grid[0]
    L = lp.zeros_like(A)
    for k in range(n):
        L[k, k] = potrf(A[k, k], offset=k * A.rows.tile)
        for i in range(k + 1, n):
            L[i, k] = trsm(L[k, k], A[i, k], side="right", trans="C")
            A[i, i] = syrk(A[i, i], L[i, k], alpha=-1)
            for j in range(k + 1, i):
                A[i, j] = gemm(A[i, j], L[i, k], L[j, k], alpha=-1, trans_b="C")
    return L
