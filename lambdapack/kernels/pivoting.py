"""Kernels for LU with partial pivoting, on tile slices that form a column.

Pivots are LAPACK's, as zero-based rows of the whole matrix. `offset` is a slice's first row.
Columns are stored row-major, in which swapping rows is cheap.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lambdapack.kernels import blas
from lambdapack.kernels.blas.options import Shape
from lambdapack.kernels.blas.policy import is_accelerated
from lambdapack.kernels.definition import kernel, updating_kernel
from lambdapack.kernels.promotion import get_working_dtype, promote_tile
from lambdapack.kernels.tiles import (
    Tile,
    get_memory_order,
    get_stacked_shape,
    is_on_gpu,
    namespace,
    private_copy,
    split,
    stack,
)


def count_getrf_flops(rows: int, cols: int) -> float:
    short, long = sorted((rows, cols))
    return short**2 * (long - short / 3)


def compute_row_order(pivots: Tile, rows: int) -> Tile:
    """Return the original index of the row at each index, after the swaps in `pivots`."""
    order = namespace(pivots).arange(rows, dtype=float)
    blas.laswp(order[:, None], pivots)
    return order.astype("int32")


def factor_stacked(tiles: list[Tile]) -> tuple[Tile, Tile]:
    """Return the LU factors of the stacked `tiles`, in a new matrix, and the pivots."""

    def stack_copy() -> Tile:
        # The GPU's panels are row-major, and it converts other orders itself.
        matrix = stack(private_copy(tiles, "K" if is_accelerated(tiles[0]) else "F"))
        return promote_tile(matrix, get_working_dtype(matrix.dtype))

    matrix = stack_copy()
    pivots, _ = blas.getrf(matrix)
    if is_on_gpu(matrix):
        return matrix, pivots
    limits = np.finfo(matrix.dtype)
    if any(matrix[j:, j].any() for j in np.flatnonzero(np.abs(matrix.diagonal()) < limits.tiny)):
        # OpenBLAS neither swaps nor divides by a subnormal pivot. Scaling columns changes only U.
        matrix = stack_copy()
        shifts = np.clip(-np.frexp(np.abs(matrix).max(0))[1], 0, limits.maxexp - 2)
        scales = np.ldexp(limits.dtype.type(1), shifts)
        matrix *= scales
        pivots, _ = blas.getrf(matrix)
        in_u = ~np.tri(len(matrix), len(scales), -1, bool)
        np.multiply(matrix, 1 / scales, out=matrix, where=in_u)
    return matrix, pivots


def _get_panel_shapes(panel: list[Shape], offset: int) -> Any:
    count = min(get_stacked_shape(panel))
    return panel, (count,), (count,)


@kernel(
    flops=lambda panel, offset: count_getrf_flops(*get_stacked_shape(panel)),
    shapes=_get_panel_shapes,
    fresh=True,
    efficiency=0.7,
)
def factor_panel(panel: list[Tile], offset: int) -> tuple[list[Tile], Tile, Tile]:
    """Return the factors, the pivots and U's diagonal."""
    matrix, pivots = factor_stacked(panel)
    # Products are faster with multipliers in the columns' own order.
    if len(panel) > 1 and get_memory_order(matrix) == "F":
        matrix = private_copy(matrix, "C")
    return split(matrix, panel), pivots + offset, matrix.diagonal().copy()


def _count_update_flops(column: list[Shape], *_: Any) -> float:
    rows, cols = column[0]
    return (2.0 * get_stacked_shape(column)[0] - rows) * rows * cols


@updating_kernel("column", flops=_count_update_flops, order="C")
def update_column(column: list[Tile], panel: list[Tile], pivots: Tile, offset: int) -> list[Tile]:
    """Apply a factored panel's swaps and elimination. The top tile becomes part of U."""
    matrix = promote_tile(stack(column, "C"), panel[0].dtype)
    pivots, count = pivots - offset, len(pivots)
    order = compute_row_order(pivots, len(matrix))
    # A separate array, so that the final result does not keep the whole buffer alive.
    top = matrix[order[:count]]
    matrix[pivots] = matrix[order[pivots]]
    blas.trsm(panel[0][:, :count], top, unit_diagonal=True)
    below = split(matrix, column)[1:]
    if below and panel[0].base is not None and panel[0].base is panel[-1].base:
        blas.gemm(matrix[count:], stack(panel[1:]), top, alpha=-1)
    else:  # The panel's tiles are separate arrays, and stacking them costs more than it saves.
        for tile, multipliers in zip(below, panel[1:]):
            blas.gemm(tile, multipliers, top, alpha=-1)
    return [top, *below]


@updating_kernel("column", flops=lambda column, *_: math.prod(get_stacked_shape(column)), order="C")
def apply_later_swaps(column: list[Tile], pivots: Tile, offset: int) -> list[Tile]:
    """Apply the row swaps of later panels to `column`. `pivots` are the whole matrix's."""
    matrix, done = stack(column, "C"), len(column[0])
    blas.laswp(matrix[done:], pivots[offset + done :] - (offset + done))
    return split(matrix, column)
