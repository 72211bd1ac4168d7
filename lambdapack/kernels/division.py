"""Divides a tall tile by its triangular factor R, through R's inverse where that is as accurate.

OpenBLAS multiplies by a small triangle two to four times as fast as it solves with one.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from lambdapack.kernels import blas
from lambdapack.kernels.definition import updating_kernel
from lambdapack.kernels.promotion import get_working_dtype, promote_tile
from lambdapack.kernels.tiles import Tile, get_memory_order, is_on_gpu

#: From this many rows for each column, inverting R is a small fraction of the work.
MIN_ROWS_PER_COLUMN = 8
#: The maximum factor by which the inverse may amplify rounding errors in a residual column.
MAX_ERROR_GROWTH = 4


def make_divider(r: Tile, row_count: int) -> Callable[[Tile], None]:
    """Return a function that does a ← a r⁻¹ on `row_count` rows in total of r's own matrix."""
    solve = partial(blas.trsm, r, side="right", lower=False)
    if is_on_gpu(r) or row_count < MIN_ROWS_PER_COLUMN * len(r):
        return solve
    inverse = np.eye(len(r), dtype=r.dtype, order=get_memory_order(r))
    solve(inverse)
    if not _estimate_error_growth(r, inverse) <= MAX_ERROR_GROWTH:
        return solve
    return partial(blas.trmm, inverse, side="right", lower=False)


def _estimate_error_growth(r: np.ndarray, inverse: np.ndarray) -> float:
    """Return the maximum ratio of column norms of |r| |r⁻¹| |r| and r, with sums in quadrature."""
    with np.errstate(all="ignore"):
        squares = np.abs(r) ** 2
        squared_norms = squares.sum(axis=0)
        return np.sqrt(squared_norms @ np.abs(inverse) ** 2 @ squares / squared_norms).max()


@updating_kernel("a", flops=lambda a, r: a[0] * float(a[1]) ** 2, efficiency=0.85)
def divide_by_r(a: Tile, r: Tile) -> Tile:
    """Return a r⁻¹, where r approximates the R factor of the matrix that a's rows belong to."""
    a = promote_tile(a, get_working_dtype(a.dtype, r.dtype))
    make_divider(promote_tile(r, a.dtype), len(a))(a)
    return a
