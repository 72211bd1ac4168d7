"""LAPACK's factorizations of one tile, in place. All but `potrf` are fastest on F-ordered tiles.

A status is an int on the host and a 0-d array on a GPU: pass it to `checks.check`.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from lambdapack.kernels.blas import host
from lambdapack.kernels.blas.backends import get_backend
from lambdapack.kernels.blas.layout import TileLayout, get_layout, get_routine_name
from lambdapack.kernels.blas.options import (
    get_square_size,
    is_left,
    is_set,
    is_transposed,
    require_shape,
)
from lambdapack.kernels.checks import check
from lambdapack.kernels.tiles import Tile, is_on_gpu, namespace


def potrf(a: Tile, *, lower: bool = True) -> Any:
    """Cholesky in one triangle. The status is the failing minor's order, or 0."""
    device = _get_backend("potrf", [a])
    lower = is_set(lower, "lower")
    return device.potrf(a, lower) if get_square_size(a.shape, "potrf") else 0


def zero_triangle(a: Tile, *, lower: bool) -> None:
    """Zero the entries strictly below the diagonal, or strictly above it."""
    device = _get_backend("laset", [a])
    if a.size > 1:
        device.zero_triangle(a, is_set(lower, "lower"))


def getrf(a: Tile) -> tuple[Tile, Any]:
    """LU with partial pivoting. Returns pivots counted from 0, and a status.

    The status is the index of the first zero on U's diagonal, counted from 1, or 0.
    """
    device = _get_backend("getrf", [a])
    return device.getrf(a) if a.size else (namespace(a).zeros(0, "int32"), 0)


def laswp(a: Tile, pivots: Tile, *, reverse: bool = False) -> None:
    """Swap row i with row pivots[i], for each i in turn. `reverse` undoes that."""
    device = _get_backend("laswp", [a])
    if is_on_gpu(pivots) != is_on_gpu(a):
        raise TypeError("NumPy and CuPy tiles cannot be mixed in one call")
    if pivots.ndim != 1 or pivots.dtype.kind not in "iu" or len(pivots) > len(a):
        raise ValueError(f"pivots must be a vector of at most {len(a)} integers")
    if a.size and pivots.size:
        check(_require_pivots_inside, pivots, len(a))
        device.laswp(a, pivots, is_set(reverse, "reverse"))


def _require_pivots_inside(pivots: Tile, rows: int) -> None:
    if np.count_nonzero((pivots < 0) | (pivots >= rows)):
        raise ValueError(f"a pivot is outside the tile's {rows} rows")


def geqrt(a: Tile, *, block: int | None = None) -> Tile:
    """QR: leaves R and the reflectors in a, and returns T, which has `block` rows at most."""
    device = _get_backend("geqrt", [a])
    t = _allocate_t(a, min(a.shape), device.QR_BLOCK if block is None else block)
    if a.size:
        device.geqrt(a, t)
    return t


def gemqrt(v: Tile, t: Tile, c: Tile, *, side: str = "left", trans: str = "N") -> None:
    """c ← op(Q) c, or c op(Q) on the right, for the Q that `geqrt` left in v and t."""
    device = _get_backend("gemqrt", [c], [v, t])
    left, adjoint, count = is_left(side), _is_adjoint(trans, v), _count_reflectors(v, t)
    require_shape(c.shape, (len(v), c.shape[1]) if left else (len(c), len(v)), "c")
    if count > len(v):
        raise ValueError(f"{count} reflectors cannot lie in {len(v)} rows")
    if c.size and count:
        device.gemqrt(v[:, :count], t, c, left, adjoint)


def tpqrt(a: Tile, b: Tile, *, trapezoid: int = 0, block: int | None = None) -> Tile:
    """QR of an upper triangle a on top of b: leaves R in a and the reflectors in b. Returns T.

    The last `trapezoid` rows of b are upper trapezoidal. Entries below either are unchanged.
    """
    device = _get_backend("tpqrt", [a, b])
    size = get_square_size(a.shape, "tpqrt")
    require_shape(b.shape, (len(b), size), "b")
    _check_trapezoid(trapezoid, b)
    t = _allocate_t(a, size, device.QR_BLOCK if block is None else block)
    if b.size:
        device.tpqrt(a, b, t, trapezoid)
    return t


def tpmqrt(
    v: Tile, t: Tile, a: Tile, b: Tile, *, trapezoid: int = 0, side: str = "left", trans: str = "N"
) -> None:
    """Apply op(Q) from `tpqrt` to a on top of b, or from the right to [a, b]."""
    device = _get_backend("tpmqrt", [a, b], [v, t])
    left, adjoint, count = is_left(side), _is_adjoint(trans, v), _count_reflectors(v, t)
    require_shape(v.shape, (len(v), count), "v")
    require_shape(a.shape, (count, b.shape[1]) if left else (len(b), count), "a")
    require_shape(b.shape, (len(v), b.shape[1]) if left else (len(b), len(v)), "b")
    _check_trapezoid(trapezoid, v)
    if a.size and b.size:
        device.tpmqrt(v, t, a, b, trapezoid, left, adjoint)


def _get_backend(name: str, outputs: list[Tile], inputs: list[Tile] | None = None) -> Any:
    """Return the tiles' backend, after validating their types and flags for the routine."""
    return _validate_layouts(name, len(outputs), *map(get_layout, outputs + (inputs or [])))


@functools.lru_cache(maxsize=4096)
def _validate_layouts(name: str, outputs: int, *layouts: TileLayout) -> Any:
    dtype = layouts[0].dtype
    get_routine_name(name, dtype)
    for position, item in enumerate(layouts):
        item.describe_input(position, dtype)
        if position < outputs:
            item.describe_output(position)
            if item.dtype != dtype:
                raise TypeError(f"{name} cannot overwrite both {dtype} and {item.dtype} tiles")
    if get_backend(*layouts) is host:
        return host
    from lambdapack.kernels.blas import cuda_factors

    return cuda_factors


def _allocate_t(a: Tile, count: int, block: int) -> Tile:
    if block < 1:
        raise ValueError(f"block must be at least 1, not {block}")
    return namespace(a).zeros((min(block, count), count), a.dtype, order="F")


def _count_reflectors(v: Tile, t: Tile) -> int:
    block, count = t.shape
    if count > v.shape[1] or not min(1, count) <= block <= count:
        raise ValueError(f"T of shape {t.shape} does not belong to reflectors of shape {v.shape}")
    return count


def _is_adjoint(trans: str, v: Tile) -> bool:
    if trans == "T" and v.dtype.kind == "c":
        raise ValueError('a complex Q takes trans="N" or "C", not "T"')
    return is_transposed(trans)


def _check_trapezoid(trapezoid: int, b: Tile) -> None:
    if not 0 <= trapezoid <= min(b.shape):
        raise ValueError(f"trapezoid must be from 0 to {min(b.shape)}, not {trapezoid}")
