"""Level-3 BLAS on tiles of either memory order, in place.

A row-major tile is the transpose of a column-major one, so each routine rewrites its equation
until Fortran can compute it without a copy. The rewritten call depends only on layouts and
options, and is cached as a function of the tiles. An output must not overlap an input.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from lambdapack.kernels.blas.backends import get_backend, load_cuda
from lambdapack.kernels.blas.layout import BlasOperand, TileLayout, get_layout
from lambdapack.kernels.blas.options import (
    apply_trans,
    get_product_sizes,
    get_square_size,
    is_left,
    is_set,
    is_transposed,
    require_shape,
)
from lambdapack.kernels.blas.policy import get_policy, is_accelerated
from lambdapack.kernels.tiles import Tile, copy_as, copy_into

type BoundCall = Callable[..., None]
_cached = functools.lru_cache(maxsize=4096)


def gemm(
    c: Tile,
    a: Tile,
    b: Tile,
    *,
    alpha: complex = 1,
    beta: complex = 1,
    trans_a: str = "N",
    trans_b: str = "N",
) -> None:
    """c ← alpha op(a) op(b) + beta c. With beta 0, c is not read."""
    target = get_layout(c)
    call = _bind_gemm(target, get_layout(a), get_layout(b), alpha, beta, trans_a, trans_b)
    if not (
        target.is_on_gpu
        and _has_fast_paths()
        and _emulate_gemm(c, a, b, alpha, beta, trans_a, trans_b)
    ):
        call(c, a, b)


def _has_fast_paths() -> bool:
    policy = get_policy()
    return policy.is_accelerated or policy.is_forced


def _emulate_gemm(
    c: Tile, a: Tile, b: Tile, alpha: complex, beta: complex, trans_a: str, trans_b: str
) -> bool:
    from lambdapack.kernels.blas.ozaki.products import emulate_product

    def multiply_natively(inner: slice, beta: complex) -> None:
        x, y = _slice_inner(a, inner, trans_a == "N"), _slice_inner(b, inner, trans_b != "N")
        _bind_gemm(get_layout(c), get_layout(x), get_layout(y), alpha, beta, trans_a, trans_b)(
            c, x, y
        )

    factors = a if trans_a == "N" else a.T, b.T if trans_b == "N" else b
    conjugated = trans_a == "C", trans_b == "C"
    return emulate_product(c, factors, conjugated, alpha, beta, "whole", multiply_natively)


def _slice_inner(factor: Tile, inner: slice, is_columns: bool) -> Tile:
    return factor[:, inner] if is_columns else factor[inner]


def syrk(
    c: Tile, a: Tile, *, alpha: float = 1, beta: float = 1, trans: str = "N", lower: bool = True
) -> None:
    """One triangle of c ← alpha op(a) op(a)ᴴ + beta c. This is herk for complex tiles."""
    target = get_layout(c)
    call = _bind_syrk(target, get_layout(a), alpha, beta, trans, lower)
    if not (
        target.is_on_gpu and _has_fast_paths() and _accelerate_syrk(c, a, alpha, beta, trans, lower)
    ):
        call(c, a)


def _accelerate_syrk(c: Tile, a: Tile, alpha: float, beta: float, trans: str, lower: bool) -> bool:
    from lambdapack.kernels.blas.ozaki.products import emulate_product

    def multiply_natively(inner: slice, beta: complex) -> None:
        x = _slice_inner(a, inner, trans == "N")
        _bind_syrk(get_layout(c), get_layout(x), alpha, beta, trans, lower)(c, x)

    factor, conjugated = (a, (False, True)) if trans == "N" else (a.T, (True, False))
    part: Literal["lower", "upper"] = "lower" if lower else "upper"
    if emulate_product(c, (factor, factor), conjugated, alpha, beta, part, multiply_natively):
        return True
    if done := is_accelerated(c) and load_cuda().split_long_syrk(c, a, alpha, beta, trans, lower):
        multiply_natively(slice(done, None), 1)
    return bool(done)


def trmm(
    a: Tile,
    b: Tile,
    *,
    side: str = "left",
    lower: bool = True,
    trans: str = "N",
    unit_diagonal: bool = False,
    alpha: complex = 1,
) -> None:
    """b ← alpha op(a) b, or alpha b op(a) on the right, for a triangular a."""
    bind_triangular("trmm", get_layout(b), get_layout(a), side, lower, trans, unit_diagonal, alpha)(
        b, a
    )


@_cached
def _bind_gemm(
    c: TileLayout,
    a: TileLayout,
    b: TileLayout,
    alpha: complex,
    beta: complex,
    trans_a: str,
    trans_b: str,
) -> BoundCall:
    m, n, k = get_product_sizes(a.shape, b.shape, trans_a, trans_b)
    require_shape(c.shape, (m, n), "c")
    out = _describe_output(c, conjugated=[x for x, t in ((a, trans_a), (b, trans_b)) if t == "C"])
    left, left_op = _describe_factor(a, 1, trans_a, c, out)
    right, right_op = _describe_factor(b, 2, trans_b, c, out)
    if n == 1 and k > 0 and out.order == "F" and right_op != "C":
        # The step between a vector's elements is the leading dimension of its 1×k reading.
        x = b.describe_input(2, c.dtype, "C" if trans_b == "N" else "F")
        sizes = (m, k) if left_op == "N" else (k, m)
        return _bind_with_copies(
            "gemv", (c, a, b), left_op, *sizes, alpha, left, x, beta, c.describe_output(0, "C")
        )
    if out.order == "C":  # cᵀ = op(b)ᵀ op(a)ᵀ
        left, left_op, right, right_op, m, n = right, right_op, left, left_op, n, m
    return _bind_with_copies(
        "gemm", (c, a, b), left_op, right_op, m, n, k, alpha, left, right, beta, out
    )


@_cached
def _bind_syrk(
    c: TileLayout, a: TileLayout, alpha: float, beta: float, trans: str, lower: bool
) -> BoundCall:
    n, k = apply_trans(a.shape, trans)
    require_shape(c.shape, (n, n), "c")
    if trans == "T" and a.dtype.kind == "c":
        raise ValueError('the update is Hermitian for complex tiles: use trans="C", not "T"')
    if alpha.imag or beta.imag:
        raise ValueError("alpha and beta must be real, to keep the result Hermitian")
    is_complex = c.dtype.kind == "c"
    out = _describe_output(c, conjugated=[a])
    factor = a.describe_input(1, c.dtype, out.order if is_complex else None)
    transposed = is_transposed(trans) != (factor.order == "C")
    op = "N" if not transposed else "C" if is_complex else "T"
    return _bind_with_copies(
        "herk", (c, a), _get_uplo(lower, out), op, n, k, alpha, factor, beta, out
    )


@_cached
def bind_triangular(
    name: str,
    b: TileLayout,
    a: TileLayout,
    side: str,
    lower: bool,
    trans: str,
    unit: bool,
    alpha: complex,
) -> BoundCall:
    """Return trsm or trmm as a function of b and a."""
    size = get_square_size(a.shape, name)
    require_shape(b.shape, (size, b.shape[1]) if is_left(side) else (b.shape[0], size), "b")
    if (name, side, b.shape[1], alpha) == ("trsm", "left", 1, 1) and not b.is_on_gpu:
        return bind_trsv(b, a, lower, trans, unit)
    out = _describe_output(b, conjugated=[a] if trans == "C" else [])
    triangle, op = _describe_factor(a, 1, trans, b, out)
    flipped = out.order == "C"
    return _bind_with_copies(
        name,
        (b, a),
        "L" if is_left(side) != flipped else "R",
        _get_uplo(lower, triangle),
        op,
        _get_diag(unit),
        *(b.shape[::-1] if flipped else b.shape),
        alpha,
        triangle,
        out,
    )


@_cached
def bind_trsv(b: TileLayout, a: TileLayout, lower: bool, trans: str, unit: bool) -> BoundCall:
    triangle = a.describe_input(1, b.dtype)
    by_rows = triangle.order == "C"
    op = trans if is_transposed(trans) and not by_rows else "T" if by_rows and trans == "N" else "N"
    options = _get_uplo(lower, triangle), op, _get_diag(unit)
    solve = _bind_with_copies(
        "trsv", (b, a), *options, a.shape[0], triangle, b.describe_output(0, "C")
    )
    if not (by_rows and trans == "C" and b.dtype.kind == "c"):
        return solve

    def solve_conjugated(x: Tile, t: Tile) -> None:
        np.conjugate(x, out=x)
        solve(x, t)
        np.conjugate(x, out=x)

    return solve_conjugated


def _describe_output(c: TileLayout, conjugated: Sequence[TileLayout]) -> BlasOperand:
    """Describe c. If it has both orders, select the one that avoids copying a factor."""
    if c.dtype.kind == "c":
        for order in c.orders:
            if all(order in factor.leading for factor in conjugated):
                return c.describe_output(0, order)
    return c.describe_output(0)


def _describe_factor(
    a: TileLayout, position: int, trans: str, c: TileLayout, out: BlasOperand
) -> tuple[BlasOperand, str]:
    """Return an input and its `trans` letter. The equation is transposed for a row-major `out`."""
    if trans == "C" and a.dtype.kind == "c":
        # BLAS cannot conjugate without transposing, so the two orders have to agree.
        return a.describe_input(position, c.dtype, out.order), "C"
    operand = a.describe_input(position, c.dtype, out.order if out.order in a.leading else None)
    return operand, "T" if is_transposed(trans) != (operand.order != out.order) else "N"


def _get_uplo(lower: bool, operand: BlasOperand) -> str:
    return "L" if is_set(lower, "lower") != (operand.order == "C") else "U"


def _get_diag(unit: bool) -> str:
    return "U" if is_set(unit, "unit_diagonal") else "N"


def _bind_with_copies(name: str, layouts: Sequence[TileLayout], *arguments: Any) -> BoundCall:
    """Return a call on tiles with these layouts, the output first, that makes any needed copies."""
    dtype = layouts[0].dtype
    call = get_backend(*layouts).bind_call(name, dtype, arguments)
    if 0 in layouts[0].shape:
        return lambda *tiles: None
    staged = [item for item in arguments if isinstance(item, BlasOperand) and item.is_copied]
    if not staged:
        return call

    def call_on_copies(*tiles: Tile) -> None:
        copies = list(tiles)
        for operand in staged:
            copies[operand.position] = copy_as(tiles[operand.position], dtype, operand.order)
        call(*copies)
        if copies[0] is not tiles[0]:
            copy_into(tiles[0], copies[0])

    return call_on_copies
