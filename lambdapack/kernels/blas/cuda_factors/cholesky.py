"""Cholesky on a GPU: one call of cuSOLVER, or left-looking panels where emulation is faster."""

from __future__ import annotations

import cupy
from nvmath.bindings import cublas

from lambdapack.kernels.blas.cuda.calls import (
    MAX_SOLVER_ELEMENTS,
    allocate_workspace,
    call_cusolver,
)
from lambdapack.kernels.blas.cuda.copies import stage_in_order
from lambdapack.kernels.blas.layout import get_layout
from lambdapack.kernels.blas.ozaki.contraction import Contraction
from lambdapack.kernels.blas.ozaki.costs import EmulationWorkspace, plan_factorization
from lambdapack.kernels.blas.policy import override_policy
from lambdapack.kernels.blas.products import gemm, syrk
from lambdapack.kernels.blas.recursive import trsm
from lambdapack.kernels.tiles import Tile

PANEL_WIDTH = 1024


def potrf(a: Tile, lower: bool) -> Tile:
    # The transpose of a Hermitian matrix is its conjugate, whose lower factor is Uᵀ.
    a = a if lower else a.T
    blocking = plan_factorization(a, PANEL_WIDTH, is_hermitian=True)
    if blocking is None and a.size <= MAX_SOLVER_ELEMENTS:
        status = cupy.zeros((), "int32")
        _factor_with_cusolver(a, status)
        return status
    blocking = blocking or EmulationWorkspace(PANEL_WIDTH, 0)
    statuses = cupy.zeros(-(-len(a) // PANEL_WIDTH), "int32")
    for start in range(0, len(a), blocking.inner_size):
        block_statuses = statuses[start // PANEL_WIDTH :]
        _factor_columns(
            a[start:, start:], blocking.inner_size, blocking.block_bytes, block_statuses
        )
    first = (statuses != 0).argmax()
    return (statuses[first] + PANEL_WIDTH * first).astype("int32") * (statuses[first] != 0)


def _factor_columns(a: Tile, width: int, block_bytes: int, statuses: Tile) -> None:
    """Factor the first `width` columns, and update the rest of the matrix by them."""
    factor = a[:, :width]
    contraction = Contraction(
        factor, factor, get_layout(a).orders[0], block_bytes, conjugate_right=True
    )

    def update_columns(start: int, stop: int) -> None:
        c, size = a[start:, start:stop], stop - start
        if start and not contraction.update(c, start, start, start, part="lower"):
            top, bottom = a[start:stop, :start], a[stop:, :start]
            with override_policy(workspace_bytes=0):
                syrk(c[:size], top, alpha=-1)
                gemm(c[size:], bottom, top, alpha=-1, trans_b="C")

    for index, start in enumerate(range(0, factor.shape[1], PANEL_WIDTH)):
        stop = min(start + PANEL_WIDTH, len(a))
        update_columns(start, stop)
        diagonal = a[start:stop, start:stop]
        _factor_with_cusolver(diagonal, statuses[index:])
        with override_policy(workspace_bytes=0):
            trsm(diagonal, a[stop:, start:stop], side="right", trans="C")
    if width < len(a):
        update_columns(width, len(a))


def _factor_with_cusolver(a: Tile, status: Tile) -> None:
    # cuSOLVER's upper factorization is slower than its lower one and two transpositions.
    with stage_in_order(a, "F") as matrix:
        problem = cublas.FillMode.LOWER, len(a), matrix, get_layout(matrix).leading["F"]
        work = allocate_workspace("potrf", a.dtype, *problem)
        call_cusolver("potrf", a.dtype, *problem, work, work.size, status)
