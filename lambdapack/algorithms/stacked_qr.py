"""Householder QR on a two-dimensional distribution, for a matrix that is not wide.

`S[r, j]` is the stack of tile rows r, r + p, ... in column j, for p row classes. At step k, each
class factors its own rows from tile row k on, and the triangles are merged into that of class
k % p, which holds tile row k. In another column, only a head of one tile leaves each stack.

A page's last two indices select the worker of the call that writes it. So the results of a merge
have the indices of the root's stack.
"""

from typing import Any

import lambdapack as lp
from lambdapack.algorithms.householder import set_identity
from lambdapack.algorithms.stacked import compute_stack_norms, stack_rows
from lambdapack.kernels.householder import (
    apply_panel,
    apply_panel_adjoint,
    factor_panel,
    write_block,
)
from lambdapack.kernels.stacked_qr import (
    apply_merge,
    copy_head,
    merge_triangles,
    split_leading_rows,
)
from lambdapack.programs import shipped_program


@lp.program
def _count_classes(A: lp.Tiles, class_count: int) -> int:
    assert A.rows.size >= A.cols.size, "needs a matrix that is not wide"
    assert A.rows.tile == A.cols.tile or (A.grid[1] == 1 and A.rows.tile > A.cols.tile), (
        "needs square tiles"
    )
    return min(class_count, A.grid[0])


@lp.program
def _count_class_rows(A: lp.Tiles, stop: int, r: int, p: int) -> int:
    """Return how many of the first `stop` rows of A are in class r."""
    height = A.rows.tile
    return stop // (p * height) * height + min(max(stop % (p * height) - r * height, 0), height)


@lp.program
def _get_top(A: lp.Tiles, k: int, r: int, p: int) -> int:
    """Return the first row of class r's stacks that step k changes."""
    return (k + p - 1 - r) // p * A.rows.tile


@lp.program
def _get_width(A: lp.Tiles, k: int) -> int:
    return min(A.cols.tile, A.cols.size - k * A.cols.tile)


@lp.program
def _reflect_column(
    V: lp.Pages,
    T: lp.Pages,
    MergeV: lp.Pages,
    MergeT: lp.Pages,
    S: lp.Tiles,
    k: int,
    j: int,
    p: int,
) -> None:
    """Apply the Qᴴ of step k to the stacks in column j."""
    Head, Merged = lp.pages(), lp.pages()
    for r in range(p):
        top = _get_top(S, k, r, p)
        S[r, j], Head[r] = apply_panel_adjoint(V[r, k], T[r, k], S[r, j], top, 0)
    Merged[0:p, k % p, j] = apply_merge(
        MergeV[0 : p - 1, k % p, k], MergeT[0 : p - 1, k], Head[0:p], k % p, True
    )
    for r in range(p):
        top = _get_top(S, k, r, p)
        S[r, j] = write_block(S[r, j], Merged[r, k % p, j], top, 0)


@lp.program
def _factor_stacks(A: lp.Tiles, p: int) -> Any:
    """Return R, and Q as the pages v and t of the classes' panels and of the merges."""
    S, R = stack_rows(A, p), lp.zeros(A.cols, A.cols)
    V, T, MergeV, MergeT = lp.pages(), lp.pages(), lp.pages(), lp.pages()
    Triangle, Diagonal = lp.pages(), lp.pages()
    for k in range(A.grid[1]):
        width = _get_width(A, k)
        for r in range(p):
            top = _get_top(A, k, r, p)
            V[r, k], T[r, k], Triangle[r, k] = factor_panel(S[r, k], top, 0, width)
        MergeV[0 : p - 1, k % p, k], MergeT[0 : p - 1, k], Diagonal[k] = merge_triangles(
            Triangle[0:p, k], k % p
        )
        for j in range(k + 1, A.grid[1]):
            _reflect_column(V, T, MergeV, MergeT, S, k, j, p)
    for j in range(A.grid[1]):
        S[j % p, j] = write_block(S[j % p, j], Diagonal[j], j // p * A.rows.tile, 0)
        for r in range(min(p, j + 1)):
            count = _count_class_rows(A, min((j + 1) * A.cols.tile, A.cols.size), r, p)
            S[r, j], R[r : j + 1 : p, j] = split_leading_rows(S[r, j], count, A.rows.tile, True)
    return R, V, T, MergeV, MergeT


@lp.program
def _unstack_rows(S: lp.Tiles, B: lp.Tiles, p: int) -> None:
    """Move the leading rows of the stacks to B, and leave zeros in their place."""
    for j in range(B.grid[1]):
        for r in range(min(p, B.grid[0])):
            count = _count_class_rows(S, B.rows.size, r, p)
            S[r, j], B[r::p, j] = split_leading_rows(S[r, j], count, S.rows.tile, False)


@shipped_program("stacked.r_factor", version=1)
def stacked_r_factor(A: lp.Tiles, class_count: int) -> lp.Tiles:
    """Return the same as `householder.r_factor`."""
    p = _count_classes(A, class_count)
    R, _, _, _, _ = _factor_stacks(A, p)
    return R


@shipped_program("stacked.qr", version=1)
def stacked_qr(A: lp.Tiles, class_count: int) -> tuple[lp.Tiles, lp.Tiles]:
    """Return the same as `householder.qr`."""
    n, p = A.grid[1], _count_classes(A, class_count)
    R, V, T, MergeV, MergeT = _factor_stacks(A, p)
    Q = lp.zeros_like(A)
    set_identity(Q)
    S = stack_rows(Q, p)
    for k in range(n - 1, -1, -1):
        # The columns are independent, and those with the most steps get the highest priority.
        for j in range(n - 1, k - 1, -1):
            Head, Merged = lp.pages(), lp.pages()
            for r in range(p):
                top, width = _get_top(A, k, r, p), _get_width(A, k)
                S[r, j], Head[r] = copy_head(S[r, j], top, width)
            Merged[0:p, k % p, j] = apply_merge(
                MergeV[0 : p - 1, k % p, k], MergeT[0 : p - 1, k], Head[0:p], k % p, False
            )
            for r in range(p):
                top = _get_top(A, k, r, p)
                S[r, j] = apply_panel(V[r, k], T[r, k], S[r, j], Merged[r, k % p, j], top)
    _unstack_rows(S, Q, p)
    return Q, R


@shipped_program("stacked.project", version=1)
def stacked_reduce_to_triangle(A: lp.Tiles, B: lp.Tiles, class_count: int) -> Any:
    """Return the same as `least_squares.reduce_to_triangle`."""
    assert A.rows == B.rows
    p = _count_classes(A, class_count)
    R, V, T, MergeV, MergeT = _factor_stacks(A, p)
    S, C = stack_rows(B, p), lp.zeros(A.cols, B.cols)
    for k in range(A.grid[1]):
        for j in range(B.grid[1]):
            _reflect_column(V, T, MergeV, MergeT, S, k, j, p)
    _unstack_rows(S, C, p)
    return R, C, compute_stack_norms(S, p, 2.0)
