"""Splits a long, thin syrk along its inner dimension, into a batch that fills the GPU."""

from __future__ import annotations

import cupy

from lambdapack.kernels.blas.cuda.calls import compute_batched_grams
from lambdapack.kernels.blas.layout import get_layout
from lambdapack.kernels.tiles import Tile

#: cuBLAS gives each block of this order one multiprocessor, and its syrk never splits the sums.
_MIN_BLOCK = 128
#: A batch with this many entries fills any GPU several times over.
_BATCH_ENTRIES = 2**24
#: A smaller batch, or shorter sums, gain less than the extra launches cost.
_MIN_BATCH, _MIN_STEP = 8, 512


def split_long_syrk(c: Tile, a: Tile, alpha: float, beta: float, trans: str, lower: bool) -> int:
    """Do most of a syrk whose c has too few blocks to fill the GPU, as a batch of products.

    Returns how much of the inner dimension is done. If that is not 0, `beta` has been applied.
    """
    order, stored = len(c), get_layout(a).orders[0]
    inner_size = a.size // max(1, order)
    count = min(
        _BATCH_ENTRIES // max(_MIN_BLOCK, order) ** 2, inner_size // max(_MIN_STEP, 4 * order)
    )
    if count < _MIN_BATCH or a.dtype != c.dtype or not get_layout(a).leading:
        return 0
    step, is_flipped = inner_size // count // 16 * 16, stored == "C"
    grams = cupy.empty((count, order, order), c.dtype)
    operation = "N" if (trans == "N") != is_flipped else "C"
    compute_batched_grams(grams, a, operation, get_layout(a).leading[stored], step)
    # A row-major factor gives the conjugate, which is the transpose.
    total = grams.sum(axis=0) if is_flipped else grams.sum(axis=0).T
    total *= alpha
    if beta:
        total += beta * c
    if c.dtype.kind == "c":
        cupy.fill_diagonal(total.imag, 0)
    is_written = cupy.tri(order, dtype=bool)
    cupy.copyto(c, total, where=is_written if lower else is_written.T)
    return count * step
