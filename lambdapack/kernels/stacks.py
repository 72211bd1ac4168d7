"""Kernels for LU on stacks. A stack holds the tiles of one row class in one column of tiles.

Tile row i is in class i modulo the number of classes. Rows never move between classes: a step
removes its pivot rows from their stacks, so the heights of stacks depend on the data. The declared
shapes assume that the classes supply pivot rows in proportion to their candidates.

A class's `moves` have a column for each of its pivot rows: the row's index in the stack, and the
index of the row that replaces it.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lambdapack.kernels import blas
from lambdapack.kernels.blas.options import Shape
from lambdapack.kernels.definition import kernel, updating_kernel
from lambdapack.kernels.dense import trsm
from lambdapack.kernels.pivoting import compute_row_order, count_getrf_flops
from lambdapack.kernels.tiles import Tile, get_stacked_shape, private_copy, stack
from lambdapack.kernels.tournament import UnstablePivotsError, compute_swaps, select_pivot_rows


def count_elements(tiles: list[Shape], *_: Any) -> int:
    return sum(map(math.prod, tiles))


def list_split_shapes(shape: Shape, length: int, axis: int) -> list[Shape]:
    """Return the shapes of the tiles that `split_tiles` returns."""
    lengths = (min(length, shape[axis] - start) for start in range(0, shape[axis], length))
    return [(shape[0], part) if axis else (part, shape[1]) for part in lengths]


def split_tiles(matrix: Tile, length: int, axis: int) -> list[Tile]:
    """Return contiguous tiles of a row-major `matrix`, with `length` entries along `axis`."""
    starts = range(length, matrix.shape[axis], length)
    return list(map(np.ascontiguousarray, np.split(matrix, starts, axis)))


@kernel(flops=count_elements, shapes=get_stacked_shape, fresh=True)
def stack_tiles(tiles: list[Tile]) -> Tile:
    """Return `tiles` in one new row-major matrix."""
    return stack(private_copy(tiles, "C"))


def _get_pivot_shapes(candidates: list[Shape], *_: Any) -> tuple[Shape, Shape, list[Shape], Shape]:
    total, width = get_stacked_shape(candidates)
    count = min(total, width)
    stops = np.cumsum([0, *(shape[0] for shape in candidates)]) * count // max(1, total)
    return (count, width), (count,), [(2, int(part)) for part in np.diff(stops)], (count,)


@kernel(
    flops=lambda candidates, *_: count_getrf_flops(*get_stacked_shape(candidates)),
    shapes=_get_pivot_shapes,
    fresh=True,
    efficiency=0.7,
)
def choose_pivots(
    candidates: list[Tile], indices: list[Tile], offset: int, require_invertible: bool
) -> tuple[Tile, Tile, list[Tile], Tile]:
    """Return the pivot rows' factors, U's diagonal, each class's moves, and the pivot order.

    `indices` locate the candidates in their stacks. The pivot order permutes the rows that the
    classes remove, once they are concatenated. `offset` is the first pivot's number.
    """
    factors, selected = select_pivot_rows(candidates)
    # OpenBLAS reports a NaN as the pivot without swapping it to the diagonal.
    if not np.isfinite(factors).all():
        raise UnstablePivotsError("tournament pivoting overflows on this matrix")
    factors, diagonal = private_copy(factors[: len(selected)], "C"), factors.diagonal().copy()
    if require_invertible:
        require_nonzero_pivots(diagonal, offset)
    ascending, starts = np.sort(selected), np.cumsum([0, *map(len, indices)])
    removed = np.split(np.concatenate(indices)[ascending], ascending.searchsorted(starts[1:-1]))
    return factors, diagonal, list(map(_compute_moves, removed)), ascending.searchsorted(selected)


def require_nonzero_pivots(diagonal: np.ndarray, offset: int = 0) -> None:
    if not diagonal.all():
        index = offset + np.argmin(diagonal != 0)
        raise np.linalg.LinAlgError(f"the matrix is singular: pivot {index} is zero")


def _compute_moves(removed: np.ndarray) -> np.ndarray:
    """Return moves that fill the `removed` rows from the top, which is then dropped."""
    moves, count = np.stack([removed, removed]), len(removed)
    is_kept = np.ones(count, bool)
    is_kept[removed[removed < count]] = False
    moves[1, removed >= count] = np.flatnonzero(is_kept)
    return moves


def _get_removal_shapes(rows: Shape, moves: Shape) -> tuple[Shape, Shape]:
    return (max(0, rows[0] - moves[-1]), *rows[1:]), (moves[-1], *rows[1:])


@kernel(
    flops=lambda rows, moves: 2 * moves[-1] * rows[-1],
    shapes=_get_removal_shapes,
    overwrites="rows",
    order="C",
    fresh=True,
)
def remove_rows(rows: Tile, moves: Tile) -> tuple[Tile, Tile]:
    """Return a stack without its pivot rows, and those rows."""
    removed = rows[moves[0]]
    rows[moves[0]] = rows[moves[1]]
    return rows[len(removed) :], removed


@kernel(
    flops=lambda removed, _, factors: float(factors[0]) ** 2 * removed[0][1],
    shapes=lambda removed, _, factors: (factors[0], removed[0][1]),
    fresh=True,
    efficiency=0.85,
)
def solve_pivot_rows(removed: list[Tile], order: Tile, factors: Tile) -> Tile:
    """Return L⁻¹ times the pivot rows that the classes removed, in pivot `order`."""
    rows = np.concatenate(removed)[order]
    blas.trsm(factors[:, : len(rows)], rows, unit_diagonal=True)
    return rows


@updating_kernel("rows", flops=lambda rows, _, solved: 2.0 * rows[0] * math.prod(solved), order="C")
def update_stack(rows: Tile, multipliers: Tile, solved: Tile) -> Tile:
    """Return rows − multipliers solved."""
    if len(rows):
        blas.gemm(rows, multipliers, solved, alpha=-1)
    return rows


@kernel(
    flops=lambda rows, factors: float(factors[0]) ** 2 * rows[1],
    shapes=lambda rows, factors: ((max(0, rows[0] - factors[0]), rows[1]), (factors[0], rows[1])),
    overwrites="rows",
    order="C",
    fresh=True,
    efficiency=0.85,
)
def solve_last_rows(rows: Tile, factors: Tile) -> tuple[Tile, Tile]:
    """Return a stack without its last tile, and U⁻¹ times that tile."""
    start = len(rows) - len(factors)
    return rows[:start], trsm.function(factors, rows[start:].copy(), lower=False)


@kernel(flops=lambda count, *_: count, shapes=lambda count, *_: (count,), fresh=True)
def list_rows_by_class(count: int, height: int, class_count: int) -> Tile:
    """Return the numbers of `count` rows in the order of their stacks."""
    return np.argsort(np.arange(count) // height % class_count, stable=True).astype(np.int32)


@kernel(flops=lambda numbers, *_: 10 * numbers[0], shapes=lambda numbers, *_: numbers, fresh=True)
def record_pivot_rows(
    numbers: Tile, moves: list[Tile], order: Tile, offset: int, height: int
) -> Tile:
    """Return row numbers after a step: the pivot rows so far, and then those of each stack."""
    remaining = numbers[offset:].copy()
    starts = (remaining // height % len(moves)).searchsorted(range(1, len(moves)))
    kept, removed = zip(*map(remove_rows.function, np.split(remaining, starts), moves))
    return np.concatenate([numbers[:offset], np.concatenate(removed)[order], *kept])


@kernel(
    flops=lambda _, count: 1000.0 * count,
    shapes=lambda numbers, count: ((count,), numbers),
    fresh=True,
)
def compute_pivots(numbers: Tile, count: int) -> tuple[Tile, Tile]:
    """Return LAPACK's pivots for the first `count` row `numbers`, and each row's final index."""
    pivots = compute_swaps(numbers[:count].tolist())[0]
    return pivots, np.argsort(compute_row_order(pivots, len(numbers))).astype(np.int32)


@kernel(
    flops=lambda upper, _, numbers, *__: numbers[0] * upper[0][1],
    shapes=lambda upper, _, numbers, __, height: list_split_shapes(
        (numbers[0], upper[0][1]), height, 0
    ),
    fresh=True,
)
def assemble_column(
    upper: list[Tile], multipliers: list[Tile], numbers: Tile, final_indices: Tile, height: int
) -> list[Tile]:
    """Return a column of the factors in LAPACK's row order, in tiles of `height` rows.

    `numbers` are the row numbers after the step that computed the stacks of `multipliers`.
    """
    column = np.empty((len(numbers), upper[0].shape[1]), upper[0].dtype)
    start = sum(map(len, upper))
    np.concatenate(upper, out=column[:start])
    for rows in multipliers:
        column[final_indices[numbers[start : start + len(rows)]]] = rows
        start += len(rows)
    return split_tiles(column, height, 0)


def _list_row_shapes(row: list[Shape], width: int) -> list[Shape]:
    return list_split_shapes((row[0][0], sum(shape[1] for shape in row)), width, 1)


@kernel(flops=count_elements, shapes=_list_row_shapes, fresh=True)
def retile_row(row: list[Tile], width: int) -> list[Tile]:
    """Return a row of tiles in tiles of `width` columns."""
    return split_tiles(np.hstack(row), width, 1)


@kernel(
    flops=count_elements,
    shapes=lambda row, indices, width: (indices, _list_row_shapes(row, width)),
    fresh=True,
)
def permute_columns(row: list[Tile], indices: Tile, width: int) -> tuple[Tile, list[Tile]]:
    """Return the 1-norms of the columns `indices` of a row of tiles, and those columns."""
    matrix = np.hstack(row).take(indices, axis=1)
    with np.errstate(over="ignore"):
        return np.abs(matrix).sum(0, dtype=float), split_tiles(matrix, width, 1)


@kernel(flops=count_elements, shapes=lambda tiles: (), fresh=True)
def find_largest_magnitude(tiles: list[Tile]) -> float:
    """Return the largest magnitude in a column of tiles, or NaN if it contains one."""
    return float(np.abs(np.concatenate(tiles)).max())
