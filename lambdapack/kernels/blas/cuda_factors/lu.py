"""LU on a GPU: one call of cuSOLVER, or Crout's order of panels where emulation is faster.

In Crout's order each entry is updated once, by a product with a long inner dimension, and each
finished panel of L and U is converted to residues once.
"""

from __future__ import annotations

import cupy

from lambdapack.kernels.blas.cuda.calls import (
    MAX_SOLVER_ELEMENTS,
    allocate_workspace,
    call_cusolver,
)
from lambdapack.kernels.blas.cuda.copies import move_rows, stage_in_order, trace_swaps
from lambdapack.kernels.blas.cuda_factors.lu_panel import factor_panel, select_block_size
from lambdapack.kernels.blas.layout import get_layout
from lambdapack.kernels.blas.ozaki.contraction import Contraction
from lambdapack.kernels.blas.ozaki.costs import EmulationWorkspace, plan_factorization
from lambdapack.kernels.blas.policy import is_accelerated, override_policy
from lambdapack.kernels.blas.products import gemm
from lambdapack.kernels.blas.recursive import trsm
from lambdapack.kernels.tiles import Tile

PANEL_WIDTH = 1024


def getrf(a: Tile) -> tuple[Tile, Tile]:
    pivots = cupy.empty(min(a.shape), "int32")
    blocking = plan_factorization(a, PANEL_WIDTH, is_hermitian=False)
    if blocking is None and a.size <= MAX_SOLVER_ELEMENTS:
        return pivots, _factor_with_cusolver(a, pivots)
    blocking = blocking or EmulationWorkspace(PANEL_WIDTH, 0)
    # Swapping rows of a column-major matrix would waste most of each memory transaction.
    with stage_in_order(a, "C") as matrix:
        for start in range(0, len(pivots), blocking.inner_size):
            stop = min(start + blocking.inner_size, len(pivots))
            _factor_block(matrix, start, stop, blocking.block_bytes, pivots)
    is_zero = a.diagonal() == 0
    return pivots, (is_zero.argmax() + 1).astype("int32") * is_zero.any()


def _factor_block(a: Tile, first: int, last: int, block_bytes: int, pivots: Tile) -> None:
    """Eliminate columns `first` to `last`, and update the rest of the matrix by them."""
    lower, upper = a[:, first:last], a[first:last]
    contraction = Contraction(lower[first:], upper[:, first:].T, "C", block_bytes)

    def update(rows: slice, cols: slice, eliminated: int) -> None:
        c, count = a[rows, cols], eliminated - first
        if count and not contraction.update(c, rows.start - first, cols.start - first, count):
            with override_policy(workspace_bytes=0):
                gemm(c, lower[rows, :count], upper[:count, cols], alpha=-1)

    for start in range(first, last, PANEL_WIDTH):
        stop = min(start + PANEL_WIDTH, last)
        update(slice(start, None), slice(start, stop), start)
        panel_pivots = pivots[start:stop]
        _factor_panel(a[start:, start:stop], panel_pivots)
        moves = trace_swaps(panel_pivots)
        move_rows(a[start:, :start], moves)
        move_rows(a[start:, stop:], moves)
        contraction.left.move_rows(start - first, moves)
        panel_pivots += start
        update(slice(start, stop), slice(stop, None), start)
        with override_policy(workspace_bytes=0):
            trsm(a[start:stop, start:stop], a[start:stop, stop:], unit_diagonal=True)
    update(slice(last, None), slice(last, None), last)


def _factor_panel(panel: Tile, pivots: Tile) -> None:
    if is_accelerated(panel) and (block_size := select_block_size(panel)):
        with override_policy(workspace_bytes=0):
            factor_panel(panel, pivots, block_size)
    else:
        _factor_with_cusolver(panel, pivots)


def _factor_with_cusolver(a: Tile, pivots: Tile) -> Tile:
    """Writes pivots counted from 0, and returns the status."""
    status = cupy.zeros((), "int32")
    with stage_in_order(a, "F") as matrix:
        problem = *a.shape, matrix, get_layout(matrix).leading["F"]
        call_cusolver(
            "getrf",
            a.dtype,
            *problem,
            allocate_workspace("getrf", a.dtype, *problem),
            pivots,
            status,
        )
    pivots -= 1
    return status
