"""The coefficients of Strassen's algorithm, and its recursion inside one large tile."""

from __future__ import annotations

import math
from typing import Any

from lambdapack.kernels import blas
from lambdapack.kernels.blas.options import Shape, get_product_sizes, require_shape
from lambdapack.kernels.definition import kernel, updating_kernel
from lambdapack.kernels.promotion import get_working_dtype, promote_tile, to_scalar
from lambdapack.kernels.tiles import Tile, get_memory_order, namespace

#: Quadrants, each with its sign. The first sign is positive.
Terms = tuple[tuple[tuple[int, int], int], ...]

NW, NE, SW, SE = (0, 0), (0, 1), (1, 0), (1, 1)
#: For each product: the terms of its left factor, of its right factor, and where it is added.
SCHEME: tuple[tuple[Terms, Terms, Terms], ...] = (
    (((NW, 1), (SE, 1)), ((NW, 1), (SE, 1)), ((NW, 1), (SE, 1))),
    (((SW, 1), (SE, 1)), ((NW, 1),), ((SW, 1), (SE, -1))),
    (((NW, 1),), ((NE, 1), (SE, -1)), ((NE, 1), (SE, 1))),
    (((SE, 1),), ((SW, 1), (NW, -1)), ((NW, 1), (SW, 1))),
    (((NW, 1), (NE, 1)), ((SE, 1),), ((NE, 1), (NW, -1))),
    (((SW, 1), (NW, -1)), ((NW, 1), (NE, 1)), ((SE, 1),)),
    (((NE, 1), (SE, -1)), ((SW, 1), (SE, 1)), ((NW, 1),)),
)

#: Below this, a level's additions cost more than the product that it saves.
MIN_QUADRANT_SIZE = 1024


@kernel(
    flops=lambda *tiles, signs: len(tiles) * math.prod(tiles[0]),
    shapes=lambda *tiles, signs: tiles[0],
    fresh=True,
)
def add_signed(*tiles: Tile, signs: tuple[int, ...]) -> Tile:
    """Return the sum of two or more `tiles` times `signs`, of which the first must be 1."""
    return _sum_into(_allocate_like(tiles[0], *tiles), tiles, signs)


def _count_flops(c: Shape, a: Shape, b: Shape, levels: int, **options: Any) -> float:
    sizes = get_product_sizes(a, b, options.get("trans_a", "N"), options.get("trans_b", "N"))
    return 2.0 * math.prod(sizes) * (7 / 8) ** _count_levels(sizes, levels)


@updating_kernel("c", flops=_count_flops)
def strassen_gemm(
    c: Tile,
    a: Tile,
    b: Tile,
    *,
    levels: int,
    alpha: complex = 1,
    beta: complex = 1,
    trans_a: str = "N",
    trans_b: str = "N",
) -> Tile:
    """As `gemm`, with at most `levels` levels of Strassen's algorithm."""
    alpha, sizes = to_scalar(alpha), get_product_sizes(a.shape, b.shape, trans_a, trans_b)
    require_shape(c.shape, sizes[:2], "c")
    c = promote_tile(c, get_working_dtype(c.dtype, a.dtype, b.dtype, type(alpha)))
    _multiply_recursively(
        c, a, b, _count_levels(sizes, levels), alpha, to_scalar(beta), trans_a, trans_b
    )
    return c


def _count_levels(sizes: tuple[int, ...], levels: int) -> int:
    if levels and all(size % 2 == 0 and size >= 2 * MIN_QUADRANT_SIZE for size in sizes):
        return 1 + _count_levels(tuple(size // 2 for size in sizes), levels - 1)
    return 0


def _multiply_recursively(
    c: Tile, a: Tile, b: Tile, depth: int, alpha: complex, beta: complex, *trans: str
) -> None:
    if not depth:
        blas.gemm(c, a, b, alpha=alpha, beta=beta, trans_a=trans[0], trans_b=trans[1])
        return
    if beta != 1:
        c[...] = beta * c if beta else 0
    left, right, product = (_allocate_like(_get_quadrant(x, NW), c) for x in (a, b, c))
    for left_terms, right_terms, uses in SCHEME:
        x = _form_factor(left, a, left_terms, trans[0])
        y = _form_factor(right, b, right_terms, trans[1])
        if len(uses) == 1:
            _multiply_recursively(_get_quadrant(c, uses[0][0]), x, y, depth - 1, alpha, 1, *trans)
            continue
        _multiply_recursively(product, x, y, depth - 1, alpha, 0, *trans)
        for position, sign in uses:
            _sum_into(_get_quadrant(c, position), [_get_quadrant(c, position), product], [1, sign])


def _form_factor(scratch: Tile, x: Tile, terms: Terms, trans: str) -> Tile:
    tiles = [_get_quadrant(x, index if trans == "N" else index[::-1]) for index, _ in terms]
    return tiles[0] if len(tiles) == 1 else _sum_into(scratch, tiles, [sign for _, sign in terms])


def _get_quadrant(x: Tile, position: tuple[int, int]) -> Tile:
    return x[tuple(slice(n * size // 2, (n + 1) * size // 2) for n, size in zip(position, x.shape))]


def _allocate_like(like: Tile, *operands: Tile) -> Tile:
    dtype = get_working_dtype(*(tile.dtype for tile in operands))
    return namespace(like).empty(like.shape, dtype, order=get_memory_order(like))


def _sum_into(out: Tile, tiles: Any, signs: Any) -> Tile:
    xp, total = namespace(out), tiles[0]
    for tile, sign in zip(tiles[1:], signs[1:]):
        total = (xp.add if sign > 0 else xp.subtract)(total, tile, out=out, dtype=out.dtype)
    return out
