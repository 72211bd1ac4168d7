"""Sums and norms along rows, at the GPU's memory bandwidth in either order."""

from __future__ import annotations

import math

import cupy

from lambdapack.kernels.blas.cuda.launch import get_kernel, get_real_strides, launch_flat
from lambdapack.kernels.tiles import Tile

#: Enough threads to saturate the memory of any current GPU.
_THREAD_COUNT = 2**18
#: The fewest elements that a thread sums, so that partial sums are small beside the matrix.
_MIN_LANE_LENGTH = 48


def compute_partial_sums(matrix: Tile) -> Tile:
    """A float64 array of shape (2, lanes, rows), whose sum over lanes is each row's two sums.

    Index 0 sums the magnitudes of the real components, and index 1 their squares.
    """
    rows, cols = matrix.shape
    strides, lane_count = _assign_lanes(matrix)
    partials = cupy.empty((2, lane_count, rows), "float64")
    kernel = get_kernel("row_sums.cu", "sum_rows", matrix.dtype)
    launch_flat(kernel, rows * lane_count, matrix, *strides, rows, cols, lane_count, partials)
    return partials


def compute_row_norms(matrix: Tile, power: float) -> Tile:
    """Each row's norm in float64, for a `power` of 1, 2 or infinity. No square leaves the range."""
    macros = (("POWER", str({1: 1, 2: 2, math.inf: 0}[power])),)
    while True:
        rows, cols = matrix.shape
        strides, lane_count = _assign_lanes(matrix)
        norms = cupy.empty((lane_count, rows), "float64")
        kernel = get_kernel("row_norms.cu", "reduce_rows", matrix.dtype, macros)
        launch_flat(kernel, rows * lane_count, matrix, *strides, rows, cols, lane_count, norms)
        if lane_count == 1:
            return norms[0]
        matrix = norms.T


def _assign_lanes(matrix: Tile) -> tuple[tuple[int, int], int]:
    """The strides, and the number of threads that share a row."""
    rows, cols = matrix.shape
    strides = get_real_strides(matrix)
    lane_count = max(_THREAD_COUNT // rows, 32 if strides[1] < strides[0] else 1)
    return strides, max(1, min(lane_count, cols // _MIN_LANE_LENGTH))
