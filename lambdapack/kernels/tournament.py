"""Kernels for LU with tournament pivoting (Grigori, Demmel and Xiang's CALU), tile by tile.

Each tile of a panel selects as many candidate rows as the panel has columns. Sets of candidates are
merged in pairs, by partial pivoting. Rows are numbered from the panel's first.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lambdapack.kernels import blas
from lambdapack.kernels.blas.options import Shape
from lambdapack.kernels.checks import check
from lambdapack.kernels.definition import kernel, updating_kernel
from lambdapack.kernels.dense import trsm
from lambdapack.kernels.pivoting import compute_row_order, count_getrf_flops, factor_stacked
from lambdapack.kernels.tiles import Tile, namespace

#: Partial pivoting bounds L's entries by 1, and tournament pivoting almost always by 5.
MAX_MULTIPLIER = 100


class UnstablePivotsError(np.linalg.LinAlgError):
    """Tournament pivoting gave multipliers much larger than partial pivoting would."""


def select_pivot_rows(candidate_sets: list[Tile]) -> tuple[Tile, Tile]:
    """Return the LU factors of the stacked sets, and the indices of their pivot rows in order."""
    factors, pivots = factor_stacked(candidate_sets)
    return factors, compute_row_order(pivots, len(factors))[: len(pivots)]


def _get_candidate_shapes(rows: int, cols: int) -> tuple[Shape, Shape]:
    return (min(rows, cols), cols), (min(rows, cols),)


@kernel(
    flops=lambda a, first: count_getrf_flops(*a) if a[0] > a[1] else math.prod(a),
    shapes=lambda a, first: _get_candidate_shapes(*a),
    fresh=True,
    efficiency=0.7,
)
def select_pivot_candidates(a: Tile, first: int) -> tuple[Tile, Tile]:
    """Return the pivot candidates of a tile whose first row is `first`, and their row numbers."""
    selected = select_pivot_rows([a])[1] if len(a) > a.shape[1] else namespace(a).arange(len(a))
    return a[selected], selected + first


@kernel(
    flops=lambda a, _, b, __: count_getrf_flops(a[0] + b[0], a[1]),
    shapes=lambda a, _, b, __: _get_candidate_shapes(a[0] + b[0], a[1]),
    fresh=True,
    efficiency=0.7,
)
def merge_pivot_candidates(a: Tile, a_numbers: Tile, b: Tile, b_numbers: Tile) -> tuple[Tile, Tile]:
    """Return the pivot candidates of the union of two sets, and their row numbers."""
    xp, selected = namespace(a), select_pivot_rows([a, b])[1]
    return xp.concatenate([a, b])[selected], xp.concatenate([a_numbers, b_numbers])[selected]


@kernel(
    flops=lambda rows, *_: count_getrf_flops(*rows),
    shapes=lambda rows, _, height, offset: (rows, rows[:1], rows[:1], (2, height)),
    fresh=True,
    efficiency=0.7,
    on_host=True,
)
def finalize_pivots(
    rows: Tile, numbers: Tile, height: int, offset: int
) -> tuple[Tile, Tile, Tile, Tile]:
    """Return the pivot rows' factors, LAPACK's pivots, U's diagonal, and the row moves."""
    factors, selected = select_pivot_rows([rows])
    pivots, moves = _compute_swaps_and_moves(numbers[selected].tolist(), height)
    return factors, pivots + offset, factors.diagonal().copy(), moves


def compute_swaps(pivot_rows: list[int]) -> tuple[np.ndarray, dict[int, int]]:
    """Return the swaps that move `pivot_rows` to the top, and the row at each swapped index."""
    row_at: dict[int, int] = {}
    index_of: dict[int, int] = {}
    pivots = np.empty(len(pivot_rows), np.int32)
    for top, pivot_row in enumerate(pivot_rows):
        index, displaced = index_of.get(pivot_row, pivot_row), row_at.get(top, top)
        row_at[index], row_at[top], index_of[displaced] = displaced, pivot_row, index
        pivots[top] = index
    return pivots, row_at


def _compute_swaps_and_moves(pivot_rows: list[int], height: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the swaps that move `pivot_rows` to the top, and that permutation in two stages.

    Only rows of the top tile move down. So each of its `height` rows is first exchanged with a
    partner in a lower tile (-1 for none), and the top tile is then permuted.
    """
    pivots, row_at = compute_swaps(pivot_rows)
    partners, order = moves = np.stack([np.full(height, -1), np.arange(height)])
    for index, row in row_at.items():
        if index >= height:
            partners[row] = index
        else:
            order[index] = row if row < height else row_at[row]
    return pivots, moves


@kernel(
    flops=lambda top, *_: math.prod(top),
    shapes=lambda top, other, *_: (top, other),
    overwrites=("top", "other"),
    order="C",
    fresh=True,
)
def exchange_rows(top: Tile, other: Tile, moves: Tile, first: int) -> tuple[Tile, Tile]:
    """Exchange rows of `top` with their partners in `other`, whose first row is `first`."""
    partners = moves[0] - first
    (rows,) = namespace(top).nonzero((partners >= 0) & (partners < len(other)))
    top[rows], other[partners[rows]] = other[partners[rows]], top[rows]
    return top, other


@kernel(flops=lambda top, _: math.prod(top), shapes=lambda top, _: top, fresh=True)
def permute_top_tile(top: Tile, moves: Tile) -> Tile:
    """Permute the rows of the top tile after its exchanges."""
    return top[moves[1, : len(top)]]


@updating_kernel("a", flops=lambda a, _: a[0] * a[1] ** 2, efficiency=0.85)
def compute_multipliers(a: Tile, factors: Tile) -> Tile:
    """Return a U⁻¹. Raises if an entry exceeds the bound on multipliers."""
    xp = namespace(a)
    if not len(a):
        return a
    (zeros,) = xp.nonzero(factors.diagonal() == 0)
    if zeros.size:
        # A zero pivot's column holds only rounding errors, or else its multipliers fail the check.
        limits, factors = np.finfo(factors.dtype), xp.triu(factors)
        largest = xp.abs(factors[:, zeros]).max(0)
        factors[zeros, zeros] = xp.maximum(limits.eps * largest, limits.tiny)
    trsm.function(factors, a, side="right", lower=False)
    check(_require_bounded, (xp.abs(a) <= MAX_MULTIPLIER).all())
    return a


def _require_bounded(is_bounded: Any) -> None:
    if not is_bounded:
        raise UnstablePivotsError("tournament pivoting is unstable on this matrix")


@updating_kernel("a", flops=lambda a, factors: max(1, a[0] - factors[0]) * a[1] ** 2)
def write_panel_factors(a: Tile, factors: Tile) -> Tile:
    """Return the panel's top tile: `factors`, above the multipliers of any remaining rows."""
    a[: len(factors)] = factors
    if len(a) > len(factors):
        compute_multipliers.function(a[len(factors) :], factors)
    return a


@updating_kernel("a", flops=lambda a, _: a[0] ** 2 * a[1], efficiency=0.85)
def solve_u_tile(a: Tile, factors: Tile) -> Tile:
    """Return L⁻¹ a, which is a tile of U."""
    blas.trsm(factors[:, : len(a)], a, unit_diagonal=True)
    return a
