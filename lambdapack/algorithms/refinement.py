"""Iterative refinement on a cluster, with the matrix and its factors distributed by tile rows.

Each row of tiles is read by one chain of calls, so that a step moves only vectors. The vectors are
single tiles, whose last column is a probe.
"""

from typing import Any

import lambdapack as lp
from lambdapack.algorithms.elementwise import mirror_triangle
from lambdapack.algorithms.stacked import assemble_factors, eliminate, stack_rows
from lambdapack.kernels import copy, gemm, refinement
from lambdapack.kernels.stacks import retile_row
from lambdapack.programs import shipped_program

#: Starting a program costs more than a step, and a large matrix rarely needs fewer than these.
FIRST_STEP_COUNT = 5


@shipped_program("refinement.step", version=1)
def refine_solution(
    LU: lp.Tiles,
    A: lp.Tiles,
    Indices: lp.Tiles,
    B: lp.Tiles,
    X: lp.Tiles,
    R: lp.Tiles,
    unit_diagonal: bool,
    step_count: int,
) -> Any:
    """Correct X for its residual R, two or more times. Return both, and a `StepReport`.

    Row i of A is row `Indices[i]` of L U. Without `unit_diagonal`, L and U share their diagonal.
    """
    assert LU.rows == LU.cols == A.rows and A.grid[1] == 1 and step_count >= 2
    assert B.grid == X.grid == R.grid == Indices.grid == (1, 1)
    n, height = LU.grid[0], LU.rows.tile
    # Slices of these make each of their rows one partition, which runs with that row of LU and A.
    V, Product = lp.zeros(LU.rows, B.cols, dtype=LU.dtype), lp.zeros(LU.rows, B.cols, dtype=B.dtype)
    scales, change, sums, report = lp.pages(), lp.pages(), lp.pages(), lp.pages()
    for step in range(step_count):
        scales[step], V[:, 0] = refinement.scatter_residual(
            R[0, 0], Indices[0, 0], height, LU.dtype
        )
        for k in range(n):
            V[k, :] = refinement.solve_row(LU[k, k], V[k, :], True, unit_diagonal)
            for i in range(k + 1, n):
                V[i, 0] = gemm(V[i, 0], LU[i, k], V[k, 0], alpha=-1)
        for k in range(n - 1, -1, -1):
            V[k, :] = refinement.solve_row(LU[k, k], V[k, :], False, False)
            for i in range(k - 1, -1, -1):
                V[i, 0] = gemm(V[i, 0], LU[i, k], V[k, 0], alpha=-1)
        X[0, 0], change[step] = refinement.add_correction(X[0, 0], V[:, 0], scales[step])
        for i in range(n):
            Product[i, :] = refinement.multiply_row(A[i, 0], X[0, :])
        R[0, 0] = refinement.subtract_parts(B[0, 0], Product[:, 0])
    for i in range(n):
        sums[i] = refinement.sum_magnitudes(A[i, 0], X[0, 0])
    report[0] = refinement.create_report(
        B[0, 0], X[0, 0], R[0, 0], sums[0:n], change[step_count - 2 : step_count]
    )
    return X, R, report[0]


@shipped_program("refinement.start", version=1)
def start_refinement(
    Factors: lp.Tiles, A: lp.Tiles, Indices: lp.Tiles, B: lp.Tiles, part: str
) -> Any:
    """Distribute A and its factors by rows, and take the first steps.

    `part` is "whole" for LU factors, or the triangle that holds a definite A and its Cholesky
    factor. Returns the matrices that `refine_solution` takes, and then its report.
    """
    assert Factors.rows == A.rows == A.cols
    if part != "whole":
        mirror_triangle(Factors, part == "lower")
        mirror_triangle(A, part == "lower")
    LU, Rows = (
        lp.zeros(A.rows, A.rows, dtype=Factors.dtype),
        lp.zeros(A.rows, B.rows, dtype=A.dtype),
    )
    for i in range(A.grid[0]):
        Rows[i, :] = retile_row(A[i, :], A.shape[1])
        LU[i, :] = retile_row(Factors[i, :], A.rows.tile)
    X, R, Resident = lp.zeros_like(B), lp.zeros_like(B), lp.zeros_like(B)
    Resident[0, 0] = copy(B[0, 0])
    R[0, 0] = copy(B[0, 0])
    X, R, report = refine_solution(LU, Rows, Indices, B, X, R, part == "whole", FIRST_STEP_COUNT)
    return LU, Rows, Indices, Resident, X, R, report


@shipped_program("refinement.factor_and_start", version=1)
def factor_and_start_refinement(
    Single: lp.Tiles, A: lp.Tiles, Indices: lp.Tiles, B: lp.Tiles, class_count: int
) -> Any:
    """Factor Single, which is A in single precision, and continue as `start_refinement`.

    Only the shape and type of `Indices` matter.
    """
    assert Single.rows == Single.cols and A.rows == A.cols
    p = min(class_count, Single.grid[0])
    S, Factors = stack_rows(Single, p), lp.zeros(A.rows, Single.cols, dtype=Single.dtype)
    U, _, _, _, numbers = eliminate(S, p, True)
    _, final_indices = assemble_factors(Factors, S, U, numbers, p)
    Indices[0, 0] = refinement.copy_to_column(final_indices)
    return start_refinement(Factors, A, Indices, B, "whole")
