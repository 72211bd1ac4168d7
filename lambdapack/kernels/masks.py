"""Kernels that depend on a tile's position in its matrix, or that scale its rows or columns.

`diagonal` is the offset of the matrix's diagonal in the tile: its first row minus its first column.
"""

from __future__ import annotations

import numpy as np

from lambdapack.kernels import blas
from lambdapack.kernels.definition import updating_kernel
from lambdapack.kernels.elementwise import hermitian
from lambdapack.kernels.promotion import get_working_dtype, promote_tile
from lambdapack.kernels.tiles import Tile, get_memory_order, namespace


def _get_diagonal_index(a: Tile, diagonal: int) -> tuple[Tile, Tile]:
    rows = namespace(a).arange(max(0, -diagonal), min(a.shape[0], a.shape[1] - diagonal))
    return rows, rows + diagonal


@updating_kernel("a")
def add_to_diagonal(a: Tile, alpha: float, diagonal: int = 0) -> Tile:
    """Return a + alpha I."""
    a[_get_diagonal_index(a, diagonal)] += alpha
    return a


@updating_kernel("a")
def keep_triangle(a: Tile, diagonal: int = 0, *, lower: bool, unit_diagonal: bool = False) -> Tile:
    """Return a with zeros outside one triangle."""
    kept, shift = (a, diagonal) if lower else (a.T, -diagonal)
    top, left = max(-shift, 0), max(shift, 0)
    kept[:top] = 0
    if a.dtype.char in "fdFD":
        blas.zero_triangle(kept[top:, left:], lower=False)
    else:
        kept[top:, left:] = namespace(a).tril(kept[top:, left:])
    if unit_diagonal:
        a[_get_diagonal_index(a, diagonal)] = 1
    return a


@updating_kernel("a")
def mirror_triangle(a: Tile, *, lower: bool, conjugate: bool) -> Tile:
    """Return the symmetric or Hermitian matrix that has one triangle of a."""
    if conjugate or a.dtype.kind != "c":
        return hermitian.function(a, lower=lower)
    is_lower = namespace(a).tri(len(a), dtype=bool)
    return namespace(a).where(is_lower if lower else is_lower.T, a, a.T)


@updating_kernel("a")
def ldexp(a: Tile, exponent: int) -> Tile:
    """Return a 2^exponent, even if that power is not representable."""
    a = promote_tile(a, get_working_dtype(a.dtype))
    for part in (a.real, a.imag) if a.dtype.kind == "c" else (a,):
        with np.errstate(over="ignore", under="ignore"):  # An unread triangle may hold anything.
            namespace(a).ldexp(part, exponent, out=part)
    return a


@updating_kernel("a")
def axpby(a: Tile, b: Tile, alpha: float, beta: float) -> Tile:
    """Return alpha a + beta b."""
    a = promote_tile(a, get_working_dtype(a.dtype, b.dtype))
    if alpha != 1:
        a *= alpha
    a += b if beta == 1 else beta * b
    return a


@updating_kernel("a")
def scale_along_axis(a: Tile, weights: Tile, *, axis: int, divide: bool) -> Tile:
    """Multiply or divide the rows (axis 0) or columns (axis 1) by the column `weights`."""
    operation = namespace(a).divide if divide else namespace(a).multiply
    operation(a, weights.T if axis else weights, out=a)
    return a


@updating_kernel("a")
def gather_rows(a: Tile, source: Tile, rows: Tile, offset: int) -> Tile:
    """Set a[r] = matrix[rows[r]] for the rows in `source`, whose first row is `offset`."""
    local_indices = rows[:, 0] - offset
    (found,) = namespace(a).nonzero((local_indices >= 0) & (local_indices < len(source)))
    if len(found) == len(a) and source.dtype == a.dtype:
        # In the source's own memory order, this is one pass.
        if get_memory_order(source) == "F" and source.flags.f_contiguous:
            return source.T.take(local_indices, axis=1).T
        return source[local_indices]
    a[found] = source[local_indices[found]]
    return a


@updating_kernel("a")
def set_permutation_entries(a: Tile, columns: Tile, offset: int) -> Tile:
    """Set a[r, columns[r] - offset] = 1 wherever that column is inside the tile."""
    local_indices = columns[:, 0] - offset
    (rows,) = namespace(a).nonzero((local_indices >= 0) & (local_indices < a.shape[1]))
    a[rows, local_indices[rows]] = 1
    return a
