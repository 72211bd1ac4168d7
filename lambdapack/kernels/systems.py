"""Kernels for residuals, inverses and tridiagonal systems."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lambdapack.kernels import blas
from lambdapack.kernels.definition import kernel, updating_kernel
from lambdapack.kernels.elementwise import hermitian
from lambdapack.kernels.norms import list_slabs
from lambdapack.kernels.tiles import Tile, get_memory_order, namespace

#: A larger Hermitian tile is multiplied by halves, which avoids mirroring it.
_MAX_MIRRORED_ORDER = 256
#: A triangle is inverted in this many strips of columns, each at least this wide.
_STRIP_COUNT, _MIN_STRIP_WIDTH = 6, 128


@updating_kernel("c", flops=lambda c, a, x, *_: 2.0 * math.prod(a) * x[1])
def subtract_product(c: Tile, a: Tile, x: Tile, form: str, absolute: bool) -> Tile:
    """Return c − f(a) x, or c − |f(a)| x if `absolute`.

    `form` is "N", "C", or "lower" or "upper" for the Hermitian matrix with that triangle.
    """
    if form in ("lower", "upper"):
        if len(a) > _MAX_MIRRORED_ORDER:
            return _subtract_by_halves(c, a, x, form, absolute)
        a, form = hermitian(a, lower=form == "lower"), "N"
    if not absolute:
        # A matrix product first packs a, which costs more than reading it twice.
        for part in (np.s_[:, :1], np.s_[:, 1:]) if x.shape[1] == 2 else (np.s_[:],):
            blas.gemm(c[part], a, x[part], alpha=-1, trans_a=form)
        return c
    xp, a = namespace(a), a if form == "N" else a.T
    if get_memory_order(a) == "C":
        for part in list_slabs(a):
            blas.gemm(c[part], xp.abs(a[part]), x, alpha=-1)
    else:
        for part in list_slabs(a.T):
            blas.gemm(c, xp.abs(a[:, part]), x[part], alpha=-1)
    return c


def _subtract_by_halves(c: Tile, a: Tile, x: Tile, form: str, absolute: bool) -> Tile:
    halves = slice(len(a) // 2), slice(len(a) // 2, None)
    cols, rows = halves if form == "lower" else halves[::-1]
    subtract_product.function(c[rows], a[rows, cols], x[cols], "N", absolute)
    subtract_product.function(c[cols], a[rows, cols], x[rows], "C", absolute)
    for half in halves:
        subtract_product.function(c[half], a[half, half], x[half], form, absolute)
    return c


@kernel(flops=lambda a: 0.42 * a[0] ** 3, shapes=lambda a: a, fresh=True, efficiency=0.85)
def invert_unit_lower(a: Tile) -> Tile:
    """Return the inverse of a's unit lower triangle, skipping the zeros above the diagonal."""
    n = len(a)
    inverse = namespace(a).eye(n, dtype=a.dtype, order=get_memory_order(a))
    width = max(_MIN_STRIP_WIDTH, -(-n // _STRIP_COUNT))
    for start in range(0, n, width):
        blas.trsm(a[start:, start:], inverse[start:, start : start + width], unit_diagonal=True)
    return inverse


@kernel(flops=lambda row, _: 3 * row[0][0], shapes=lambda row, _: (row[0][0], 3), fresh=True)
def extract_tridiagonal(row: list[Tile], middle: int) -> Tile:
    """Return the subdiagonal, diagonal and superdiagonal as columns. `row[middle]` is diagonal."""
    square = row[middle]
    bands = namespace(square).zeros((len(square), 3), square.dtype)
    bands[1:, 0], bands[:, 1], bands[:-1, 2] = (square.diagonal(k) for k in (-1, 0, 1))
    if middle > 0:
        bands[0, 0] = row[0][0, -1]
    if middle + 1 < len(row):
        bands[-1, 2] = row[-1][-1, 0]
    return bands


@updating_kernel("b", flops=lambda bands, b, _: 200.0 * math.prod(b), order="F", on_host=True)
def gtsv(bands: Tile, b: Tile, finite: bool) -> Tile:
    """Return T⁻¹ b by partial pivoting, where `bands` holds T's three diagonals as columns."""
    below, diagonal, above = (x.astype(b.dtype) for x in (bands[1:, 0], bands[:, 1], bands[:-1, 2]))
    if row := blas.lapack("gtsv", b.dtype, *b.shape, below, diagonal, above, blas.writes(b)):
        raise np.linalg.LinAlgError(f"the matrix is singular: pivot {row - 1} is zero")
    require_finite_solution(not finite or np.isfinite(b).all())
    return b


@updating_kernel("x")
def check_solution(x: Tile) -> Tile:
    """Return `x`. Raises LinAlgError unless it is finite."""
    require_finite_solution(namespace(x).isfinite(x).all())
    return x


def require_finite_solution(is_finite: Any) -> None:
    if not is_finite:
        raise np.linalg.LinAlgError(
            "the solution overflows: the matrix is nearly singular, or too small for its dtype"
        )
