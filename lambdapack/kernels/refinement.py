"""Kernels for a step of iterative refinement, on whole columns of vectors."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from lambdapack.kernels.blas.options import Shape
from lambdapack.kernels.definition import kernel, updating_kernel
from lambdapack.kernels.dense import multiply, trsm
from lambdapack.kernels.norms import compute_vector_norms
from lambdapack.kernels.stacks import count_elements, list_split_shapes, split_tiles
from lambdapack.kernels.systems import subtract_product
from lambdapack.kernels.tiles import Tile, is_on_gpu

#: The probe has converged at this residual. For a singular matrix its residual stays near 1.
PROBE_TOLERANCE = 1e-4


class StepReport(NamedTuple):
    """The state after a step. The last column of the vectors is the probe."""

    #: The largest size of a correction relative to its column of x, in the last two steps.
    previous_change: float
    change: float
    #: The norm of the probe's residual, and the largest magnitude in its solution.
    probe_residual: float
    probe_magnitude: float
    #: The ∞-norm of a, and the componentwise backward error.
    norm: float
    backward_error: float


def find_column_maxima(columns: Tile) -> Tile:
    return (
        compute_vector_norms(columns, np.inf, 0) if is_on_gpu(columns) else np.abs(columns).max(0)
    )


def find_column_scales(columns: Tile) -> Tile:
    """Return divisors that bring each column into the range of single precision."""
    return np.where((maxima := find_column_maxima(columns)) > 0, maxima, 1)


def find_max_ratio(numerators: Tile, denominators: Tile) -> float:
    """Return the largest elementwise ratio, where 0 / 0 is 0."""
    with np.errstate(all="ignore"):
        return float(np.where(numerators == 0, 0, numerators / denominators).max())


def _count_vector_flops(vectors: Shape, *_: Any) -> float:
    return 10.0 * math.prod(vectors)


@kernel(flops=lambda indices: indices[0], shapes=lambda indices: (indices[0], 1), fresh=True)
def copy_to_column(indices: Tile) -> Tile:
    return indices[:, None].copy()


@kernel(
    flops=_count_vector_flops,
    shapes=lambda r, _, height, __: (r[1:], list_split_shapes(r, height, 0)),
    fresh=True,
)
def scatter_residual(r: Tile, indices: Tile, height: int, dtype: Any) -> tuple[Tile, list[Tile]]:
    """Return the columns' scales, and the scaled `r` in tiles, with row i moved to `indices[i]`."""
    scales, permuted = find_column_scales(r), np.empty(r.shape, dtype)
    with np.errstate(all="ignore"):
        permuted[indices[:, 0]] = r / scales
    return scales, split_tiles(permuted, height, 0)


@kernel(flops=_count_vector_flops, shapes=lambda x, *_: (x, ()), overwrites="x", fresh=True)
def add_correction(x: Tile, parts: list[Tile], scales: Tile) -> tuple[Tile, float]:
    """Return the corrected `x`, and its relative change, which omits a probe that has converged."""
    with np.errstate(all="ignore"):
        correction = np.concatenate(parts) * scales
        x += correction
    count = len(scales) - int(scales[-1] * len(x) ** 0.5 < PROBE_TOLERANCE)
    return x, find_max_ratio(*(find_column_maxima(v[:, :count]) for v in (correction, x)))


@updating_kernel("row", flops=lambda t, row, *_: float(t[0]) ** 2 * row[0][1], efficiency=0.85)
def solve_row(t: Tile, row: list[Tile], lower: bool, unit_diagonal: bool) -> list[Tile]:
    """Return t⁻¹ times each tile of `row`."""
    return [trsm.function(t, b, lower=lower, unit_diagonal=unit_diagonal) for b in row]


@kernel(
    flops=lambda a, row: 2.0 * a[0] * count_elements(row),
    shapes=lambda a, row: [(a[0], x[1]) for x in row],
    fresh=True,
)
def multiply_row(a: Tile, row: list[Tile]) -> list[Tile]:
    """Return `a` times each tile of `row`."""
    return [multiply.function(a, x) for x in row]


@kernel(flops=_count_vector_flops, shapes=lambda b, _: b, fresh=True)
def subtract_parts(b: Tile, parts: list[Tile]) -> Tile:
    with np.errstate(all="ignore"):
        return b - np.concatenate(parts)


@kernel(flops=multiply.flops, shapes=multiply.shapes, fresh=True)
def sum_magnitudes(a: Tile, x: Tile) -> Tile:
    """Return |a| |x|, with ones in place of the probe."""
    negated = -np.abs(x)
    negated[:, -1] = -1
    sums = np.zeros((len(a), x.shape[1]), negated.dtype)
    return subtract_product.function(sums, a, negated, "N", True)


@kernel(flops=_count_vector_flops, shapes=lambda *_: (), fresh=True)
def create_report(b: Tile, x: Tile, r: Tile, parts: list[Tile], changes: list[float]) -> StepReport:
    """`parts` are from `sum_magnitudes`, and `changes` are those of the last two steps."""
    sums = np.concatenate(parts)
    with np.errstate(all="ignore"):
        weights, probe_residual = sums[:, :-1] + np.abs(b[:, :-1]), np.linalg.norm(r[:, -1])
    error = find_max_ratio(np.abs(r[:, :-1]), weights) if np.isfinite(weights).all() else np.nan
    values = *changes, probe_residual, np.abs(x[:, -1]).max(), sums[:, -1].max(), error
    return StepReport(*map(float, values))
