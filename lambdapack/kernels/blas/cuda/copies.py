"""Copies on a GPU at its memory bandwidth: between memory orders, of triangles and of rows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import cupy

from lambdapack.kernels.blas.cuda.calls import bind_call
from lambdapack.kernels.blas.cuda.launch import (
    BLOCK_THREADS,
    count_parts,
    get_kernel,
    get_real_strides,
    launch_flat,
)
from lambdapack.kernels.blas.layout import MemoryOrder, get_layout
from lambdapack.kernels.blas.policy import is_accelerated
from lambdapack.kernels.tiles import Tile

#: The elements of a row that one block of threads copies: see `UNROLL` in the kernels.
_BLOCK_LENGTH = 4 * BLOCK_THREADS
#: Rows are swapped through a buffer of about this size.
_SWAP_BUFFER_BYTES = 2**28
#: A triangle is masked in strips of this height, since one mask would be large and slow.
_MASKED_ROWS = 4096

_trace_row = cupy.ElementwiseKernel(
    "int64 start, raw int64 pivots, int64 count",
    "int64 end",
    """
    long long row = start;
    for (long long j = 0; j < count; j++) {
        long long pivot = pivots[j];
        row = row == j ? pivot : row == pivot ? j : row;
    }
    end = row;
    """,
    "lambdapack_trace_swaps",
)


def copy_matrix(target: Tile, source: Tile) -> None:
    """`target[...] = source`. cuBLAS is several times as fast as CuPy on strided matrices."""
    if "F" not in get_layout(target).leading:
        target, source = target.T, source.T
    out = get_layout(target).describe_output(0, "F")
    operand = get_layout(source).describe_input(1, target.dtype)
    if out.is_copied or operand.is_copied:
        target[...] = source
        return
    operations = "N" if operand.order == "F" else "T", "N"
    geam = bind_call("geam", target.dtype, (*operations, *target.shape, 1, operand, 0, out, out))
    geam(target, source)


@contextmanager
def stage_in_order(a: Tile, order: MemoryOrder) -> Iterator[Tile]:
    """`a` if BLAS can use it in that order, or else a copy that is written back after the block."""
    if order in get_layout(a).leading:
        yield a
        return
    matrix = cupy.empty(a.shape, a.dtype, order=order)
    copy_matrix(matrix, a)
    yield matrix
    copy_matrix(a, matrix)


def zero_triangle(a: Tile, lower: bool) -> None:
    if not is_accelerated(a):
        a = a.T if lower else a
        for start in range(0, min(a.shape), _MASKED_ROWS):
            strip = a[start : start + _MASKED_ROWS, start:]
            square = strip[:, : len(strip)]
            cupy.copyto(square, 0, where=~cupy.tri(*square.shape, dtype=bool))
            strip[:, len(strip) :] = 0
        return
    if "C" not in get_layout(a).leading:
        a, lower = a.T, not lower
    with stage_in_order(a, "C") as matrix:
        rows, cols = matrix.shape
        stride, length = get_real_strides(matrix)[0], cols * count_parts(a.dtype)
        band = (0, cols) if lower else (-rows, 0)
        kernel = get_kernel("triangles.cu", "copy_band", a.dtype)
        grid = rows, -(-length // _BLOCK_LENGTH)
        kernel(grid, (BLOCK_THREADS,), (matrix, stride, matrix, stride, length, *band))


def mirror_triangle(a: Tile) -> None:
    """Make a square matrix Hermitian from its lower triangle."""
    kernel = get_kernel("triangles.cu", "mirror_triangle", a.dtype)
    kernel((-(-len(a) // 32),) * 2, (8, 32), (a, *get_real_strides(a), len(a)))


class RowMoves(NamedTuple):
    """The permutation `a[targets] = a[sources]`."""

    sources: Tile
    targets: Tile


def trace_swaps(pivots: Tile, reverse: bool = False) -> RowMoves:
    """For contiguous int32 pivots, counted from 0."""
    moves = RowMoves(*cupy.empty((2, 2 * len(pivots)), "int32"))
    kernel = get_kernel("row_swaps.cu", "trace_swaps", cupy.dtype(float))
    launch_flat(kernel, 2 * len(pivots), pivots, len(pivots), int(reverse), *moves)
    return moves


def move_rows(a: Tile, moves: RowMoves) -> None:
    count, kernel = len(moves.sources), get_kernel("row_swaps.cu", "move_rows", a.dtype)
    width = max(1, min(a.shape[1], _SWAP_BUFFER_BYTES // (count * a.itemsize), 2**24))
    buffer = cupy.empty(count * width, a.dtype)
    strides = [stride // a.itemsize for stride in a.strides]
    for start in range(0, a.shape[1], width):
        strip = a[:, start : start + width]
        cols = strip.shape[1]
        for is_scatter in 0, 1:
            arguments = strip, *strides, cols, *moves, is_scatter, buffer
            kernel((count, -(-cols // _BLOCK_LENGTH)), (BLOCK_THREADS,), arguments)


def laswp(a: Tile, pivots: Tile, reverse: bool) -> None:
    # Pivots out of range are reported later, and must do no harm until then.
    pivots = pivots.astype("int64") % len(a)
    if is_accelerated(a):
        move_rows(a, trace_swaps(pivots.astype("int32"), reverse))
        return
    # Only these rows move. One listed twice is written twice with the same values.
    starts = cupy.concatenate([cupy.arange(len(pivots), dtype="int64"), pivots])
    ends = _trace_row(starts, pivots, len(pivots))
    sources, targets = (ends, starts) if reverse else (starts, ends)
    a[targets] = a[sources]
