"""LU, solutions and inverses on a two-dimensional distribution, with tournament pivoting.

`S[r, j]` is the stack of tile rows r, r + p, ... in column j, for p row classes. A panel is
factored by one call for each class and one that merges their candidates, and a step updates each
stack by one product. `kernels/stacks.py` describes the stacks.
"""

from typing import Any

import lambdapack as lp
from lambdapack.algorithms.reductions import concatenate_pages
from lambdapack.kernels import multiply, stacks
from lambdapack.kernels.norms import compute_column_norms, merge_norm_list
from lambdapack.kernels.systems import check_solution, invert_unit_lower
from lambdapack.kernels.tournament import compute_multipliers, select_pivot_candidates
from lambdapack.programs import shipped_program


@shipped_program("stacked.stack_rows", version=1)
def stack_rows(A: lp.Tiles, p: int) -> lp.Tiles:
    """Return the stacks of A's `p` row classes, in the first `p` rows of a matrix."""
    S = lp.zeros_like(A)
    for j in range(A.grid[1]):
        for r in range(p):
            S[r, j] = stacks.stack_tiles(A[r::p, j])
    return S


@shipped_program("stacked.column_norms", version=1)
def compute_stack_norms(S: lp.Tiles, p: int, power: float = 1.0) -> Any:
    """Return the norms of the columns of a stacked matrix."""
    part, total = lp.pages(), lp.pages()
    for j in range(S.grid[1]):
        for r in range(p):
            part[r, j] = compute_column_norms(S[r, j], power)
        total[j] = merge_norm_list(part[0:p, j], power)
    return concatenate_pages(total, S.grid[1])


@lp.program
def apply_panel(
    T: lp.Tiles,
    Y: lp.Tiles,
    L: lp.Tiles,
    U: lp.Tiles,
    moves: lp.Pages,
    order: lp.Pages,
    k: int,
    j: int,
    p: int,
) -> None:
    """Apply step k to the stacks in column j of T. Its pivot rows become Y[k, j]."""
    removed = lp.pages()
    for r in range(p):
        T[r, j], removed[r] = stacks.remove_rows(T[r, j], moves[k, r])
    Y[k, j] = stacks.solve_pivot_rows(removed[0:p], order[k], U[k, k])
    for r in range(p):
        T[r, j] = stacks.update_stack(T[r, j], L[r, k], Y[k, j])


@lp.program
def eliminate(S: lp.Tiles, p: int, require_invertible: bool) -> Any:
    """Replace the stacks by their multipliers.

    Returns U, with L's diagonal tiles, and by step: U's diagonal, the moves, the pivot order and
    the row numbers before it.
    """
    m, n = S.grid
    height, width = S.rows.tile, S.cols.tile
    U, diagonal = lp.zeros_like(S), lp.pages()
    moves, order, numbers = lp.pages(), lp.pages(), lp.pages()
    candidates, indices, discarded = lp.pages(), lp.pages(), lp.pages()
    numbers[0] = stacks.list_rows_by_class(S.shape[0], height, p)
    for k in range(min(m, n)):
        for r in range(p):
            candidates[r, k], indices[r, k] = select_pivot_candidates(S[r, k], 0)
        U[k, k], diagonal[k], moves[k, 0:p], order[k] = stacks.choose_pivots(
            candidates[0:p, k], indices[0:p, k], k * width, require_invertible
        )
        for r in range(p):
            S[r, k], discarded[r, k] = stacks.remove_rows(S[r, k], moves[k, r])
            S[r, k] = compute_multipliers(S[r, k], U[k, k])
        numbers[k + 1] = stacks.record_pivot_rows(
            numbers[k], moves[k, 0:p], order[k], k * width, height
        )
        for j in range(k + 1, n):
            apply_panel(S, U, S, U, moves, order, k, j, p)
    return U, diagonal, moves, order, numbers


@lp.program
def assemble_factors(LU: lp.Tiles, L: lp.Tiles, U: lp.Tiles, numbers: lp.Pages, p: int) -> Any:
    """Write the factors to LU, whose tiles may have any height.

    Returns LAPACK's pivots, and the index in LU of each row of the factored matrix.
    """
    m, n = L.grid
    steps = min(m, n)
    pivots, final_indices = lp.pages(), lp.pages()
    pivots[0], final_indices[0] = stacks.compute_pivots(numbers[steps], min(L.shape[0], L.shape[1]))
    for j in range(n):
        done = min(j + 1, steps)
        LU[:, j] = stacks.assemble_column(
            U[0:done, j], L[0:p, j], numbers[done], final_indices[0], LU.rows.tile
        )
    return pivots[0], final_indices[0]


@lp.program
def stack_upper_factor(U: lp.Tiles, p: int) -> Any:
    """Return the stacks of the tiles above U's diagonal."""
    above = lp.pages()
    for k in range(U.grid[0]):
        for r in range(min(p, k)):
            above[r, k] = stacks.stack_tiles(U[r:k:p, k])
    return above


@lp.program
def substitute_backward(U: lp.Tiles, above: lp.Pages, Y: lp.Tiles, p: int) -> lp.Tiles:
    """Return U⁻¹ Y, where `above` is `stack_upper_factor(U, p)`."""
    T, X = stack_rows(Y, p), lp.zeros_like(Y)
    for k in range(U.grid[0] - 1, -1, -1):
        for j in range(Y.grid[1]):
            T[k % p, j], X[k, j] = stacks.solve_last_rows(T[k % p, j], U[k, k])
            for r in range(min(p, k)):
                T[r, j] = stacks.update_stack(T[r, j], above[r, k], X[k, j])
    return X


@lp.program
def substitute_forward(
    L: lp.Tiles, U: lp.Tiles, moves: lp.Pages, order: lp.Pages, B: lp.Tiles, p: int
) -> lp.Tiles:
    """Return L⁻¹ P B, from the results of `eliminate`."""
    T, Y = stack_rows(B, p), lp.zeros_like(B)
    for k in range(B.grid[0]):
        for j in range(B.grid[1]):
            apply_panel(T, Y, L, U, moves, order, k, j, p)
    return Y


@shipped_program("stacked.lu", version=1)
def stacked_lu(A: lp.Tiles, class_count: int) -> Any:
    """Return the same as `lu`, with tournament pivoting among `class_count` row classes."""
    m, n = A.grid
    height, width = A.rows.tile, A.cols.tile
    assert height == width or (n == 1 and height > width) or (m == 1 and height < width), (
        "needs square tiles"
    )
    p = min(class_count, m)
    S, LU = stack_rows(A, p), lp.zeros_like(A)
    U, diagonal, _, _, numbers = eliminate(S, p, False)
    pivots, _ = assemble_factors(LU, S, U, numbers, p)
    return LU, pivots, concatenate_pages(diagonal, min(m, n))


@shipped_program("stacked.solve", version=1)
def stacked_solve(A: lp.Tiles, B: lp.Tiles, Probe: lp.Tiles, class_count: int, finite: bool) -> Any:
    """Return A⁻¹ B, the 1-norms of A's columns, A⁻¹ Probe's largest magnitude, LU and the pivots.

    With `finite`, a non-finite A⁻¹ B raises.
    """
    assert A.rows == A.cols == B.rows == Probe.rows and Probe.shape[1] == 1
    n = A.grid[0]
    p = min(class_count, n)
    S, LU, largest = stack_rows(A, p), lp.zeros_like(A), lp.pages()
    norms = compute_stack_norms(S, p)
    U, _, moves, order, numbers = eliminate(S, p, True)
    Y = substitute_forward(S, U, moves, order, B, p)
    V = substitute_forward(S, U, moves, order, Probe, p)
    above = stack_upper_factor(U, p)
    X = substitute_backward(U, above, Y, p)
    W = substitute_backward(U, above, V, p)
    largest[0] = stacks.find_largest_magnitude(W[:, 0])
    if finite:
        for i in range(n):
            for j in range(X.grid[1]):
                X[i, j] = check_solution(X[i, j])
    pivots, _ = assemble_factors(LU, S, U, numbers, p)
    return X, norms, largest[0], LU, pivots


@shipped_program("stacked.inverse", version=1)
def stacked_inverse(A: lp.Tiles, class_count: int) -> Any:
    """Return A⁻¹, and the 1-norms of the columns of A and of A⁻¹."""
    assert A.rows == A.cols
    n = A.grid[0]
    p = min(class_count, n)
    S, T, Y, Inverse = stack_rows(A, p), lp.zeros_like(A), lp.zeros_like(A), lp.zeros_like(A)
    norms = compute_stack_norms(S, p)
    U, _, moves, order, numbers = eliminate(S, p, True)
    # Y is L⁻¹, whose column j is zero before step j.
    for k in range(n):
        for j in range(k):
            apply_panel(T, Y, S, U, moves, order, k, j, p)
        Y[k, k] = invert_unit_lower(U[k, k])
        for r in range(p):
            T[r, k] = multiply(S[r, k], Y[k, k], alpha=-1)
    above = stack_upper_factor(U, p)
    X = substitute_backward(U, above, Y, p)
    pivots, final_indices, part, total = lp.pages(), lp.pages(), lp.pages(), lp.pages()
    pivots[0], final_indices[0] = stacks.compute_pivots(numbers[n], A.shape[0])
    for i in range(n):
        part[i], Inverse[i, :] = stacks.permute_columns(X[i, :], final_indices[0], A.cols.tile)
    total[0] = merge_norm_list(part[0:n], 1.0)
    return Inverse, norms, total[0]
