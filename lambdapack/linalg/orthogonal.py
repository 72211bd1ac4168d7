"""The QR factorization."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from lambdapack.algorithms import cholesky_qr, householder, least_squares, stacked_qr
from lambdapack.errors import MemoryLimitError, TilingError
from lambdapack.linalg.arrays import to_view
from lambdapack.linalg.context import RoutineContext
from lambdapack.linalg.distribution import can_distribute, fits_in_memory
from lambdapack.linalg.finite import diagnose_nonfinite_inputs
from lambdapack.linalg.gram_qr import ImplicitQR, choose_cholesky_qr_tile, try_cholesky_qr
from lambdapack.linalg.scaling import scale_by_power, upscale_inputs
from lambdapack.plan import Job, Plan, make_plan
from lambdapack.programs import Program
from lambdapack.runtime import MatrixView

#: The equivalents on stacks, for a matrix that is not wide. Each returns a square R.
STACKED_PROGRAMS = {
    householder.qr: stacked_qr.stacked_qr,
    householder.r_factor: stacked_qr.stacked_r_factor,
    householder.compute_complete_r: stacked_qr.stacked_r_factor,
    least_squares.reduce_to_triangle: stacked_qr.stacked_reduce_to_triangle,
}
#: Planning takes seconds. So the tree is not planned if a plan on stacks keeps more than the lower
#: fraction of the threads busy, and no other class count either if it exceeds the higher.
LOW_UTILIZATION, HIGH_UTILIZATION = 0.5, 0.7


class QRResult(NamedTuple):
    Q: Any
    R: Any


def qr(a: Any, mode: str = "reduced", **options: Any) -> Any:
    """Return Q with orthonormal columns, and an upper triangular R with a nonnegative diagonal.

    For an m×n matrix and k = min(m, n), "reduced" gives m×k and k×n, "complete" gives m×m and m×n,
    and "r" gives the k×n R alone.
    """
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f'mode must be "reduced", "complete" or "r", not {mode!r}')
    context = RoutineContext(options, output_count=1 if mode == "r" else 2, a=a)
    rows, cols = context.require_matrix().shape
    inner = rows if mode == "complete" else min(rows, cols)
    (a,) = context.prepare_inputs(*[(rows, inner)] * (mode != "r"), (inner, cols))
    with diagnose_nonfinite_inputs(a=a):
        (a,), exponent = upscale_inputs(context, a)
        if mode == "r":
            q, r = None, compute_r(context, a, is_last=True)
        else:
            q, r = compute_qr(context, a, complete=mode == "complete", is_last=True)
    r = scale_by_power(context, to_view(r), -exponent).array
    return context.finalize_results(r) if mode == "r" else QRResult(*context.finalize_results(q, r))


def compute_qr(
    context: RoutineContext, a: MatrixView, complete: bool = False, is_last: bool = False
) -> tuple[Any, Any]:
    rows, cols = a.shape
    if rows < cols or (complete and rows > cols):
        return run_householder(context, householder.compute_complete_qr, a, is_last=is_last)
    w, t, r = compute_implicit_qr(context, a, is_last)
    if t is None:
        return w, r
    tile = choose_cholesky_qr_tile(context, to_view(w))
    return context.run_program(cholesky_qr.divide_by_triangle, w, t, tile=tile, is_last=is_last), r


def compute_implicit_qr(
    context: RoutineContext, a: MatrixView, is_last: bool = False
) -> ImplicitQR:
    """Factor a matrix that is not wide, by CholeskyQR if possible."""
    if factors := try_cholesky_qr(context, a, with_q=True):
        return factors
    q, r = run_householder(context, householder.qr, a, is_last=is_last)
    return ImplicitQR(q, None, r)


def compute_r(context: RoutineContext, a: MatrixView, is_last: bool = False) -> Any:
    if factors := try_cholesky_qr(context, a, with_q=False):
        return factors.r
    program = householder.r_factor if a.shape[0] > a.shape[1] else householder.compute_complete_r
    return run_householder(context, program, a, is_last=is_last)


def run_householder(
    context: RoutineContext, program: Program, *args: MatrixView, is_last: bool = False
) -> Any:
    """Run `program`, or its equivalent on stacks if that is predicted to be faster.

    `program` runs on tall tiles, unless the caller chose a tile or they do not fit in memory.
    """
    # The ratio of tile height to width. A square Q has the height on both of its axes.
    aspect = 2 if program is householder.compute_complete_qr else 16
    aspects = [aspect] * (context.options.tile is None) + [0]
    if class_count := _choose_class_count(context, program, args, aspects):
        return context.run_program(STACKED_PROGRAMS[program], *args, class_count, is_last=is_last)
    for aspect in aspects[:-1]:
        with suppress(MemoryLimitError):
            return context.run_program(program, *args, aspect=aspect, is_last=is_last)
    return context.run_program(program, *args, is_last=is_last)


def _choose_class_count(
    context: RoutineContext, program: Program, args: tuple[MatrixView, ...], aspects: list[int]
) -> int | None:
    """Return the class count of the equivalent of `program`, or None to run `program`."""
    rows, cols = args[0].shape
    if not (0 < cols <= rows and program in STACKED_PROGRAMS and can_distribute(context, args[0])):
        return None
    plans: dict[int, Plan] = {}
    for class_count in _list_class_counts(rows, cols, context.machine.workers):
        job = context.describe_job(STACKED_PROGRAMS[program], *args, class_count)
        with suppress(TilingError):  # The caller's tiles may not be square.
            if fits_in_memory(job):
                plans[class_count] = make_plan(job)
                if _compute_utilization(plans[class_count]) > HIGH_UTILIZATION:
                    return class_count
    if not plans:
        return None
    class_count, plan = min(plans.items(), key=lambda item: item[1].seconds)
    tree_jobs = (context.describe_job(program, *args, aspect) for aspect in aspects)
    is_efficient = _compute_utilization(plan) > LOW_UTILIZATION
    return (
        class_count if is_efficient or plan.seconds < _predict_first_feasible(tree_jobs) else None
    )


def _list_class_counts(rows: int, cols: int, workers: int) -> list[int]:
    """Return the counts to try, fewest first.

    More classes shorten the critical path, but each adds a merge and two messages to every update.
    """
    counts = set()
    for grid_aspect in 3, 1:
        count = min(max(2, round(math.sqrt(workers * rows / cols / grid_aspect))), workers)
        # The sums over a taller stack would be less accurate than the tree's.
        counts.add(count * math.ceil(rows / (count * householder.MAX_SUM_LENGTH)))
    return sorted(count for count in counts if count <= workers)


def _compute_utilization(plan: Plan) -> float:
    work = plan.dataflow.profile.work if plan.is_dataflow else plan.work
    return work / (plan.seconds * plan.machine.total_thread_count)


def _predict_first_feasible(jobs: Iterable[Job]) -> float:
    """Return the seconds of the first of `jobs` that has a plan, or infinity."""
    for job in jobs:
        with suppress(MemoryLimitError):
            return make_plan(job).seconds
    return math.inf
