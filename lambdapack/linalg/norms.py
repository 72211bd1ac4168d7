"""Norms of vectors and matrices."""

from typing import Any

import numpy as np

from lambdapack.algorithms.reductions import reduce_column_norms, reduce_entrywise_norm
from lambdapack.kernels.blas.policy import is_accelerated
from lambdapack.kernels.norms import compute_blas_norm, compute_entrywise_norm
from lambdapack.kernels.tiles import namespace
from lambdapack.linalg import dispatch
from lambdapack.linalg.context import RoutineContext
from lambdapack.linalg.fast_paths import run_fast_path
from lambdapack.linalg.spectral.singular import compute_singular_values
from lambdapack.runtime import CallOptions, MatrixView, create_input_view


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False, **options: Any) -> Any:
    """As `numpy.linalg.norm`, but no intermediate square overflows or underflows.

    A scalar result is returned to the calling process, even if `x` is a Dask array.
    """
    is_default = ord is None and axis is None and not keepdims and not options
    if is_default and _has_fast_path(x) and (value := run_fast_path(nrm2, x)) is not None:
        return value
    x = create_input_view(x, "x")
    is_array = bool(keepdims) or (axis is not None and np.size(axis) < x.ndim)
    context = RoutineContext(options, output_count=int(is_array), x=x)
    # NumPy validates `ord` and `axis`, and defines the norms of empty arrays.
    shape = x.array.shape
    sample = np.ones(shape if 0 in shape else (1,) * x.ndim, context.dtype)
    result = np.linalg.norm(sample, ord, axis)
    axes = [int(a) % x.ndim for a in (range(x.ndim) if axis is None else np.ravel(axis))]
    sizes = [1 if a in axes else size for a, size in enumerate(shape) if keepdims or a not in axes]
    (x,) = context.prepare_inputs(*[tuple(sizes)] * is_array, dtypes=[context.real_dtype])
    if 0 not in shape:
        x = x.T if axes[0] == 1 else x
        if len(axes) == 2:
            values = _compute_matrix_norm(context, x, ord)
        else:
            values = context.run_program(reduce_column_norms, x, 2 if ord is None else ord)
        with np.errstate(over="ignore"):
            result = values.astype(result.dtype, copy=False)
    result = context.to_input_device(result).reshape(sizes)
    return context.finalize_results(result) if is_array else result[()]


def _has_fast_path(x: Any) -> bool:
    """Whether `x` is a CuPy or small NumPy array, whose norm takes less time than a program."""
    options = CallOptions.pop_from_keywords({})
    if type(x) is np.ndarray and 0 < x.ndim <= 2 and x.dtype.isnative:
        return dispatch.is_small([MatrixView(x, x.dtype)], dispatch.get_local_byte_limit(options))
    return is_accelerated(x) and x.flags.forc and options == CallOptions()


def nrm2(x: Any) -> Any:
    """Return the 2-norm of all elements of `x`, or None if the program must compute it."""
    if type(x) is np.ndarray:
        value = compute_blas_norm(x)
        return value and (np.float32 if x.dtype.char in "fF" else np.float64)(value)
    with x.device:
        result = compute_entrywise_norm.function(x, 2).astype(x.dtype.char.lower(), copy=False)
        namespace(x).cuda.get_current_stream().synchronize()
    return result.reshape(())


def _compute_matrix_norm(context: RoutineContext, x: MatrixView, ord: Any) -> Any:
    if ord in (None, "fro", "f"):
        return context.run_program(reduce_entrywise_norm, x)
    if ord in (2, -2, "nuc"):
        values = context.to_input_device(compute_singular_values(context, context.inputs[0]))
        return {2: values.max, -2: values.min, "nuc": values.sum}[ord]()
    sums = context.run_program(reduce_column_norms, x if abs(ord) == 1 else x.T, 1)
    return sums.max() if ord > 0 else sums.min()
