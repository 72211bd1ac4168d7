"""Kernels for products, triangular solves and Cholesky factors. Flops count real arithmetic."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lambdapack.kernels import blas
from lambdapack.kernels.blas.options import Shape, apply_trans, get_product_sizes, is_left
from lambdapack.kernels.checks import check
from lambdapack.kernels.definition import kernel, updating_kernel
from lambdapack.kernels.promotion import get_working_dtype, promote_tile, to_scalar
from lambdapack.kernels.summation import is_long_vector_product, multiply_by_blocks
from lambdapack.kernels.tiles import Tile, copy_as, get_memory_order, is_on_gpu, namespace


def _count_product_flops(
    a: Shape, b: Shape, trans_a: str = "N", trans_b: str = "N", **_: Any
) -> float:
    return 2.0 * math.prod(get_product_sizes(a, b, trans_a, trans_b))


def get_product_shape(
    a: Shape, b: Shape, trans_a: str = "N", trans_b: str = "N", **_: Any
) -> Shape:
    return get_product_sizes(a, b, trans_a, trans_b)[:2]


@updating_kernel("a", flops=lambda a, **_: a[0] ** 3 / 3, efficiency=0.7)
def potrf(a: Tile, *, lower: bool = True, offset: int = 0) -> Tile:
    """Return the Cholesky factor of one triangle. `offset` is the tile's first global row."""
    a = promote_tile(a, get_working_dtype(a.dtype))
    status = blas.potrf(a, lower=lower)
    check(_require_positive_definite, offset, status, a.diagonal())
    blas.zero_triangle(a, lower=not lower)
    return a


def _require_positive_definite(offset: int, status: Any, diagonal: np.ndarray) -> None:
    # LAPACK can report success with NaN or infinity on the diagonal.
    finite = np.isfinite(diagonal)
    if status or not finite.all():
        order = min([*np.flatnonzero(~finite)[:1] + 1, int(status) or len(diagonal)])
        raise np.linalg.LinAlgError(
            "the matrix is not positive definite: "
            f"its leading minor of order {offset + order} is not positive"
        )


@updating_kernel(
    "b",
    flops=lambda a, b, side="left", **_: float(a[0]) ** 2 * b[1 if is_left(side) else 0],
    efficiency=0.85,
)
def trsm(
    a: Tile,
    b: Tile,
    *,
    side: str = "left",
    lower: bool = True,
    trans: str = "N",
    unit_diagonal: bool = False,
    alpha: complex = 1,
) -> Tile:
    """Return alpha op(a)⁻¹ b, or alpha b op(a)⁻¹ on the right, from one triangle of a."""
    alpha = to_scalar(alpha)
    b = promote_tile(b, get_working_dtype(a.dtype, b.dtype, type(alpha)))
    if not unit_diagonal and not is_on_gpu(a):
        a = _scale_subnormal_pivots(a, b, is_left(side), trans)
    blas.trsm(a, b, side=side, lower=lower, trans=trans, unit_diagonal=unit_diagonal, alpha=alpha)
    return b


def _scale_subnormal_pivots(a: np.ndarray, b: np.ndarray, left: bool, trans: str) -> np.ndarray:
    """Scale up the equations that have a subnormal pivot: in b, and in a copy of a.

    OpenBLAS multiplies by the reciprocal of each pivot, which would overflow.
    """
    if a.ndim != 2 or b.ndim != 2 or a.shape != (b.shape[not left],) * 2:
        return a  # `blas.trsm` reports this.
    limits = np.finfo(b.dtype)
    is_subnormal = np.abs(a.diagonal()) < 2 * limits.tiny
    if not np.count_nonzero(is_subnormal):
        return a
    a = copy_as(a, b.dtype)
    with np.errstate(all="ignore"):  # The other triangle may hold anything.
        for equations in (a if left == (trans == "N") else a.T, b if left else b.T):
            equations[is_subnormal] *= 2 / limits.eps
    return a


@updating_kernel(
    "c",
    flops=lambda c, a, trans="N", **_: float(c[0]) ** 2 * apply_trans(a, trans)[1],
    efficiency=0.85,
    computes="syrk",
)
def syrk(
    c: Tile, a: Tile, *, alpha: float = 1, beta: float = 1, trans: str = "N", lower: bool = True
) -> Tile:
    """Return beta c + alpha a aᴴ (aᴴ a with trans="C") in one triangle. The other is kept."""
    c = promote_tile(c, get_working_dtype(c.dtype, a.dtype))
    blas.syrk(c, a, alpha=to_scalar(alpha), beta=to_scalar(beta), trans=trans, lower=lower)
    return c


@updating_kernel(
    "c", flops=lambda c, a, b, **options: _count_product_flops(a, b, **options), computes="gemm"
)
def gemm(
    c: Tile,
    a: Tile,
    b: Tile,
    *,
    alpha: complex = 1,
    beta: complex = 1,
    trans_a: str = "N",
    trans_b: str = "N",
) -> Tile:
    """Return beta c + alpha op(a) op(b)."""
    alpha, beta = to_scalar(alpha), to_scalar(beta)
    c = promote_tile(c, get_working_dtype(c.dtype, a.dtype, b.dtype, type(alpha), type(beta)))
    return _accumulate_product(c, a, b, alpha, beta, trans_a, trans_b)


@kernel(flops=_count_product_flops, shapes=get_product_shape, fresh=True, computes="multiply")
def multiply(
    a: Tile, b: Tile, *, alpha: complex = 1, trans_a: str = "N", trans_b: str = "N"
) -> Tile:
    """Return alpha op(a) op(b)."""
    alpha = to_scalar(alpha)
    shape = get_product_shape(a.shape, b.shape, trans_a, trans_b)
    # A conjugated factor is copied unless the result has its memory order.
    order = get_memory_order(b if trans_b == "C" else a)
    c = namespace(a).empty(shape, get_working_dtype(a.dtype, b.dtype, type(alpha)), order=order)
    return _accumulate_product(c, a, b, alpha, 0, trans_a, trans_b)


def _accumulate_product(
    c: Tile, a: Tile, b: Tile, alpha: complex, beta: complex, trans_a: str, trans_b: str
) -> Tile:
    if not (alpha and is_long_vector_product(c, a, b, trans_a, trans_b)):
        blas.gemm(c, a, b, alpha=alpha, beta=beta, trans_a=trans_a, trans_b=trans_b)
        return c
    product = multiply_by_blocks(a, b, trans_a, trans_b)
    with np.errstate(all="ignore"):
        product = product if alpha == 1 else alpha * product
        c[...] = product + (c if beta == 1 else beta * c) if beta else product
    return c
