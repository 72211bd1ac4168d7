"""The BLAS layer on the host. `blas.cuda_factors` has the same factorizations."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from lambdapack.kernels.blas.capsules import bind_call, load_routine
from lambdapack.kernels.blas.fortran import lapack, reads, writes
from lambdapack.kernels.blas.layout import TileLayout, get_layout
from lambdapack.kernels.tiles import Tile

__all__ = ["bind_call"]

#: Reflectors per block of T.
QR_BLOCK = 64


def _orient_column_major(a: Tile, lower: bool) -> tuple[Tile, str]:
    """Return the tile or its transpose, whichever is column-major, and its `uplo` letter."""
    if get_layout(a).orders[0] == "C":
        a, lower = a.T, not lower
    return a, "L" if lower else "U"


def potrf(a: Tile, lower: bool) -> int:
    a, triangle = _orient_column_major(a, lower)
    return lapack("potrf", a.dtype, triangle, len(a), writes(a))


def zero_triangle(a: Tile, lower: bool) -> None:
    a, triangle = _orient_column_major(a[1:] if lower else a[:, 1:], lower)
    if laset := _bind_laset(get_layout(a), triangle):
        laset(a)
    else:
        lapack("laset", a.dtype, triangle, *a.shape, 0, 0, writes(a))


@functools.lru_cache(maxsize=256)
def _bind_laset(layout: TileLayout, triangle: str) -> Callable[..., None] | None:
    """Return None if the tile must be copied. Marshalling takes as long as zeroing order 300."""
    out = layout.describe_output(0, "F")
    return (
        None
        if out.is_copied
        else bind_call("laset", layout.dtype, (triangle, *layout.shape, 0, 0, out))
    )


def getrf(a: Tile) -> tuple[Tile, int]:
    pivots = np.empty(min(a.shape), get_integer_type())
    info = lapack("getrf", a.dtype, *a.shape, writes(a), pivots)
    return pivots - 1, info


def laswp(a: Tile, pivots: Tile, reverse: bool) -> None:
    if "F" in get_layout(a).leading:
        swaps = pivots.astype(get_integer_type()) + 1
        lapack("laswp", a.dtype, a.shape[1], writes(a), 1, len(swaps), swaps, -1 if reverse else 1)
        return
    # Rows are contiguous here, so swap their indices and then move each row once.
    rows = np.arange(len(a), dtype=float)
    sources = rows.copy()
    laswp(sources[:, None], pivots, reverse)
    (moved,) = np.nonzero(sources != rows)
    a[moved] = a[sources[moved].astype(np.intp)]


def geqrt(a: Tile, t: Tile) -> None:
    work = np.empty(len(t) * a.shape[1], a.dtype)
    lapack("geqrt", a.dtype, *a.shape, len(t), writes(a), writes(t), work)


def gemqrt(v: Tile, t: Tile, c: Tile, left: bool, adjoint: bool) -> None:
    if c.dtype.kind == "f" and get_layout(c).orders[0] == "C":
        c, left, adjoint = c.T, not left, not adjoint
    work = np.empty(len(t) * c.shape[1 if left else 0], c.dtype)
    sizes = (*c.shape, t.shape[1], len(t))
    options = _get_reflection_options(c, left, adjoint)
    lapack("gemqrt", c.dtype, *options, *sizes, reads(v), reads(t), writes(c), work)


def tpqrt(a: Tile, b: Tile, t: Tile, trapezoid: int) -> None:
    work = np.empty(t.size, a.dtype)
    lapack("tpqrt", a.dtype, *b.shape, trapezoid, len(t), writes(a), writes(b), writes(t), work)


def tpmqrt(v: Tile, t: Tile, a: Tile, b: Tile, trapezoid: int, left: bool, adjoint: bool) -> None:
    if b.dtype.kind == "f" and get_layout(b).orders[0] == "C":
        a, b, left, adjoint = a.T, b.T, not left, not adjoint
    work = np.empty(len(t) * b.shape[1 if left else 0], b.dtype)
    sizes = (*b.shape, t.shape[1], trapezoid, len(t))
    options = _get_reflection_options(b, left, adjoint)
    lapack("tpmqrt", b.dtype, *options, *sizes, reads(v), reads(t), writes(a), writes(b), work)


def _get_reflection_options(target: Tile, left: bool, adjoint: bool) -> tuple[str, str]:
    letter = "C" if target.dtype.kind == "c" else "T"
    return "L" if left else "R", letter if adjoint else "N"


@functools.cache
def get_integer_type() -> np.dtype:
    """Return the integer type that this SciPy's LAPACK takes."""
    return load_routine("getrf", np.dtype(float)).parameters[0]
