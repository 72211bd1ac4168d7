"""Least squares. A tall problem is reduced to its R factor, and the rank selects the algorithm."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from lambdapack.algorithms import elementwise, least_squares, matmul, reductions, solve_triangular
from lambdapack.kernels.summation import is_single
from lambdapack.kernels.systems import require_finite_solution
from lambdapack.linalg import gram_qr
from lambdapack.linalg.arrays import fetch_to_host, to_view
from lambdapack.linalg.context import RoutineContext
from lambdapack.linalg.finite import diagnose_nonfinite_inputs, require_finite
from lambdapack.linalg.minimum_norm import solve_minimum_norm, to_adjoint, to_column_scales
from lambdapack.linalg.noise_columns import find_noise_columns
from lambdapack.linalg.orthogonal import run_householder
from lambdapack.linalg.precision import to_double, to_result_type
from lambdapack.linalg.rank import SINGLE_SVD_ERROR, get_default_cutoff
from lambdapack.linalg.scaling import find_max_abs, undo_scaling, upscale_inputs
from lambdapack.linalg.spectral.singular import compute_scaled_svd, compute_singular_values
from lambdapack.runtime import MatrixView
from lambdapack.storage.query_planning import to_user_array

#: A single-precision problem with a larger condition number is solved in double precision.
MAX_SINGLE_CONDITION = 256
#: A ratio between consecutive scaled singular values that separates rounding errors from data.
MIN_VALUE_GAP = 2.0**26


class _LeastSquaresSolution(NamedTuple):
    #: None if the solution is zero.
    x: Any
    rank: int
    singular_values: np.ndarray
    #: Valid only for a tall matrix of full rank.
    residual_norms: np.ndarray


class _SinglePrecisionError(Exception):
    """The problem is too ill-conditioned to be solved, or its rank found, in single precision."""


def lstsq(a: Any, b: Any, rcond: float | None = None, **options: Any) -> tuple[Any, Any, int, Any]:
    """Return the minimum-norm x that minimizes ‖a x − b‖, the residuals, rank and singular values.

    By default the rank is that of `a` with its columns scaled to unit norm, without those that
    hold only rounding errors. With `rcond`, it is the number of singular values of `a` above
    `rcond` times the largest. As in NumPy, the residuals are squared norms, and empty unless `a`
    is tall and of full rank. `out=` takes x.
    """
    context = RoutineContext(options, a=a, b=b)
    (rows, cols), b_shape = context.require_matrix().shape, context.inputs[1].array.shape
    if b_shape[0] != rows:
        raise np.linalg.LinAlgError(f"b must have {rows} rows, as a does, but has shape {b_shape}")
    if rcond is not None and np.isnan(rcond):
        raise ValueError("rcond must be a number, not NaN")
    context.align_labels("ij", "ik")
    a, b = context.prepare_inputs(shape := (cols, *b_shape[1:]))
    require_finite("b", b)
    (a, b), exponent = upscale_inputs(context, a, b)
    x, rank, values, norms = None, 0, np.zeros(0), np.zeros(0)
    if rows and cols and b.shape[1]:
        x, rank, values, norms = _solve_in_sufficient_precision(context, a, b, rcond)
    elif rows and cols:
        zeros = to_view(context.create_zeros(rows))
        _, rank, values, _ = _solve_in_sufficient_precision(context, a, zeros, rcond)
    elif 0 not in b.shape:
        norms = context.run_to_host(reductions.reduce_column_norms, b)
    with np.errstate(over="ignore", under="ignore"):
        residuals = undo_scaling(norms, -exponent) ** 2 if rank == cols < rows else np.zeros(0)
        vectors = [v.astype(context.real_dtype) for v in (residuals, np.ldexp(values, -exponent))]
    residuals, values = (
        to_user_array(context.to_input_array_type(context.to_input_device(v))) for v in vectors
    )
    x = context.finalize_results(context.create_zeros(shape) if x is None else x)
    return x, residuals, rank, values


def _solve_in_sufficient_precision(
    context: RoutineContext, a: MatrixView, b: MatrixView, rcond: float | None
) -> _LeastSquaresSolution:
    # A random m×n matrix has a condition number of about 4 m / |m − n|. So for a nearly square one,
    # an attempt in single precision would usually be wasted.
    is_nearly_square = MAX_SINGLE_CONDITION * abs(a.shape[0] - a.shape[1]) <= 4 * max(a.shape)
    if not (is_single(a.dtype) and is_nearly_square and context.runs_locally(a, b)):
        with suppress(_SinglePrecisionError):
            return _solve_problem(context, a, b, rcond)
    context = context.fork_steps("double")
    solution = _solve_problem(context, to_double(a), to_double(b), rcond)
    if solution.x is None:
        return solution
    x = to_result_type(context, solution.x)
    require_finite_solution(np.isfinite(find_max_abs(context, to_view(x))))
    return solution._replace(x=x)


def _solve_problem(
    context: RoutineContext, a: MatrixView, b: MatrixView, rcond: float | None
) -> _LeastSquaresSolution:
    r, c, residual_norms = _reduce_problem(context, a, b)
    values = compute_singular_values(context, r)
    if rcond is None:
        x, rank = _solve_by_scaled_rank(context, a, r, c, values)
    else:
        # LAPACK, and so NumPy, interprets any other value as the unit roundoff.
        rcond = rcond if 0 < rcond < 1 else float(np.finfo(context.dtype).eps) / 2
        x, rank = _solve_by_cutoff(context, r, c, values, rcond)
    return _LeastSquaresSolution(x, rank, values, residual_norms)


def _reduce_problem(
    context: RoutineContext, a: MatrixView, b: MatrixView
) -> tuple[MatrixView, MatrixView, np.ndarray]:
    """Return an equivalent problem that is triangular or wide, and the norms of what it omits."""
    if a.shape[0] < a.shape[1]:
        return context.materialize_input(a), b, np.zeros(0)
    with diagnose_nonfinite_inputs(a=a):
        projection = gram_qr.project_onto_q(context, a, b)
        r, c, residual_norms = projection or run_householder(
            context, least_squares.reduce_to_triangle, a, b
        )
    context.use_square_tiles()
    return to_view(r), to_view(c), fetch_to_host(residual_norms)


def _count_above(values: np.ndarray, ratio: float) -> int:
    return int(np.count_nonzero(values > ratio * values[0]))


def _needs_double(a: MatrixView, values: np.ndarray) -> bool:
    """Whether a solution that divides by these singular `values` of `a` needs double precision."""
    return is_single(a.dtype) and _count_above(values, 1 / MAX_SINGLE_CONDITION) < len(values)


def _solve_by_scaled_rank(
    context: RoutineContext, a: MatrixView, r: MatrixView, c: MatrixView, values: np.ndarray
) -> tuple[Any, int]:
    """Solve r x = c, to which a problem with the matrix `a` was reduced. Also return the rank."""
    norms = context.run_to_host(reductions.reduce_column_norms, r)
    is_noise = find_noise_columns(a.astype(context.dtype), norms, float(values[0]))
    cutoff = get_default_cutoff(a.shape, context.dtype, min_epsilons=16)
    if not is_noise.any():
        return _solve_scaled(context, r, c, values, norms, cutoff)
    if is_single(r.dtype):
        raise _SinglePrecisionError
    context = context.fork_steps("without-noise")
    (kept,) = np.nonzero(~is_noise)
    if not norms[kept].any():
        return None, 0
    r = context.run_to_view(elementwise.take_rows, r.T, context.to_input_device(kept)).T
    r, c, _ = _reduce_problem(context, r, c)
    x, rank = _solve_scaled(context, r, c, compute_singular_values(context, r), norms[kept], cutoff)
    # No row has the index -1, so the unknowns of the omitted columns stay zero.
    rows = context.to_input_device(np.where(is_noise, -1, np.cumsum(~is_noise) - 1))
    return context.run_program(elementwise.take_rows, x, rows, is_last=True), rank


def _solve_scaled(
    context: RoutineContext,
    a: MatrixView,
    b: MatrixView,
    values: np.ndarray,
    norms: np.ndarray,
    cutoff: float,
) -> tuple[Any, int]:
    """Return x, and the rank of `a` after its columns are divided by their `norms`."""
    scales = to_column_scales(norms, a.dtype)
    # Scaling n columns raises the condition number by at most √n, and by the ratio of their norms.
    growth = min(a.shape[1] ** 0.5, float(scales.max()) / float(scales.min()))
    if _needs_double(a, values):
        # The scale of a column affects a minimum-norm solution, but not a triangular one.
        if a.shape[0] < a.shape[1]:
            raise _SinglePrecisionError
        context = context.fork_steps("scaled")
    elif _count_above(values, cutoff * growth) == len(values):
        return _solve_full_rank(context, a, b), len(values)
    divisors = context.to_input_device(scales)
    scaled = to_view(context.run_program(elementwise.scale_rows, a.T, divisors, divide=True).T)
    if _needs_double(a, scaled_values := compute_singular_values(context, scaled)):
        raise _SinglePrecisionError
    rank = _count_above(scaled_values, cutoff)
    if not is_single(context.dtype):
        rank = _find_gap(scaled_values, _count_above(values, cutoff), rank)
    if rank == len(values):
        return _solve_full_rank(context, a, b), rank
    if not rank:
        return None, 0
    # Keep only the combinations of the equations that are larger than rounding errors.
    basis = to_adjoint(context, to_view(compute_scaled_svd(context, scaled)[0][:, :rank]))
    a, b = (context.run_to_view(matmul, basis, x, tile=context.tile_size) for x in (a, b))
    return solve_minimum_norm(context, a, b, noise=4 * float(scaled_values[rank])), rank


def _find_gap(scaled_values: np.ndarray, unscaled_rank: int, scaled_rank: int) -> int:
    """Return the first rank between these two at which the values drop sharply, or `scaled_rank`.

    A small column that was computed from large numbers has errors far above its own rounding. If
    it depends on others, those leave a gap, which ill-conditioned data such as powers does not.
    """
    for rank in range(max(unscaled_rank, 1), scaled_rank):
        if scaled_values[rank] * MIN_VALUE_GAP <= scaled_values[rank - 1]:
            return rank
    return scaled_rank


def _solve_by_cutoff(
    context: RoutineContext, a: MatrixView, b: MatrixView, values: np.ndarray, rcond: float
) -> tuple[Any, int]:
    # The rounding errors of single precision must not decide whether a value is above `rcond`.
    rank = _count_above(values, rcond)
    if _needs_double(a, values if rcond < SINGLE_SVD_ERROR else values[: max(rank, 1)]):
        raise _SinglePrecisionError
    if rank == len(values):
        # A tiny rcond may count a value that is only a rounding error, in a singular matrix.
        with suppress(np.linalg.LinAlgError):
            return _solve_full_rank(context, a, b), rank
    u, values, vh, exponent = compute_scaled_svd(context, a)
    if not (rank := _count_above(values := undo_scaling(values, exponent), rcond)):
        return None, 0
    context.use_square_tiles()
    run = context.run_program
    y = run(matmul, to_adjoint(context, to_view(u[:, :rank])), b)
    y = run(elementwise.scale_rows, y, context.to_input_device(values[:rank]), divide=True)
    return run(matmul, to_adjoint(context, to_view(vh[:rank])), y, is_last=True), rank


def _solve_full_rank(context: RoutineContext, a: MatrixView, b: MatrixView) -> Any:
    """Solve a x = b for a matrix that is wide or upper triangular."""
    if a.shape[0] < a.shape[1]:
        return solve_minimum_norm(context, a, b)
    return context.run_program(solve_triangular, a, b, lower=False, is_last=True)
