"""Kernels for QR on stacks, in addition to the Householder kernels for one panel.

A merge takes a triangle or a head from each row class, and combines that of class `root` with each
of the others in turn. A class that has no rows left passes an empty one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lambdapack.kernels.blas.options import Shape
from lambdapack.kernels.definition import kernel
from lambdapack.kernels.householder import (
    apply_pair,
    apply_pair_adjoint,
    factor_pair,
    get_t_shape,
    require_finite_r,
)
from lambdapack.kernels.tiles import Tile, copy_as


def _list_other_classes(parts: Sequence[Any], root: int) -> list[int]:
    return [index for index in range(len(parts)) if index != root]


def _get_merge_shapes(triangles: list[Shape], root: int) -> tuple[list[Shape], list[Shape], Shape]:
    others = [triangles[index] for index in _list_other_classes(triangles, root)]
    return others, [get_t_shape(triangles[root][1])] * len(others), triangles[root]


def _count_merged_rows(parts: list[Shape], root: int) -> int:
    return sum(shape[0] for shape in parts) - parts[root][0]


@kernel(
    flops=lambda parts, root: 2 / 3 * _count_merged_rows(parts, root) * parts[root][1] ** 2,
    shapes=_get_merge_shapes,
    fresh=True,
    efficiency=factor_pair.efficiency,
)
def merge_triangles(triangles: list[Tile], root: int) -> tuple[list[Tile], list[Tile], Tile]:
    """Return v and t for each class other than `root`, and the R of all `triangles`."""
    triangles = [copy_as(triangle, triangle.dtype, "F") for triangle in triangles]
    r, vs, ts = triangles[root], [], []
    for index in _list_other_classes(triangles, root):
        v, t, r = factor_pair.function(r, triangles[index])
        vs.append(v)
        ts.append(t)
    return vs, ts, r


@kernel(
    flops=lambda v, t, heads, root, _: (
        2.0 * _count_merged_rows(heads, root) * math.prod(heads[root])
    ),
    shapes=lambda v, t, heads, *_: heads,
    fresh=True,
    efficiency=apply_pair.efficiency,
)
def apply_merge(
    vs: list[Tile], ts: list[Tile], heads: list[Tile], root: int, adjoint: bool
) -> list[Tile]:
    """Apply the Q of `merge_triangles`, or its Qᴴ, to the head of each class."""
    heads = [copy_as(head, head.dtype, "F") for head in heads]
    pairs = list(zip(vs, ts, _list_other_classes(heads, root)))
    apply = apply_pair_adjoint if adjoint else apply_pair
    for v, t, index in pairs if adjoint else reversed(pairs):
        heads[root], heads[index] = apply.function(v, t, heads[root], heads[index])
    return heads


def _get_head_shape(stack: Shape, top: int, width: int) -> Shape:
    return min(width, stack[0] - top), stack[1]


@kernel(
    flops=lambda *args: math.prod(_get_head_shape(*args)),
    shapes=lambda stack, top, width: (stack, _get_head_shape(stack, top, width)),
    overwrites="stack",
    fresh=True,
)
def copy_head(stack: Tile, top: int, width: int) -> tuple[Tile, Tile]:
    """Return `stack`, so that its next update needs no copy, and up to `width` rows from `top`."""
    return stack, copy_as(stack[top : top + width], stack.dtype)


def _get_split_shapes(stack: Shape, count: int, height: int, _: bool) -> tuple[Shape, list[Shape]]:
    return stack, [(min(height, count - top), stack[1]) for top in range(0, count, height)]


@kernel(
    flops=lambda stack, count, *_: count * stack[1],
    shapes=_get_split_shapes,
    overwrites="stack",
    fresh=True,
)
def split_leading_rows(stack: Tile, count: int, height: int, is_r: bool) -> tuple[Tile, list[Tile]]:
    """Return `stack` with its first `count` rows zeroed, and those rows in tiles of `height`.

    With `is_r`, the tiles belong to R and must be finite.
    """
    rows = stack[:count]
    tiles = [copy_as(rows[top : top + height], rows.dtype) for top in range(0, count, height)]
    if is_r:
        require_finite_r(rows)
    rows[...] = 0
    return stack, tiles
