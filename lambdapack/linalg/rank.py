"""The pseudo-inverse, the rank and the condition number."""

from typing import Any

import numpy as np

from lambdapack.algorithms import spectra
from lambdapack.kernels.summation import is_single
from lambdapack.linalg.context import RoutineContext
from lambdapack.linalg.norms import norm
from lambdapack.linalg.precision import to_double, to_result_type
from lambdapack.linalg.scaling import scale_by_power, scale_to_safe_range, undo_scaling
from lambdapack.linalg.spectral.singular import compute_scaled_singular_values, compute_scaled_svd
from lambdapack.linalg.structures import GeneralSystem
from lambdapack.runtime import MatrixView

#: The error of a singular value that is computed in single precision, relative to the largest.
SINGLE_SVD_ERROR = 512 * float(np.finfo(np.float32).eps)


def pinv(
    a: Any,
    rcond: float | None = None,
    hermitian: bool = False,
    *,
    rtol: float | None = None,
    **options: Any,
) -> Any:
    """Return the pseudo-inverse. Singular values of at most `rtol` times the largest are dropped.

    `rcond` is an alias of `rtol`, which is max(m, n, 10) ε by default, or 4 ε in single precision.
    """
    if rcond is not None and rtol is not None:
        raise ValueError(f"rcond={rcond} and rtol={rtol} are the same setting: pass only one")
    context = RoutineContext(options, a=a)
    shape = context.require_matrix(square=bool(hermitian)).shape[::-1]
    default = get_default_cutoff(shape, context.dtype, min_epsilons=10)
    rtol = _validate_rtol(rcond if rtol is None else rtol, default)
    (a,) = context.prepare_inputs(shape)
    if 0 in shape:
        return context.finalize_results(context.create_zeros(shape))
    u, values, vh, exponent = compute_scaled_svd(context, a, hermitian)
    if _is_rank_uncertain(values, rtol * values[0]):
        del u, vh
        context = context.fork_steps("double")
        u, values, vh, exponent = compute_scaled_svd(context, to_double(a), hermitian)
    inverses = np.divide(1, values, np.zeros_like(values), where=values > rtol * values[0])
    context.use_square_tiles()
    inverse = context.run_to_view(
        spectra.form_pseudo_inverse, u, context.to_input_device(inverses), vh
    )
    inverse = scale_by_power(context, inverse, -exponent)
    return context.finalize_results(to_result_type(context, inverse.array))


def matrix_rank(
    A: Any,
    tol: float | None = None,
    hermitian: bool = False,
    *,
    rtol: float | None = None,
    **options: Any,
) -> int:
    """Return the number of singular values above `tol`, or above `rtol` times the largest.

    `rtol` is max(m, n) ε by default, and at most 64 ε in single precision.
    """
    if tol is not None and rtol is not None:
        raise ValueError(f"tol={tol} and rtol={rtol} cannot both be set")
    context = RoutineContext(options, output_count=0, A=A)
    (a,) = context.inputs
    epsilons = min(max(a.shape), 64) if is_single(a.dtype) else max(a.shape)
    rtol = _validate_rtol(rtol, epsilons * float(np.finfo(a.dtype).eps))
    if hermitian := hermitian and a.ndim == 2:
        context.require_matrix(square=True)
    (a,) = context.prepare_inputs()
    a = MatrixView(a.matrix, a.dtype) if a.ndim == 1 else a
    while True:
        values, exponent = compute_scaled_singular_values(context, a, hermitian)
        with np.errstate(under="ignore"):
            cutoff = rtol * values.max(initial=0)
        cutoff = cutoff if tol is None else undo_scaling(float(tol), -exponent)
        if not _is_rank_uncertain(values, cutoff):
            return int(np.count_nonzero(values > cutoff))
        context, a = context.fork_steps("double"), to_double(a)


def get_default_cutoff(shape: tuple[int, ...], dtype: np.dtype, min_epsilons: int) -> float:
    """Return the fraction of the largest singular value up to which others are noise.

    In single precision it covers only the rounding of the data, which is up to 1.3 ε in a low-rank
    product of any size. So values near it must be computed in double precision.
    """
    return (4 if is_single(dtype) else max(*shape, min_epsilons)) * float(np.finfo(dtype).eps)


def _is_rank_uncertain(values: np.ndarray, cutoff: float) -> bool:
    """Whether a value that is above `cutoff` may be an error of single-precision arithmetic."""
    is_noise = values <= SINGLE_SVD_ERROR * values.max(initial=0)
    return is_single(values.dtype) and bool(np.any(is_noise & (values > cutoff)))


def cond(x: Any, p: Any = None, **options: Any) -> Any:
    """Return ‖x‖ ‖x⁻¹‖ in the norm `p`, or infinity if singular. The 2-norm takes any shape."""
    context, is_spectral = RoutineContext(options, output_count=0, x=x), p in (None, 2, -2)
    if 0 in (shape := context.require_matrix(square=not is_spectral).shape):
        raise np.linalg.LinAlgError(f"x has no condition number: its shape {shape} is empty")
    (a,) = context.prepare_inputs()
    with np.errstate(all="ignore"):
        if is_spectral:
            values, _ = compute_scaled_singular_values(context, a)
            ratio = values[-1] / values[0] if p == -2 else values[0] / values[-1]
        else:
            ratio = _compute_condition_from_inverse(context, a, p)
    return context.real_dtype.type(np.inf if np.isnan(ratio) else ratio)


def _compute_condition_from_inverse(context: RoutineContext, a: MatrixView, p: Any) -> Any:
    context.use_square_tiles()
    a, _ = scale_to_safe_range(context, a)
    options = {name: getattr(context.options, name) for name in ("tile", "device", "progress")}
    matrix_norm = norm(a, p, **options)
    try:
        inverse = GeneralSystem(context, a, lower=True).compute_inverse()
    except np.linalg.LinAlgError:
        return np.inf
    return matrix_norm * norm(inverse, p, **options)


def _validate_rtol(rtol: Any, default: float) -> float:
    if rtol is not None and not float(rtol) >= 0:
        raise ValueError(f"rtol must not be negative or NaN, but is {rtol}")
    return default if rtol is None else float(rtol)
