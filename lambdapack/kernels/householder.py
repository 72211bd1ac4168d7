"""Householder kernels for QR by a reduction tree. The diagonal of every R is real and nonnegative.

A factor Q is a pair: `v` holds the reflectors, and `t` is LAPACK's T with an extra row, which holds
the signs factored out of R's rows. `top` and `left` are the first row and column used of a tile.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lambdapack.kernels import blas
from lambdapack.kernels.blas.options import Shape
from lambdapack.kernels.blas.policy import is_accelerated
from lambdapack.kernels.checks import check
from lambdapack.kernels.definition import kernel, updating_kernel
from lambdapack.kernels.promotion import get_working_dtype, promote_tile
from lambdapack.kernels.tiles import Tile, copy_as, copy_into, namespace, stack

#: The number of reflectors that are applied together.
BLOCK_SIZE = 192


def get_t_shape(count: int) -> Shape:
    return min(BLOCK_SIZE, count) + 1, count


def _get_panel_shapes(a: Shape, top: int, left: int, width: int) -> tuple[Shape, Shape, Shape]:
    count = min(a[0] - top, width)
    return (a[0] - top, width), get_t_shape(count), (count, width)


@kernel(
    flops=lambda a, top, left, width: 2.0 * width**2 * max(a[0] - top - width / 3, 1),
    shapes=_get_panel_shapes,
    fresh=True,
    efficiency=0.55,
)
def factor_panel(a: Tile, top: int, left: int, width: int) -> tuple[Tile, Tile, Tile]:
    """Return v, t and R of `width` columns of a. R is a trapezoid if a has fewer rows."""
    v = copy_as(a[top:, left : left + width], get_working_dtype(a.dtype), "F")
    t = blas.geqrt(v, block=BLOCK_SIZE)
    r = copy_as(v[:width], v.dtype)
    blas.zero_triangle(v[:width], lower=False)
    namespace(v).fill_diagonal(v[:width], 1)
    return v, *_extract_signs(t, r)


@kernel(
    flops=lambda upper, lower: 2 / 3 * upper[1] ** 3,
    shapes=lambda upper, lower: (lower, get_t_shape(upper[1]), upper),
    overwrites=("upper", "lower"),
    order="F",
    fresh=True,
    efficiency=0.3,
)
def factor_pair(upper: Tile, lower: Tile) -> tuple[Tile, Tile, Tile]:
    """Return v, t and R of a triangle stacked on a triangle or a trapezoid."""
    t = blas.tpqrt(upper, lower, trapezoid=len(lower), block=BLOCK_SIZE)
    return lower, *_extract_signs(t, upper)


def _extract_signs(t: Tile, r: Tile) -> tuple[Tile, Tile]:
    xp = namespace(r)
    signed = xp.empty((len(t) + 1, t.shape[1]), t.dtype, order="F")
    signed[:-1] = t
    signed[-1] = xp.where(r.diagonal().real < 0, -1, 1)
    _apply_signs(signed, r)
    blas.zero_triangle(r, lower=True)
    return signed, r


def _apply_signs(t: Tile, rows: Tile) -> None:
    # Infinite input makes NaN here, which is reported when it reaches R.
    with np.errstate(invalid="ignore"):
        rows *= t[-1].real[:, None]


def _apply_reflectors(v: Tile, t: Tile, c: Tile, trans: str, upper: bool = False) -> None:
    """Do the work of gemqrt, which copies the rows of c singly and is slow on some strides.

    `upper` says that c is upper triangular and `trans` is "N", so that zeros can be skipped.
    """
    if is_accelerated(c):
        from lambdapack.kernels.blas.cuda_factors.qr import apply_wide_blocks

        if apply_wide_blocks(v, t[:-1], c, trans == "C", upper):
            return
    block, count = len(t) - 1, t.shape[1]
    starts = range(0, count, block or 1)
    order = "F" if c.dtype.kind == "c" else "C"  # The faster, where no conjugate needs a copy.
    for start in starts if trans == "C" else reversed(starts):
        stop = min(start + block, count)
        reflectors, rows = v[start:, start:stop], c[start:, start * upper :]
        weights = namespace(c).empty((stop - start, rows.shape[1]), c.dtype, order=order)
        blas.gemm(weights, reflectors, rows, beta=0, trans_a="C")
        blas.trmm(t[: stop - start, start:stop], weights, lower=False, trans=trans)
        blas.gemm(rows, reflectors, weights, alpha=-1)


def form_explicit_q(v: Tile, t: Tile, columns: int) -> Tile:
    """Return the first `columns` columns of a panel's Q: at least one for each reflector."""
    q = namespace(v).eye(len(v), columns, dtype=v.dtype, order="F")
    namespace(v).fill_diagonal(q[: t.shape[1]], t[-1])
    _apply_reflectors(v, t, q, "N", upper=True)
    return q


def _count_reflection_flops(v: Shape, columns: int) -> float:
    return 4.0 * v[0] * v[1] * columns * (1 - min(v) / (2 * max(*v, 1)))


@kernel(
    flops=lambda v, t, c, top, left: _count_reflection_flops(v, c[1] - left),
    shapes=lambda v, t, c, top, left: (c, (t[1], c[1] - left)),
    overwrites="c",
    fresh=True,
    efficiency=0.9,
)
def apply_panel_adjoint(v: Tile, t: Tile, c: Tile, top: int, left: int) -> tuple[Tile, Tile]:
    """Apply a panel's Qᴴ to c. Also return its head: a copy of the rows level with R."""
    c = promote_tile(c, get_working_dtype(c.dtype, v.dtype))
    _apply_reflectors(v, t, c[top:, left:], "C")
    head = c[top : top + t.shape[1], left:]
    _apply_signs(t, head)
    return c, copy_as(head, c.dtype)


@updating_kernel(
    "c", flops=lambda v, t, c, head, top: _count_reflection_flops(v, c[1]), efficiency=0.9
)
def apply_panel(v: Tile, t: Tile, c: Tile, head: Tile, top: int) -> Tile:
    """Write `head` into c and apply a panel's Q: the inverse of `apply_panel_adjoint`."""
    c = promote_tile(c, get_working_dtype(c.dtype, v.dtype))
    c[top : top + len(head)] = head
    _apply_signs(t, c[top : top + len(head)])
    _apply_reflectors(v, t, c[top:], "N")
    return c


_PAIR_DECLARATIONS: dict[str, Any] = {
    "flops": lambda v, t, upper, lower: 2.0 * v[1] ** 2 * upper[1],
    "shapes": lambda v, t, upper, lower: (upper, (v[0], upper[1])),
    "order": "F",
    "fresh": True,
    "efficiency": 0.65,
}


@kernel(overwrites=("upper", "lower"), **_PAIR_DECLARATIONS)
def apply_pair_adjoint(v: Tile, t: Tile, upper: Tile, lower: Tile) -> tuple[Tile, Tile]:
    """Apply a pair's Qᴴ to two heads."""
    blas.tpmqrt(v, t[:-1], upper, lower, trapezoid=len(v), trans="C")
    _apply_signs(t, upper)
    return upper, lower


@kernel(overwrites="upper", **_PAIR_DECLARATIONS)
def apply_pair(v: Tile, t: Tile, upper: Tile, lower: Tile) -> tuple[Tile, Tile]:
    """Apply a pair's Q to a head and the first rows of a tile, which gives two heads."""
    lower = copy_as(lower[: len(v)], lower.dtype, "F")
    _apply_signs(t, upper)
    blas.tpmqrt(v, t[:-1], upper, lower, trapezoid=len(v))
    return upper, lower


@updating_kernel("a", flops=lambda a, block, top, left: math.prod(block))
def write_block(a: Tile, block: Tile, top: int, left: int) -> Tile:
    """Return a with `block` written at row `top` and column `left`."""
    a = promote_tile(a, get_working_dtype(a.dtype, block.dtype))
    copy_into(a[top : top + block.shape[0], left : left + block.shape[1]], block)
    return a


@kernel(
    flops=lambda tiles, top, count: count * tiles[0][1],
    shapes=lambda tiles, top, count: (count, tiles[0][1]),
    fresh=True,
)
def take_rows(tiles: list[Tile], top: int, count: int) -> Tile:
    """Return `count` rows of a tile slice, from row `top`."""
    return copy_as(stack(tiles)[top : top + count], tiles[0].dtype)


@updating_kernel("a")
def finish_triangle(a: Tile, diagonal: int) -> Tile:
    """Zero a tile of R below the diagonal that starts in row `diagonal`. Check it is finite."""
    if diagonal < len(a):
        blas.zero_triangle(a[max(diagonal, 0) :, max(-diagonal, 0) :], lower=True)
        a[:, : max(-diagonal, 0)] = 0
    require_finite_r(a)
    return a


def require_finite_r(r: Tile) -> None:
    check(_require_finite, namespace(r).isfinite(r).all())


def _require_finite(is_finite: Any) -> None:
    if not is_finite:
        raise np.linalg.LinAlgError("R overflows: a column's norm is too large for the dtype")
