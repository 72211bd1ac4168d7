"""Residuals, norms of triangles, and tridiagonal systems, for the solvers."""

from typing import Any

import lambdapack as lp
from lambdapack.algorithms.elementwise import extract_triangle
from lambdapack.algorithms.reductions import concatenate_pages, reduce_column_norms
from lambdapack.kernels.systems import extract_tridiagonal, gtsv, subtract_product
from lambdapack.programs import shipped_program


@shipped_program("systems.residual", version=1)
def compute_residual(
    A: lp.Tiles, X: lp.Tiles, B: lp.Tiles, part: str = "whole", absolute: bool = False
) -> lp.Tiles:
    """Return B − A X or B − |A| X. `part` may name the triangle that defines a Hermitian A."""
    assert A.rows == A.cols == X.rows == B.rows and X.cols == B.cols
    n = A.grid[0]
    for i in range(n):
        for j in range(X.grid[1]):
            for k in range(i):
                if part == "upper":
                    B[i, j] = subtract_product(B[i, j], A[k, i], X[k, j], "C", absolute)
                else:
                    B[i, j] = subtract_product(B[i, j], A[i, k], X[k, j], "N", absolute)
            form = "N" if part == "whole" else part
            B[i, j] = subtract_product(B[i, j], A[i, i], X[i, j], form, absolute)
            for k in range(i + 1, n):
                if part == "lower":
                    B[i, j] = subtract_product(B[i, j], A[k, i], X[k, j], "C", absolute)
                else:
                    B[i, j] = subtract_product(B[i, j], A[i, k], X[k, j], "N", absolute)
    return B


@shipped_program("systems.triangle_sums", version=1)
def compute_triangle_column_sums(A: lp.Tiles, lower: bool) -> Any:
    """Return the 1-norms of the columns of one triangle."""
    T = extract_triangle(A, lower)
    return reduce_column_norms(T, 1.0)


@shipped_program("systems.tridiagonal_part", version=1)
def gather_tridiagonal(A: lp.Tiles) -> Any:
    """Return three columns, with each row's entries left of, on and right of the diagonal."""
    assert A.rows == A.cols
    n = A.grid[0]
    part = lp.pages()
    for k in range(n):
        part[k] = extract_tridiagonal(A[k, max(0, k - 1) : min(k + 2, n)], min(k, 1))
    return concatenate_pages(part, n)


@shipped_program("systems.solve_tridiagonal", version=1)
def solve_tridiagonal(T: lp.Tiles, B: lp.Tiles, finite: bool = True) -> lp.Tiles:
    """Return A⁻¹ B, where T is `gather_tridiagonal(A)`. A call solves whole columns."""
    assert T.rows == B.rows and T.grid[0] == 1 and T.grid[1] == 1
    for j in range(B.grid[1]):
        B[0, j] = gtsv(T[0, 0], B[0, j], finite)
    return B
