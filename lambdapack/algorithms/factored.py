"""Solutions, the inverse and the permutation, from LU factors in LAPACK's storage."""

import lambdapack as lp
from lambdapack.algorithms.triangular import solve_triangular
from lambdapack.kernels import gemm, masks, trsm
from lambdapack.kernels.systems import invert_unit_lower
from lambdapack.programs import shipped_program


@shipped_program("factored.solve_factored", version=1)
def solve_factored(LU: lp.Tiles, B: lp.Tiles, trans: str = "N", finite: bool = True) -> lp.Tiles:
    """Return op(L U)⁻¹ B, without row interchanges."""
    is_untransposed = trans == "N"
    Y = solve_triangular(
        LU, B, is_untransposed, trans, unit_diagonal=is_untransposed, finite=finite
    )
    return solve_triangular(
        LU, Y, not is_untransposed, trans, unit_diagonal=not is_untransposed, finite=finite
    )


@shipped_program("factored.invert_factored", version=1)
def invert_factored(LU: lp.Tiles) -> lp.Tiles:
    """Return (L U)⁻¹, at two thirds of the cost of solving for the identity."""
    assert LU.rows == LU.cols
    n = LU.grid[0]
    X = lp.zeros_like(LU)
    for j in range(n):
        X[j, j] = invert_unit_lower(LU[j, j])
        for k in range(j, n):
            if k > j:
                X[k, j] = trsm(LU[k, k], X[k, j], unit_diagonal=True)
            for i in range(k + 1, n):
                X[i, j] = gemm(X[i, j], LU[i, k], X[k, j], alpha=-1)
    return solve_triangular(LU, X, lower=False)


@shipped_program("factored.permutation_matrix", version=1)
def make_permutation_matrix(R: lp.Tiles, dtype: str) -> lp.Tiles:
    """Return the matrix that has a one in column R[i] of each row i."""
    assert R.shape[1] == 1
    P = lp.zeros(R.rows, R.rows, dtype=dtype)
    for i in range(R.grid[0]):
        for j in range(R.grid[0]):
            P[i, j] = masks.set_permutation_entries(P[i, j], R[i, 0], j * R.rows.tile)
    return P
