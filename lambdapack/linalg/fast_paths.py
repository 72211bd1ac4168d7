"""Direct BLAS and LAPACK calls that replace some programs on small arrays.

Each is kept because its one-task program is over 10% slower at order 300: by 30% for `qr`, 13% for
a tall `lstsq`, 40% for `cho_solve`, and by factors of 3 for `lu_solve` and 5 for `norm`.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg

from lambdapack.algorithms import cho_solve, householder, least_squares
from lambdapack.frontend import Tiles
from lambdapack.kernels import kernel
from lambdapack.kernels.blas.layout import get_routine_name
from lambdapack.kernels.householder import (
    apply_panel_adjoint,
    factor_panel,
    finish_triangle,
    form_explicit_q,
)
from lambdapack.kernels.norms import compute_column_norms
from lambdapack.kernels.promotion import promote_tile
from lambdapack.kernels.tiles import copy_as
from lambdapack.linalg.arrays import to_view
from lambdapack.plan import make_plan
from lambdapack.programs import Program
from lambdapack.runtime import CallOptions, MatrixView, describe_job
from lambdapack.runtime.execution_context import get_cached_context, is_dry_run
from lambdapack.runtime.recording import TaskTiming, begin_record, is_recording

#: For larger factors the programs are faster, since they read either memory order without a copy.
MAX_FACTOR_BYTES = 2**21


def run_fast_path(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function`. A trace shows the call as one task, named `direct_` and its name."""
    if is_dry_run():
        return None
    start = time.time()
    result = function(*args, **kwargs)
    if is_recording():
        timing = TaskTiming(start=start, stop=time.time())
        timing.kernel_seconds[0] = timing.stop - start
        ir = _create_trace_program(f"direct_{function.__name__}").ir
        plan = make_plan(
            describe_job(ir, [to_view(np.ones(1))], {}, CallOptions(), get_cached_context())
        )
        if record := begin_record(plan):
            record.start, record.stop = start, timing.stop
            record.tasks[0], record.timings[0] = next(iter(plan.iter_tasks())), timing
    return result


@functools.cache
def _create_trace_program(name: str) -> Program:
    """Return a program of one kernel call that represents a fast path in a trace. It never runs."""

    def identity(a: Any) -> Any:
        return a

    def call_once(A: Tiles) -> Tiles:
        A[0, 0] = named_kernel(A[0, 0])
        return A

    identity.__name__ = call_once.__name__ = name
    named_kernel = kernel(identity)
    return Program(call_once)


def getrs(lu: MatrixView, pivots: np.ndarray, b: MatrixView, trans: str) -> np.ndarray | None:
    # SciPy's wrapper modifies the pivots while it runs.
    return _solve_factored("getrs", lu, b, pivots.copy(), trans="NTC".index(trans))


def potrs(c: MatrixView, b: MatrixView, lower: bool, finite: bool) -> np.ndarray | None:
    return _solve_factored("potrs", c, b, lower=lower)


def _solve_factored(
    name: str, factors: MatrixView, b: MatrixView, *pivots: np.ndarray, **flags: int
) -> Any:
    """Return None for a zero pivot or a non-finite value, so that the program reports the error."""
    if factors.array.nbytes > MAX_FACTOR_BYTES:
        return None
    # SciPy's own wrappers have less overhead than `blas.lapack`.
    solve = getattr(scipy.linalg.lapack, get_routine_name(name, b.dtype))
    x, _ = solve(factors.matrix, *pivots, b.matrix, **flags)
    diagonal = factors.array.diagonal().copy()
    valid_count = sum(map(np.count_nonzero, (diagonal, np.isfinite(diagonal), np.isfinite(x))))
    return (x[:, 0] if b.ndim == 1 else x) if valid_count == 2 * len(x) + x.size else None


def _factor_householder(a: MatrixView) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    v, t, r = factor_panel.function(promote_tile(a.matrix, a.dtype), 0, 0, a.shape[1])
    return v, t, finish_triangle.function(r, 0)


def qr(a: MatrixView, aspect: int = 0) -> tuple[np.ndarray, np.ndarray]:
    v, t, r = _factor_householder(a)
    return form_explicit_q(v, t, len(r)), r


def qr_complete(a: MatrixView, aspect: int = 0) -> tuple[np.ndarray, np.ndarray]:
    v, t, r = _factor_householder(a)
    return form_explicit_q(v, t, len(v)), np.pad(r, [(0, len(v) - len(r)), (0, 0)])


def project_onto_q(
    a: MatrixView, b: MatrixView, aspect: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    v, t, r = _factor_householder(a)
    residual, c = apply_panel_adjoint.function(v, t, copy_as(b.matrix, b.dtype), 0, 0)
    residual[: len(r)] = 0
    return r, c[:, 0] if b.ndim == 1 else c, compute_column_norms.function(residual, 2)


#: Each function takes the arguments of its program, and returns None if the program must run.
FAST_PATHS: dict[Program, Callable[..., Any]] = {
    cho_solve: potrs,
    householder.qr: qr,
    householder.compute_complete_qr: qr_complete,
    least_squares.reduce_to_triangle: project_onto_q,
}
