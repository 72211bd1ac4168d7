"""Scales matrices by powers of two, which is exact, to avoid overflow and gradual underflow."""

from typing import Any

import numpy as np

from lambdapack.algorithms import elementwise, reductions, spectra, systems
from lambdapack.linalg.arrays import fetch_to_host
from lambdapack.linalg.context import RoutineContext
from lambdapack.linalg.finite import FULL_BAND, Band, require_finite
from lambdapack.runtime import MatrixView
from lambdapack.runtime.arrays import get_finished_chunks
from lambdapack.storage import get_source

#: The order of the leading block that is sampled before any pass over a whole matrix.
SAMPLE_ORDER = 16


def scale_by_power(context: RoutineContext, a: MatrixView, exponent: int) -> MatrixView:
    """Return `a` times 2 to the `exponent`."""
    return context.run_to_view(elementwise.ldexp, a, exponent) if exponent and a.array.size else a


def undo_scaling(values: Any, exponent: int) -> Any:
    """Return host `values` times 2 to the `exponent`, with no warning if they leave the range."""
    with np.errstate(over="ignore", under="ignore"):
        return np.ldexp(values, exponent)


def is_in_safe_range(magnitude: float, dtype: np.dtype) -> bool:
    """Whether numbers of this `magnitude`, their rounding errors and their squares are normal."""
    limit = 2.0 ** (np.finfo(dtype).maxexp // 4)
    return 1 / limit <= magnitude <= limit


def materialize_and_find_exponent(
    context: RoutineContext, a: MatrixView, band: Band = FULL_BAND
) -> tuple[MatrixView, int]:
    """Return `a`, materialized, and the exponent of its `band`, or 0 if that is in the safe range.

    Raises ValueError, with an index into the caller's array, if `band` is not finite.
    """
    a = context.materialize_input(a, keep_orientation=True)
    max_abs = find_max_abs(context, a, band)
    if not np.isfinite(max_abs):
        require_finite("a", a, band)
        return a, int(np.finfo(a.dtype).maxexp)  # A complex magnitude has overflowed.
    return a, 0 if is_in_safe_range(max_abs, a.dtype) else int(np.frexp(max_abs)[1])


def scale_to_safe_range(context: RoutineContext, a: MatrixView) -> tuple[MatrixView, int]:
    """Return `a` divided by the power of two that brings it into range, and the exponent."""
    a, exponent = materialize_and_find_exponent(context, a)
    return scale_by_power(context, a, -exponent), exponent


def upscale_inputs(
    context: RoutineContext, a: MatrixView, *others: MatrixView, band: Band = FULL_BAND
) -> tuple[list[MatrixView], int]:
    """Scale `a` and `others` up if all of `band` is close to underflow. Also return the exponent.

    The exponent is even, and 0 for any other matrix. The scaled matrix stays far below 1, so a
    scaled right-hand side overflows only if the solution does.
    """
    limits = np.finfo(a.dtype)
    # Above this, the rounding errors of a pivot of ε times the largest entry are still normal.
    threshold = float(limits.tiny) / float(limits.eps) ** 2
    # Sampling a lazy array could recompute all of its graph. The kernels accept subnormal pivots.
    is_lazy = not (a.is_local or get_source(a.array) or get_finished_chunks(a.array))
    if 0 in a.shape or is_lazy or _has_sample_above(a, band, threshold):
        return [a, *others], 0
    max_abs = find_max_abs(context.fork_steps(None), a, band)
    exponent = -int(np.frexp(max_abs)[1]) - limits.maxexp // 4 if 0 < max_abs < threshold else 0
    exponent += exponent % 2
    return [scale_by_power(context, x, exponent) for x in (a, *others)], exponent


def _has_sample_above(a: MatrixView, band: Band, threshold: float) -> bool:
    """Whether an entry of the leading block of `a` is at least `threshold`, or NaN."""
    if a.is_local and not a.on_gpu and not abs(a.array.item(0).real) < threshold:
        return True
    first_chunk = a.array.shape if a.is_local else (lengths[0] for lengths in a.array.chunks)
    region = tuple(slice(0, min(SAMPLE_ORDER, length)) for length in first_chunk)
    if source := get_source(a.array):
        from dask import delayed

        # Slicing the array would read a whole chunk. Only workers may be able to call a function.
        block = source.read(*region) if source.paths else delayed(source.read)(*region).compute()
    else:
        block = fetch_to_host(a.array[region])
    block = np.abs(block.astype(a.dtype))
    block = block.T if a.transposed else block
    diagonals = np.arange(block.shape[1]) - np.arange(len(block))[:, None]
    return not block[(diagonals >= band[0]) & (diagonals <= band[1])].max(initial=0) < threshold


def find_max_abs(context: RoutineContext, a: MatrixView, band: Band = FULL_BAND) -> float:
    """Return the largest magnitude in `band`, or NaN if it contains one."""
    run = context.run_to_host
    if band == FULL_BAND:
        entries = run(reductions.reduce_entrywise_norm, a, np.inf)
    elif np.isinf(band).any():
        entries = run(spectra.compute_triangle_max_abs, a, band[1] == 0)
    else:
        program = reductions.gather_diagonal if band == (0, 0) else systems.gather_tridiagonal
        entries = run(program, a)
    return float(np.abs(entries).max())
