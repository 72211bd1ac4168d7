"""Runs part of a single-precision routine in double precision, and rounds the result."""

from typing import Any

import numpy as np

from lambdapack.algorithms import elementwise
from lambdapack.kernels.summation import get_double_type
from lambdapack.linalg.context import RoutineContext
from lambdapack.runtime import MatrixView

#: The maximum number of tiles whose products are accumulated in single precision.
MAX_SINGLE_TILE_COUNT = 512
#: The approximate number of terms that gemm sums before it adds them to the result.
BLAS_BLOCK_LENGTH = 256


def to_double(a: MatrixView) -> MatrixView:
    """Return a view whose tiles are converted to double precision as they are read."""
    return a.astype(get_double_type(a.dtype))


def widen_for_long_sum(context: RoutineContext, length: int, is_vector: bool) -> list[MatrixView]:
    """Return the inputs of a sum of `length` terms, in double precision if `tile=` requires it.

    A result is rounded once for each tile. Tiles that the planner picks are too large for that to
    matter, and so are those of a matrix product if they are as long as BLAS's own blocks.
    """
    tile = context.tile_size
    if tile and length > MAX_SINGLE_TILE_COUNT * tile and (is_vector or tile < BLAS_BLOCK_LENGTH):
        return [to_double(x) for x in context.inputs]
    return context.inputs


def to_result_type(context: RoutineContext, array: Any) -> Any:
    """Round `array` to the type of the routine's results. Values that overflow become infinite."""
    if array.dtype == context.dtype:
        return array
    with np.errstate(over="ignore"):
        if hasattr(array, "dask"):
            return context.run_program(
                elementwise.copy_matrix, MatrixView(array, context.dtype), is_last=True
            )
        return array.astype(context.dtype)
