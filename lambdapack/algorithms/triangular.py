"""Triangular solves."""

import numpy as np

import lambdapack as lp
from lambdapack.kernels import gemm, trsm
from lambdapack.kernels.checks import check
from lambdapack.kernels.definition import updating_kernel
from lambdapack.kernels.systems import require_finite_solution
from lambdapack.kernels.tiles import Tile, namespace
from lambdapack.programs import shipped_program


@updating_kernel("b", flops=lambda t, b, **_: float(t[0]) ** 2 * b[1], efficiency=0.85)
def solve_diagonal_tile(
    t: Tile, b: Tile, *, lower: bool, trans: str, unit_diagonal: bool, finite: bool, offset: int
) -> Tile:
    """Return op(t)⁻¹ b. `offset` is t's first row in its matrix, for error messages."""
    if not unit_diagonal:
        check(_require_invertible, offset, t.diagonal(), finite)
    b = trsm.function(t, b, lower=lower, trans=trans, unit_diagonal=unit_diagonal)
    if finite:
        check(require_finite_solution, namespace(b).isfinite(b).all())
    return b


def _require_invertible(offset: int, diagonal: np.ndarray, finite: bool) -> None:
    if np.count_nonzero(diagonal) < len(diagonal):
        row = offset + int(np.argmin(diagonal != 0))
        raise np.linalg.LinAlgError(f"the matrix is singular: its diagonal is zero in row {row}")
    require_finite_solution(not finite or np.count_nonzero(np.isfinite(diagonal)) == len(diagonal))


@shipped_program("triangular.solve_triangular", version=1)
def solve_triangular(
    T: lp.Tiles,
    B: lp.Tiles,
    lower: bool,
    trans: str = "N",
    unit_diagonal: bool = False,
    finite: bool = True,
) -> lp.Tiles:
    """Return op(T)⁻¹ B, from one triangle of T. With `finite`, a non-finite result raises."""
    assert T.rows == T.cols == B.rows
    n = T.grid[0]
    is_forward = lower == (trans == "N")
    for step in range(n):
        k = step if is_forward else n - 1 - step
        for j in range(B.grid[1]):
            B[k, j] = solve_diagonal_tile(
                T[k, k],
                B[k, j],
                lower=lower,
                trans=trans,
                unit_diagonal=unit_diagonal,
                finite=finite,
                offset=k * T.rows.tile,
            )
            for later in range(step + 1, n):
                i = later if is_forward else n - 1 - later
                if trans == "N":
                    B[i, j] = gemm(B[i, j], T[i, k], B[k, j], alpha=-1)
                else:
                    B[i, j] = gemm(B[i, j], T[k, i], B[k, j], alpha=-1, trans_a=trans)
    return B


@shipped_program("triangular.cho_solve", version=1)
def cho_solve(C: lp.Tiles, B: lp.Tiles, lower: bool, finite: bool = True) -> lp.Tiles:
    """Return A⁻¹ B, where A is C Cᴴ for a lower triangular C, or Cᴴ C for an upper one."""
    Y = solve_triangular(C, B, lower, "N" if lower else "C", finite=finite)
    return solve_triangular(C, Y, lower, "C" if lower else "N", finite=finite)
