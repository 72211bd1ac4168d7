"""The blocked Householder routines on a GPU, composed from geqrf, gemm, trmm and trsm.

They give LAPACK's storage, so that factors can move between devices.
"""

from __future__ import annotations

import cupy

from lambdapack.kernels.blas.cuda.calls import (
    MAX_SOLVER_ELEMENTS,
    allocate_workspace,
    call_cusolver,
)
from lambdapack.kernels.blas.cuda.copies import copy_matrix, stage_in_order, zero_triangle
from lambdapack.kernels.blas.layout import get_layout
from lambdapack.kernels.blas.ozaki.costs import ProductSize, is_profitable
from lambdapack.kernels.blas.policy import override_policy
from lambdapack.kernels.blas.products import gemm, syrk, trmm
from lambdapack.kernels.blas.recursive import trsm
from lambdapack.kernels.tiles import Tile, copy_as

#: Reflectors per block of T.
QR_BLOCK = 256
#: Emulated products need about this many reflectors at once.
WIDE_BLOCK = 4096


def _create_upper_mask(shape: tuple[int, int], diagonal: int) -> Tile:
    """Return a mask of the elements with column - row ≥ diagonal."""
    return ~cupy.tri(shape[0], shape[1], diagonal - 1, dtype=bool)


def geqrt(a: Tile, t: Tile) -> None:
    count = min(a.shape)
    tau = cupy.empty(count, a.dtype)
    with stage_in_order(a, "F") as matrix:
        start = 0
        while start < count:
            rest = matrix[start:, start:]
            width = _select_wide_block(rest, rest.shape[1] - WIDE_BLOCK, len(t)) or rest.shape[1]
            if len(rest) * width > MAX_SOLVER_ELEMENTS:
                width = max(1, min(WIDE_BLOCK, len(rest), MAX_SOLVER_ELEMENTS // len(rest)))
            _factor_with_cusolver(rest[:, :width], tau[start:])
            if width < rest.shape[1]:
                _apply_wide_block(
                    _copy_reflectors(rest, slice(0, width)), tau[start:], rest[:, width:], True
                )
            start += width
    for block in _list_blocks(t, forward=True):
        _get_t_block(t, block)[...] = _form_t(_copy_reflectors(a, block), tau[block])


def _factor_with_cusolver(a: Tile, tau: Tile) -> None:
    problem = *a.shape, a, get_layout(a).leading["F"]
    work = allocate_workspace("geqrf", a.dtype, *problem)
    call_cusolver("geqrf", a.dtype, *problem, tau, work, work.size, cupy.empty((), "int32"))


def _form_t(v: Tile, tau: Tile) -> Tile:
    """T = (I + D U)⁻¹ D, with D = diag(tau) and U the strict upper triangle of VᴴV.

    Unlike the usual T⁻¹ = D⁻¹ + U, this allows for a tau of 0.
    """
    gram = cupy.zeros((len(tau),) * 2, v.dtype, order="F")
    with override_policy(workspace_bytes=0):
        syrk(gram, v, trans="C", lower=False)
        gram *= tau[:, None]
        factor = cupy.diag(tau).T
        trsm(gram, factor, lower=False, unit_diagonal=True)
    return factor


def _select_wide_block(v: Tile, column_count: int, block: int) -> int:
    """How many of these reflectors to apply together to so many columns by emulation, or 0."""
    width = WIDE_BLOCK // block * block
    # Forming the block's T costs as much as applying it to a quarter of `width` columns.
    if not width or min(v.shape) < width or column_count < 2 * width:
        return 0
    rows = len(v) - width
    size = ProductSize(v.dtype, rows * column_count, width, (rows + column_count) * width)
    return width if is_profitable(size) else 0


def _apply_wide_block(v: Tile, tau: Tile, c: Tile, adjoint: bool) -> None:
    """c ← op(Q) c. V's triangle is multiplied apart, since its zeros would fail the range check."""
    width = v.shape[1]
    weights = cupy.empty((width, c.shape[1]), c.dtype, order=get_layout(c).orders[0])
    copy_matrix(weights, c[:width])
    trmm(v[:width], weights, trans="C")
    gemm(weights, v[width:], c[width:], trans_a="C")
    trmm(_form_t(v, tau[:width]), weights, lower=False, trans="C" if adjoint else "N")
    gemm(c[width:], v[width:], weights, alpha=-1)
    trmm(v[:width], weights)
    c[:width] -= weights


def apply_wide_blocks(v: Tile, t: Tile, c: Tile, adjoint: bool, is_upper: bool) -> bool:
    """c ← op(Q) c for reflectors with explicit ones and zeros. False if T's own blocks are faster.

    `is_upper` says that c is upper triangular and `adjoint` is False, so that zeros are skipped.
    """
    block, count = t.shape
    if not (width := _select_wide_block(v[:, :count], c.shape[1], block)):
        return False
    indices = cupy.arange(count)
    tau, starts = t[indices % block, indices], range(0, count, width)
    for start in starts if adjoint else reversed(starts):
        reflectors = v[start:, start : min(start + width, count)]
        _apply_wide_block(reflectors, tau[start:], c[start:, start * is_upper :], adjoint)
    return True


def gemqrt(v: Tile, t: Tile, c: Tile, left: bool, adjoint: bool) -> None:
    for block in _list_blocks(t, forward=left == adjoint):
        target = c[block.start :] if left else c[:, block.start :]
        _apply_reflectors(
            _copy_reflectors(v, block), _get_t_block(t, block), None, target, left, adjoint
        )


def tpqrt(a: Tile, b: Tile, t: Tile, trapezoid: int) -> None:
    size = len(a)
    stacked = cupy.zeros((size + len(b), size), a.dtype, order="F")
    parts = [
        (a, stacked[:size], _create_upper_mask(a.shape, 0)),
        (b, stacked[size:], _create_upper_mask(b.shape, trapezoid - len(b))),
    ]
    for tile, part, used in parts:
        cupy.copyto(part, tile, where=used)
    geqrt(stacked, t)  # The zeros stay zero, so the top of V is the identity.
    for tile, part, used in parts:
        cupy.copyto(tile, part, where=used)


def tpmqrt(v: Tile, t: Tile, a: Tile, b: Tile, trapezoid: int, left: bool, adjoint: bool) -> None:
    if trapezoid:
        v = cupy.triu(v, trapezoid - len(v))
    for block in _list_blocks(t, forward=left == adjoint):
        head = a[block] if left else a[:, block]
        _apply_reflectors(v[:, block], _get_t_block(t, block), head, b, left, adjoint)


def _list_blocks(t: Tile, forward: bool) -> list[slice]:
    size, count = t.shape
    blocks = [slice(start, min(start + size, count)) for start in range(0, count, size)]
    return blocks if forward else blocks[::-1]


def _get_t_block(t: Tile, block: slice) -> Tile:
    return t[: block.stop - block.start, block]


def _copy_reflectors(v: Tile, block: slice) -> Tile:
    """Return one block of V, with explicit ones and zeros."""
    panel = copy_as(v[block.start :, block], v.dtype, "F")
    top = panel[: panel.shape[1]]
    zero_triangle(top, lower=False)
    cupy.fill_diagonal(top, 1)
    return panel


def _apply_reflectors(
    v: Tile, t: Tile, head: Tile | None, c: Tile, left: bool, adjoint: bool
) -> None:
    """Apply I - V op(T) Vᴴ to c. With a `head`, V has an identity on top, which acts on that."""
    order = get_layout(c).orders[0]
    if head is None:
        w = cupy.zeros((len(t), c.shape[1]) if left else (len(c), len(t)), c.dtype, order=order)
    else:
        w = copy_as(head, c.dtype, order)
    trans = "C" if adjoint else "N"
    if left:
        gemm(w, v, c, trans_a="C")
        trmm(t, w, lower=False, trans=trans)
        gemm(c, v, w, alpha=-1)
    else:
        gemm(w, c, v)
        trmm(t, w, side="right", lower=False, trans=trans)
        gemm(c, w, v, alpha=-1, trans_b="C")
    if head is not None:
        head -= w
