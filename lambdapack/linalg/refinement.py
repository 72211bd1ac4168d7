"""Iterative refinement: a double-precision solution from single-precision factors.

A solution is accepted only by its componentwise backward error, max |b − a x| / (|a| |x| + |b|),
which bounds the residual in every norm and under every scaling of rows and columns.
"""

from typing import Any

import numpy as np

from lambdapack.config import get_setting
from lambdapack.kernels.blas.ozaki.moduli import get_count_range
from lambdapack.kernels.refinement import (
    PROBE_TOLERANCE,
    find_column_maxima,
    find_column_scales,
    find_max_ratio,
)
from lambdapack.kernels.tiles import Tile, is_on_gpu, like, namespace
from lambdapack.linalg.arrays import fetch_to_host
from lambdapack.linalg.condition import create_probe, is_well_conditioned
from lambdapack.linalg.context import RoutineContext
from lambdapack.linalg.distributed_refinement import DistributedRefinement, predict_overhead_seconds
from lambdapack.linalg.distribution import can_distribute
from lambdapack.linalg.structures import GeneralSystem, LinearSystem
from lambdapack.runtime import MatrixView
from lambdapack.runtime.execution_context import get_cached_context
from lambdapack.runtime.gpu import get_device_limits

#: Refinement stops at this backward error, or at up to twice it if it has stalled.
TARGET_BACKWARD_ERROR = 2 * float(np.finfo(float).eps)
#: If a step shrinks the correction by less than this factor, double precision is faster.
MAX_CONTRACTION = 0.25
MAX_REFINEMENT_STEPS = 30
#: Once corrections are this small relative to x, |a| |x| is accurate enough.
CONVERGENCE_TOLERANCE = 1e-7
#: Entries of these magnitudes are far from overflow and underflow in single precision.
FLOAT32_SAFE_RANGE = (1e-15, 1e15)
#: The usual number of steps.
EXPECTED_STEP_COUNT = 8
#: On a GPU: a step's time in Python, and trsv's time for each row.
GPU_STEP_SECONDS, GPU_ROW_SECONDS = 1.5e-3, 1e-7
#: The fraction of the int8 rate at which an emulated factorization does its updates.
EMULATION_EFFICIENCY = 0.7


def should_refine(context: RoutineContext, n: int, rhs_count: int, is_definite: bool) -> bool:
    """Whether refinement is faster for a matrix of order `n` and `rhs_count` right-hand sides."""
    part_count = context.dtype.itemsize // 8
    if can_distribute(context, context.inputs[0]):
        machine, flops = context.machine, (1 if is_definite else 2) / 3 * n**3 * part_count**2
        saved_seconds = flops / 2 / machine.flop_rate / machine.total_thread_count
        shape = n, rhs_count + 1
        return saved_seconds > predict_overhead_seconds(
            machine, shape, part_count, EXPECTED_STEP_COUNT
        )
    if n < 2500 or rhs_count > min(n / 200, 128):
        return False
    if not context.on_gpu:
        return True
    if not get_setting("gpu-acceleration"):
        return False
    rates = get_device_limits(context.inputs, get_cached_context().client)[1]
    double_rate, single_rate = (
        max(native, EMULATION_EFFICIENCY * rates.int8 / get_count_range(np.dtype(dtype))[0])
        for native, dtype in ((rates.float64, "float64"), (rates.float32, "float32"))
    )
    saved_seconds = 2 / 3 * n**3 * part_count**2 * (1 / double_rate - 1 / single_rate)
    # A step reads the matrix in double precision, and its factors in single.
    pass_seconds = 12 * part_count * n**2 / rates.bandwidth + n * GPU_ROW_SECONDS
    step_seconds = GPU_STEP_SECONDS + min(rhs_count, 3) * pass_seconds
    return saved_seconds > EXPECTED_STEP_COUNT * step_seconds


def solve_with_refinement(
    context: RoutineContext,
    system_class: type[LinearSystem],
    a: MatrixView,
    lower: bool,
    b: MatrixView,
) -> Any:
    """Return x, or None if `a` is too ill-conditioned, out of range, singular or not finite."""
    # The first row or column lies in the triangle that is read.
    sample = fetch_to_host(a.array[:, 0] if lower != a.transposed else a.array[0])
    if not FLOAT32_SAFE_RANGE[0] < np.abs(sample.astype(a.dtype)).max() < FLOAT32_SAFE_RANGE[1]:
        return None
    single = a.astype(np.complex64 if a.dtype.kind == "c" else np.float32)
    state = DistributedRefinement(context, a, b) if can_distribute(context, a) else None
    try:
        if state and system_class is GeneralSystem and state.factor_and_start(single):
            return _refine_on_workers(state)
        with np.errstate(all="ignore"):
            system = system_class(context, single, lower)
            if state and state.start_from_factors(system):
                return _refine_on_workers(state)
            is_resident = is_on_gpu(a.array) and is_on_gpu(b.array)
            columns = b.array if is_resident else fetch_to_host(b.array)
            x = _refine_locally(system, a, columns.astype(context.dtype).reshape(b.shape))
    except np.linalg.LinAlgError:
        return None
    return None if x is None else like(b.array, x.reshape(b.array.shape))


def _refine_on_workers(state: DistributedRefinement) -> Any:
    """As `_refine_locally`, with programs that return only a report."""
    while state.step_count < MAX_REFINEMENT_STEPS:
        report, a = state.report, state.a
        is_stalled = not report.change < MAX_CONTRACTION * report.previous_change
        if report.change < CONVERGENCE_TOLERANCE and report.probe_residual < PROBE_TOLERANCE:
            if not is_well_conditioned(report.probe_magnitude, report.norm, a.shape[0], a.dtype):
                break
            if _is_accurate(report.backward_error, is_stalled):
                return state.get_solution()
        if is_stalled:
            break
        state.take_steps()
    return None


def _is_accurate(backward_error: float, is_stalled: bool) -> bool:
    return backward_error <= TARGET_BACKWARD_ERROR * (2 if is_stalled else 1)


def _refine_locally(system: LinearSystem, a: MatrixView, b: Tile) -> Tile | None:
    """Solve for `b` and for a random probe, since `b` alone may be solvable with a singular `a`."""
    n, rhs_count = b.shape
    b = np.hstack([b, like(b, create_probe(n, b.dtype))])
    x, r = np.zeros_like(b), b
    probe_magnitude = weights = None
    change = np.inf
    for _ in range(MAX_REFINEMENT_STEPS):
        scales = find_column_scales(r)
        correction = system.solve_vectors((r / scales).astype(system.a.dtype)) * scales
        x += correction
        previous_change = change
        change = find_max_ratio(find_column_maxima(correction), find_column_maxima(x))
        is_stalled = not change < MAX_CONTRACTION * previous_change
        if is_stalled and not change < CONVERGENCE_TOLERANCE:
            break
        r = system.compute_residual(a, x, b)
        if probe_magnitude is None and np.linalg.norm(r[:, -1]) < PROBE_TOLERANCE:
            probe_magnitude = float(abs(x[:, -1]).max())
            x, r, b = (v[:, :rhs_count].copy() for v in (x, r, b))
        if probe_magnitude is not None and change < CONVERGENCE_TOLERANCE:
            if weights is None:
                weights, norm = _compute_weights(system, a, x, b)
                is_safe = is_well_conditioned(probe_magnitude, norm, n, a.dtype)
                if not (is_safe and np.isfinite(weights).all()):
                    break
            if _is_accurate(find_max_ratio(abs(r), weights), is_stalled):
                return x
        if is_stalled:
            break
    return None


def _compute_weights(system: LinearSystem, a: MatrixView, x: Tile, b: Tile) -> tuple[Tile, float]:
    """Return |a| |x| + |b| and the ∞-norm of `a`, from one pass."""
    ones = namespace(x).ones((len(x), 1))
    x, b = np.hstack([abs(x), ones]), np.hstack([abs(b), 0 * ones])
    sums = system.compute_residual(a, -x, b, absolute=True).real
    return sums[:, :-1], float(sums[:, -1].max())
