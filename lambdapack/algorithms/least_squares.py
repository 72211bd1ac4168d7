"""Reduces a tall least-squares problem to a triangular one, without forming Q."""

from typing import Any

import lambdapack as lp
from lambdapack.algorithms.householder import (
    apply_q_adjoint,
    copy_leading_rows,
    extract_r,
    factor_qr,
)
from lambdapack.algorithms.reductions import reduce_column_norms
from lambdapack.kernels.definition import updating_kernel
from lambdapack.kernels.tiles import Tile
from lambdapack.programs import shipped_program


@updating_kernel("a")
def clear_rows(a: Tile, count: int) -> Tile:
    a[:count] = 0
    return a


@shipped_program("least_squares.project", version=1)
def reduce_to_triangle(A: lp.Tiles, B: lp.Tiles, aspect: int = 0) -> tuple[lp.Tiles, lp.Tiles, Any]:
    """Return R and Qᴴ B for the reduced A = Q R, and each column's residual norm."""
    V, T = factor_qr(A, aspect)
    R = extract_r(A)
    apply_q_adjoint(A, V, T, B)
    C = lp.zeros(A.cols, B.cols)
    for j in range(B.grid[1]):
        for k in range(A.grid[1]):
            copy_leading_rows(A, B, C, k, j)
        for i in range((A.cols.size - 1) // A.rows.tile + 1):
            B[i, j] = clear_rows(B[i, j], A.cols.size - i * A.rows.tile)
    return R, C, reduce_column_norms(B)
