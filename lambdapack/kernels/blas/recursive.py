"""Halves a triangle until most of the work is gemm, which is faster than a library's trsm."""

from __future__ import annotations

from typing import Any

from lambdapack.kernels.blas import products
from lambdapack.kernels.blas.layout import get_layout
from lambdapack.kernels.blas.policy import is_accelerated
from lambdapack.kernels.tiles import Tile

#: The largest triangle, and the most right-hand sides, left to the library's trsm. A single
#: one goes to trsv, which has a single thread, and so is halved only from a larger size.
_LEAF, _VECTOR_LEAF = 192, 1024
#: On a GPU, trsv solves for this many right-hand sides in turn faster than trsm does for all.
_MAX_GPU_VECTORS = 2


def trsm(
    a: Tile,
    b: Tile,
    *,
    side: str = "left",
    lower: bool = True,
    trans: str = "N",
    unit_diagonal: bool = False,
    alpha: complex = 1,
) -> None:
    """b ← alpha op(a)⁻¹ b, or alpha b op(a)⁻¹ on the right, for a triangular a.

    This is substitution by blocks. Nothing is inverted, so it is backward stable.
    """
    whole = products.bind_triangular(
        "trsm", get_layout(b), get_layout(a), side, lower, trans, unit_diagonal, alpha
    )
    if side == "left" and b.shape[1] <= _MAX_GPU_VECTORS and alpha == 1 and is_accelerated(b):
        for vector in b.T[:, :, None]:
            products.bind_trsv(get_layout(vector), get_layout(a), lower, trans, unit_diagonal)(
                vector, a
            )
        return
    is_small = len(a) <= _LEAF or 1 < min(b.shape) <= _LEAF or b.size == 0
    is_small |= side == "left" and b.shape[1] == 1 and len(a) <= _VECTOR_LEAF
    if get_layout(b).is_on_gpu and not is_small:
        from lambdapack.kernels.blas.ozaki.products import is_split_faster

        is_small = not is_split_faster(b, len(a))
    if is_small or alpha == 0:
        whole(b, a)
        return
    half = -(-len(a) // 32) * 16  # A multiple of the micro-kernels' widths.
    first, second = slice(half), slice(half, None)
    coupling = a[second, first] if lower else a[first, second]
    left = side == "left"
    if (bool(lower) == (trans == "N")) != left:
        first, second = second, first
    solved, rest = (b[first], b[second]) if left else (b[:, first], b[:, second])
    options: dict[str, Any] = {
        "side": side,
        "lower": lower,
        "trans": trans,
        "unit_diagonal": unit_diagonal,
    }
    trsm(a[first, first], solved, alpha=alpha, **options)
    if left:
        products.gemm(rest, coupling, solved, alpha=-1, beta=alpha, trans_a=trans)
    else:
        products.gemm(rest, solved, coupling, alpha=-1, beta=alpha, trans_b=trans)
    trsm(a[second, second], rest, **options)
