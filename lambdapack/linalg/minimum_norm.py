"""The minimum-norm solution of independent equations: with aᴴ = Q R, it is Q R⁻ᴴ b."""

from typing import Any

import numpy as np
import scipy.linalg

from lambdapack.algorithms import elementwise, matmul, reductions, solve_triangular, spectra
from lambdapack.linalg.arrays import fetch_to_host
from lambdapack.linalg.context import RoutineContext
from lambdapack.linalg.orthogonal import compute_qr
from lambdapack.plan.memory import fits_copies
from lambdapack.runtime import MatrixView, describe_input

#: If column norms differ by more than this factor, unpivoted QR loses the small columns' digits.
MAX_UNPIVOTED_NORM_RATIO = 100
#: Such equations are pivoted in the calling process if they have at most this many coefficients.
MAX_PIVOTED_ELEMENTS = 2**22
#: Larger ones are pivoted if sorting their columns fails, and a worker can hold this many copies.
PIVOTING_COPY_COUNT = 8
#: If they cannot be pivoted, a larger residual than this, relative to b, is an error.
MAX_SORTED_RESIDUAL = 1e-3
#: Components of a column below this many multiples of ε times its norm are set to zero.
NOISE_EPSILONS = 64


def to_adjoint(context: RoutineContext, a: MatrixView) -> MatrixView:
    if a.dtype.kind != "c":
        return a.T
    return context.run_to_view(elementwise.transpose, a, conjugate=True)


def to_column_scales(norms: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return `norms` as divisors for `dtype`. A zero norm is replaced by the smallest other one."""
    limits = np.finfo(dtype)
    smallest = norms[norms > 0].min(initial=limits.max)
    return np.clip(norms, max(smallest, limits.tiny), limits.max).astype(limits.dtype)


def solve_minimum_norm(
    context: RoutineContext, a: MatrixView, b: MatrixView, noise: float = 0
) -> Any:
    """Return the minimum-norm x with a x = b, for a matrix of full row rank.

    `noise` is the relative error of each column, if that exceeds the rounding error of `a.dtype`.
    """
    scales = to_column_scales(context.run_to_host(reductions.reduce_column_norms, a), a.dtype)
    if scales.max() / MAX_UNPIVOTED_NORM_RATIO <= scales.min():
        adjoint = to_adjoint(context, a)
        with context.transpose_tile():
            return _solve_from_adjoint(context, adjoint, b, is_last=True)
    if a.shape[0] * a.shape[1] > MAX_PIVOTED_ELEMENTS:
        x = _solve_sorted(context, a, b, scales)
        residual = _compute_relative_residual(context, a, x, b)
        if residual <= float(np.finfo(a.dtype).eps) ** (2 / 3):
            return x
        if not fits_copies(describe_input(a), PIVOTING_COPY_COUNT, context.machine):
            if residual <= MAX_SORTED_RESIDUAL:
                return x
            raise np.linalg.LinAlgError(
                f"the minimum-norm solution has a relative residual of {residual:.1e}, and the "
                "matrix is too large for column pivoting: scale its columns, or pass rcond="
            )
    factors = _factor_pivoted(fetch_to_host(a.matrix).astype(a.dtype), scales, noise)
    q, lower, z = map(context.to_input_device, factors)
    with context.override_options(tile=context.tile_size):
        b = context.run_program(matmul, z, b)
        y = context.run_program(solve_triangular, lower, b, lower=True)
        return context.run_program(matmul, q, y, is_last=True)


def _solve_sorted(context: RoutineContext, a: MatrixView, b: MatrixView, scales: np.ndarray) -> Any:
    """Solve with the columns in descending order of `scales`, which keeps the small ones' digits.

    It loses them if the large columns depend on each other, which the residual then shows.
    """
    adjoint, order = to_adjoint(context, a), np.argsort(-scales, kind="stable")
    forward, backward = map(context.to_input_device, (order, np.argsort(order)))
    with context.transpose_tile():
        adjoint = context.run_to_view(elementwise.take_rows, adjoint, forward)
        x = _solve_from_adjoint(context, adjoint, b, is_last=False)
        return context.run_program(elementwise.take_rows, x, backward)


def _compute_relative_residual(
    context: RoutineContext, a: MatrixView, x: Any, b: MatrixView
) -> float:
    """Return the largest ‖b − a x‖ / ‖b‖ over the right-hand sides."""
    residual = context.run_program(spectra.subtract_product, b, a, x, tile=context.tile_size)
    errors, norms = (context.run_to_host(reductions.reduce_column_norms, v) for v in (residual, b))
    return float((errors / np.where(norms > 0, norms, 1)).max())


def _solve_from_adjoint(
    context: RoutineContext, adjoint: MatrixView, b: MatrixView, is_last: bool
) -> Any:
    q, r = compute_qr(context, adjoint)
    y = context.run_program(solve_triangular, r, b, lower=False, trans="C", tile=context.tile_size)
    return context.run_program(matmul, q, y, is_last=is_last)


def _factor_pivoted(a: np.ndarray, scales: np.ndarray, noise: float) -> tuple[np.ndarray, ...]:
    """Return Q, a lower triangular L and a unitary Z with Z a = L Qᴴ, accurate in each column.

    A large column that depends on others differs from them by rounding errors, which can exceed a
    small column. So `a` is first made triangular, large columns first, and the remainder of each
    dependent column is set to zero.
    """
    eps = np.finfo(a.dtype).eps
    logs = np.log(scales) - np.log(scales.max())
    if logs.min() < np.log(np.finfo(a.dtype).tiny):
        raise np.linalg.LinAlgError(
            f"a is rank-deficient, and its columns differ in scale by more than {a.dtype} spans, "
            f"from {scales.min():.1e} to {scales.max():.1e}: scale them"
        )
    # The weights keep the columns' order, but not so far apart that an error could become a pivot.
    weights = np.exp(logs * min(1, np.log(max(noise, eps)) / 4 / logs.min()))
    z, t, columns = scipy.linalg.qr(a / scales * weights, mode="economic", pivoting=True)
    t /= weights[columns]
    t[(np.abs(t) < max(noise, NOISE_EPSILONS * eps)) & (np.eye(*t.shape) == 0)] = 0
    t *= scales[columns]

    order = np.argsort(-np.abs(t).max(axis=0), kind="stable")
    q, r, rows = scipy.linalg.qr(t[:, order].conj().T, mode="economic", pivoting=True)
    return q[np.argsort(columns[order])], r.conj().T, z[:, rows].conj().T
