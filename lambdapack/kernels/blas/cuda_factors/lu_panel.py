"""Factors a tall, row-major panel of real numbers by strips that stay in the GPU's registers."""

from __future__ import annotations

import functools

import cupy
import numpy as np

from lambdapack.kernels.blas.cuda.launch import Macros, get_kernel
from lambdapack.kernels.blas.products import gemm
from lambdapack.kernels.blas.recursive import trsm
from lambdapack.kernels.tiles import Tile

#: Up to this width each strip updates all later columns. A wider panel is halved.
SUBPANEL_WIDTH = 256
#: Larger blocks take taller panels, in narrower strips.
BLOCK_SIZES = (256, 512)
#: The kernel's reductions need compute capability 8.0, and its messages number at most 256 blocks.
_MIN_CAPABILITY, _MAX_BLOCKS = 80, 256
#: Even a short panel has this many blocks, which share the swaps of its other columns.
_MIN_BLOCKS = 32
#: The bytes of a multiprocessor's registers that hold rows: half of them.
_REGISTER_BYTES = 2**17
_MAX_STRIP_WIDTH = 64


@functools.cache
def _count_blocks(device: int) -> int:
    """The most blocks of one launch, or 0 if the GPU cannot run the kernel."""
    gpu = cupy.cuda.Device(device)
    if int(gpu.compute_capability) < _MIN_CAPABILITY or not gpu.attributes["CooperativeLaunch"]:
        return 0
    return min(_MAX_BLOCKS, gpu.attributes["MultiProcessorCount"])


def select_block_size(a: Tile) -> int | None:
    """The block size that gives each row of `a` a thread, or None if the kernel cannot run."""
    capacity = _count_blocks(a.device.id) if a.dtype.kind == "f" else 0
    return next((size for size in BLOCK_SIZES if len(a) <= size * capacity), None)


def build_macros(dtype: np.dtype, block_size: int) -> tuple[int, Macros]:
    """The width of a strip, and the macros of `lu_strip.cu`."""
    width = min(_MAX_STRIP_WIDTH, _REGISTER_BYTES // (block_size * dtype.itemsize))
    return width, (("WIDTH", str(width)), ("THREADS", str(block_size)))


def factor_panel(panel: Tile, pivots: Tile, block_size: int) -> None:
    """In place, for a panel that is not wide. Writes int32 pivots counted from 0."""
    (rows, cols), stride = panel.shape, panel.strides[0] // panel.itemsize
    strip_width, macros = build_macros(panel.dtype, block_size)
    kernel = get_kernel("lu_strip.cu", "factor_strip", panel.dtype, macros, is_cooperative=True)
    block_count = min(_count_blocks(panel.device.id), max(_MIN_BLOCKS, -(-rows // block_size)))
    mailbox = cupy.zeros((2 * block_count * (strip_width + 1), 2), "uint64")

    def factor_columns(first: int, last: int) -> None:
        if last - first > SUBPANEL_WIDTH:
            middle = first + -(-(last - first) // (2 * SUBPANEL_WIDTH)) * SUBPANEL_WIDTH
            factor_columns(first, middle)
            done = panel[first:middle]
            trsm(done[:, first:middle], done[:, middle:last], unit_diagonal=True)
            update_columns(first, middle, last)
            factor_columns(middle, last)
            return
        for start in range(first, last, strip_width):
            stop = min(start + strip_width, last)
            sizes = rows - start, cols, start, stop - start, last, start
            arguments = panel[start:], stride, *sizes, mailbox, pivots[start:], start
            kernel((block_count,), (block_size,), arguments)
            if stop < last:
                update_columns(start, stop, last)

    def update_columns(start: int, stop: int, last: int) -> None:
        factors = panel[stop:, start:stop], panel[start:stop, stop:last]
        gemm(panel[stop:, stop:last], *factors, alpha=-1)

    factor_columns(0, cols)
