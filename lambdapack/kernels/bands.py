"""Kernels that reduce a matrix to band form, one panel of columns at a time.

The matrix is stored as whole columns of tiles. Its updates are deferred: the current matrix is the
stored one minus Σ left rightᴴ over the pending pairs. Every array ends at the matrix's last row or
column, so arrays of different lengths are aligned at their ends. `remaining` is the number of
columns from an array's first to the matrix's last.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from lambdapack.kernels import blas
from lambdapack.kernels.blas.options import Shape
from lambdapack.kernels.definition import kernel
from lambdapack.kernels.elementwise import hermitian
from lambdapack.kernels.spectra import require_convergence
from lambdapack.kernels.tiles import (
    Tile,
    copy_as,
    get_stacked_shape,
    namespace,
    private_copy,
    stack,
)

#: Decorators for products with few columns, and for the steps of a panel's QR.
_thin_kernel = functools.partial(kernel, fresh=True, efficiency=0.8)
_panel_kernel = functools.partial(kernel, fresh=True, efficiency=0.5)


def _get_last_rows(x: Tile, rows: int) -> Tile:
    return x[len(x) - rows :]


def _allocate_zeros(like: Tile, rows: int, cols: int) -> Tile:
    return namespace(like).zeros((rows, cols), like.dtype, order="F")


def _multiply_matrices(a: Tile, b: Tile, trans_a: str = "N") -> Tile:
    product = _allocate_zeros(a, a.shape[trans_a == "C"], b.shape[1])
    blas.gemm(product, a, b, trans_a=trans_a)
    return product


def _stack_horizontally(parts: list[Tile]) -> Tile:
    """Concatenate `parts` horizontally, each trimmed to the row count of the last."""
    return stack([_get_last_rows(part, len(parts[-1])).T for part in parts], "C").T


def _count_elements(shapes: list[Shape]) -> int:
    return sum(map(math.prod, shapes))


def _factor_below_gap(panel: Tile, gap: int) -> tuple[Tile, Tile]:
    """Factor `panel[gap:]` by QR, leaving R in place. Return v and y, where Q = I − y vᴴ."""
    below = panel[gap:]
    v, y = _allocate_zeros(panel, *panel.shape), _allocate_zeros(panel, *panel.shape)
    if count := min(below.shape):
        t = blas.geqrt(below, block=count)
        v[gap:, :count] = below[:, :count]
        xp, top = namespace(v), v[gap : gap + count, :count]
        top[...] = xp.tril(top, -1) + xp.eye(count, dtype=v.dtype)
        blas.gemm(y[:, :count], v[:, :count], xp.triu(t))
    return v, y


def _extract_band(panel: Tile, band: int) -> Tile:
    """Return an array whose row t is column t of `panel`, from the diagonal to `band` below it."""
    xp, width = namespace(panel), panel.shape[1]
    padded = _allocate_zeros(panel, band + width, width)
    padded[: len(panel)] = panel[: band + width]
    t = xp.arange(width)[:, None]
    return padded[t + xp.arange(band + 1), t]


def _subtract_pair(block: Tile, left: Tile, right: Tile, remaining: int) -> None:
    right_rows = _get_last_rows(right, remaining)[: block.shape[1]]
    blas.gemm(block, _get_last_rows(left, len(block)), right_rows, alpha=-1, trans_b="C")


def _compute_updated_panel(
    column: Tile, lefts: list[Tile], rights: list[Tile], start: int, width: int, remaining: int
) -> Tile:
    panel = copy_as(column[start:, start : start + width], column.dtype, "F")
    for left, right in zip(lefts, rights):
        _subtract_pair(panel, left, right, remaining)
    return panel


def _count_panel_flops(
    column: Shape, lefts: list[Shape], _: Any, start: int, width: int, *__: Any
) -> float:
    return width * (2.0 * _count_elements(lefts) + 6.0 * width * (column[0] - start))


def _sum_partial_products(parts: list[Tile], subtrahend: Tile) -> Tile:
    total = -subtrahend
    for part in parts:
        total[len(total) - len(part) :] += part
    return total


@kernel(
    flops=lambda tiles, **_: 100.0 * _count_elements(tiles),
    shapes=lambda tiles, **_: get_stacked_shape(tiles),
    fresh=True,
)
def stack_column(tiles: list[Tile], *, mirrored: bool = False) -> Tile:
    """Stack `tiles` in one array. With `mirrored`, the first is made Hermitian from below."""
    column = stack(private_copy(tiles, "F"))
    if mirrored:
        hermitian.function(column[: len(tiles[0])])
    return column


@kernel(flops=_count_elements, shapes=get_stacked_shape, fresh=True)
def concatenate(parts: list[Tile]) -> Tile:
    return namespace(parts[0]).concatenate(parts)


@_thin_kernel(
    flops=lambda lefts, rights, y, rows: (
        2.0 * y[1] * (_count_elements(lefts) + _count_elements(rights))
    ),
    shapes=lambda lefts, rights, y, rows: (rows, y[1]),
)
def multiply_pending(lefts: list[Tile], rights: list[Tile], y: Tile, rows: int) -> Tile:
    """Return the last `rows` rows of Σ left rightᴴ y."""
    total = _allocate_zeros(y, rows, y.shape[1])
    for left, right in zip(lefts, rights):
        weights = _multiply_matrices(_get_last_rows(right, len(y)), y, "C")
        blas.gemm(total, _get_last_rows(left, rows), weights)
    return total


@kernel(
    flops=lambda parts: 100.0 * _count_elements(parts),
    shapes=lambda parts: (parts[-1][0], sum(part[1] for part in parts)),
    fresh=True,
)
def merge_pending(parts: list[Tile]) -> Tile:
    return _stack_horizontally(parts) if len(parts) > 1 else private_copy(parts[0])


@kernel(
    flops=lambda column, left, right, _: (
        min(column[0], left[0]) * column[1] * (2.0 * left[1] + 100)
    ),
    shapes=lambda column, left, right, _: (min(column[0], left[0]), column[1]),
    fresh=True,
)
def apply_pending(column: Tile, left: Tile, right: Tile, remaining: int) -> Tile:
    """Return `column` minus left rightᴴ, without its finished rows."""
    column = private_copy(_get_last_rows(column, min(len(column), len(left))), "F")
    _subtract_pair(column, left, right, remaining)
    return column


@_panel_kernel(
    flops=_count_panel_flops,
    shapes=lambda column, lefts, rights, start, width, band: (
        *[(column[0] - start - width, width)] * 2,
        (width, band + 1),
    ),
)
def reflect_hermitian(
    column: Tile, lefts: list[Tile], rights: list[Tile], start: int, width: int, band: int
) -> tuple[Tile, Tile, Tile]:
    """Return a panel's block reflector I − y vᴴ as v and y, and its part of the band."""
    panel = _compute_updated_panel(column, lefts, rights, start, width, len(column) - start)
    v, y = _factor_below_gap(panel, band)
    return v[width:], y[width:], _extract_band(panel, band)


def _count_hermitian_product_flops(column: Shape, y: Shape) -> float:
    rows, cols = (size - max(0, column[0] - y[0]) for size in column)
    return 2.0 * cols * (2 * rows - cols) * y[1]


@_thin_kernel(
    flops=_count_hermitian_product_flops,
    shapes=lambda column, y: (min(column[0], y[0]), y[1]),
)
def multiply_hermitian_column(column: Tile, y: Tile) -> Tile:
    """Return the terms of A y from one column of the lower triangle and from its adjoint."""
    done = max(0, len(column) - len(y))
    column = column[done:, done:]
    rows, width = column.shape
    y, product = _get_last_rows(y, rows), _allocate_zeros(y, rows, y.shape[1])
    blas.gemm(product[:width], column, y, trans_a="C")
    blas.gemm(product[width:], column[width:], y[:width])
    return product


@_panel_kernel(
    flops=lambda v, y, parts, _: 4.0 * v[0] * v[1] ** 2 + 20.0 * _count_elements(parts),
    shapes=lambda v, *_: ((v[0], 2 * v[1]),) * 2,
)
def form_hermitian_pair(v: Tile, y: Tile, parts: list[Tile], pending: Tile) -> tuple[Tile, Tile]:
    """Return the two-sided update as a pending pair. A y is the sum of `parts` minus `pending`."""
    w = _sum_partial_products(parts, pending)
    blas.gemm(w, v, _multiply_matrices(y, w, "C"), alpha=-0.5)
    return _stack_horizontally([v, w]), _stack_horizontally([w, v])


@_panel_kernel(
    flops=_count_panel_flops,
    shapes=lambda column, lefts, rights, start, width, _: (
        (column[0] - start, width),
        (column[0] - start, 2 * width),
        (width, width),
    ),
)
def reflect_columns(
    column: Tile, lefts: list[Tile], rights: list[Tile], start: int, width: int, remaining: int
) -> tuple[Tile, Tile, Tile]:
    """Return u and [y, I], where Q = I − y uᴴ, and R of a panel. I selects the next rows."""
    panel = _compute_updated_panel(column, lefts, rights, start, width, remaining)
    u, y = _factor_below_gap(panel, 0)
    xp = namespace(panel)
    identity = xp.eye(*y.shape, dtype=y.dtype, order="F")
    return u, _stack_horizontally([y, identity]), xp.triu(panel[:width])


@_thin_kernel(
    flops=lambda column, y, done: float(y[0] * y[1] * (column[1] - done)),
    shapes=lambda column, y, done: (column[1] - done, y[1]),
)
def multiply_adjoint_column(column: Tile, y: Tile, done: int) -> Tile:
    """Return the rows of Aᴴ [y, I] that belong to `column`, except the first `done`."""
    column, width = _get_last_rows(column, len(y))[:, done:], y.shape[1] // 2
    product = _allocate_zeros(y, column.shape[1], 2 * width)
    blas.gemm(product[:, :width], column, y[:, :width], trans_a="C")
    product[:, width:] = column[:width].conj().T
    return product


@_panel_kernel(
    flops=lambda u, r, parts, pending, _: 8.0 * pending[0] * u[1] ** 2,
    shapes=lambda u, r, parts, pending, band: (
        (pending[0], 2 * u[1]),
        (pending[0], u[1]),
        (u[1], band + 1),
    ),
)
def reflect_rows(
    u: Tile, r: Tile, parts: list[Tile], pending: Tile, band: int
) -> tuple[Tile, Tile, Tile]:
    """Factor a panel's rows by LQ. Return its pending pair's right factor, y and the band of Aᴴ."""
    width = len(r)
    products = namespace(u).concatenate(parts) - pending
    w = products[:, :width]
    panel = _allocate_zeros(u, width + len(w), width)
    panel[:width], panel[width:] = r.conj().T, products[:, width:]
    blas.gemm(panel[width:], w, u[:width], alpha=-1, trans_b="C")
    v, y = _factor_below_gap(panel, band)
    return _stack_horizontally([w, v[width:]]), y[width:], _extract_band(panel, band)


@_thin_kernel(
    flops=lambda column, y, rows, done, _: 2.0 * rows * (column[1] - done) * y[1],
    shapes=lambda column, y, rows, *_: (rows, y[1]),
)
def multiply_column(column: Tile, y: Tile, rows: int, done: int, remaining: int) -> Tile:
    """Return the terms of the last `rows` rows of A y from `column[:, done:]`."""
    column = _get_last_rows(column, rows)[:, done:]
    return _multiply_matrices(column, _get_last_rows(y, remaining - done)[: column.shape[1]])


@_panel_kernel(
    flops=lambda u, right, y, parts, _: 4.0 * u[0] * u[1] ** 2 + 20.0 * _count_elements(parts),
    shapes=lambda u, right, y, parts, pending: (pending[0], 2 * u[1]),
)
def form_left_factor(u: Tile, right: Tile, y: Tile, parts: list[Tile], pending: Tile) -> Tile:
    """Return a pending pair's left factor. Σ `parts` − `pending` is A y before the panel's QR."""
    x, width = _sum_partial_products(parts, pending), u.shape[1]
    blas.gemm(x, u[width:], _multiply_matrices(right[:, :width], y, "C"), alpha=-1)
    return _stack_horizontally([u, x])


def _count_bulge_chasing_flops(parts: list[Shape], **_: Any) -> float:
    n, diagonals = get_stacked_shape(parts)
    return float(n) ** 2 * (6 * diagonals + 60)


_band_kernel = kernel(
    flops=_count_bulge_chasing_flops,
    shapes=lambda parts: get_stacked_shape(parts)[:1],
    fresh=True,
    efficiency=0.1,
    on_host=True,
)


def _prepare_band_arguments(parts: list[Tile]) -> tuple[Any, np.ndarray, np.ndarray, Any]:
    """Return LAPACK's lower band storage, two real output vectors, and a dummy matrix argument."""
    band = np.concatenate(parts).T
    real = np.finfo(band.dtype).dtype
    unused = blas.writes(np.zeros((1, 1), band.dtype))
    return band, np.zeros(band.shape[1], real), np.zeros(band.shape[1], real), unused


@_band_kernel
def compute_band_eigenvalues(parts: list[Tile]) -> Tile:
    """Return the eigenvalues of a Hermitian band matrix in ascending order."""
    band, d, e, unused = _prepare_band_arguments(parts)
    n, work = len(d), np.empty(len(d), band.dtype)
    sizes = (n, min(len(band), n) - 1)
    blas.lapack("hbtrd", band.dtype, "N", "L", *sizes, blas.writes(band), d, e, unused, work)
    require_convergence(blas.lapack("sterf", d.dtype, n, d, e))
    return d


@_band_kernel
def compute_band_singular_values(parts: list[Tile]) -> Tile:
    """Return the singular values of a band matrix in descending order."""
    band, d, e, unused = _prepare_band_arguments(parts)
    n = len(d)
    work = [np.empty(2 * n, band.dtype)] + [np.empty_like(d)] * (band.dtype.kind == "c")
    sizes = (n, n, 0, min(len(band), n) - 1, 0)
    blas.lapack("gbbrd", band.dtype, "N", *sizes, blas.writes(band), d, e, *[unused] * 3, *work)
    unused_real = [blas.writes(np.zeros((1, 1), d.dtype))] * 3
    real_work = np.empty(4 * n, d.dtype)
    status = blas.lapack("bdsqr", d.dtype, "U", n, 0, 0, 0, d, e, *unused_real, real_work)
    require_convergence(status)
    return d
