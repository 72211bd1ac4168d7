"""Hermitian positive definite matrices."""

from typing import Any

from lambdapack import algorithms
from lambdapack.linalg.context import RoutineContext
from lambdapack.linalg.finite import diagnose_nonfinite_inputs, get_triangle_band
from lambdapack.linalg.scaling import scale_by_power, upscale_inputs


def cholesky(
    a: Any, /, lower: bool | None = None, *, upper: bool | None = None, **options: Any
) -> Any:
    """Return the lower triangular L with L Lᴴ = a, or with `upper` the U with Uᴴ U = a.

    Only that triangle of `a` is read. Raises LinAlgError if `a` is not positive definite.
    """
    if lower is not None and upper is not None and bool(lower) == bool(upper):
        raise ValueError(f"lower={lower} and upper={upper} contradict each other")
    lower = not upper if lower is None else bool(lower)
    context = RoutineContext(options, a=a)
    (a,) = context.prepare_inputs(context.require_matrix(square=True).shape)
    with diagnose_nonfinite_inputs(a=(a, get_triangle_band(lower))):
        # The transpose of a Hermitian matrix is its conjugate, whose lower factor is Uᵀ.
        (a,), exponent = upscale_inputs(context, a if lower else a.T, band=get_triangle_band(True))
        scaled_factor = context.run_to_view(algorithms.cholesky, a, is_last=True)
    factor = scale_by_power(context, scaled_factor, -exponent // 2).array
    return context.finalize_results(factor if lower else factor.T)


def cho_factor(
    a: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = True,
    **options: Any,
) -> tuple[Any, bool]:
    """Return the factor and `lower`, for `cho_solve`. `a` is always checked and never modified."""
    return cholesky(a, lower, **options), lower


def cho_solve(
    c_and_lower: tuple[Any, bool],
    b: Any,
    overwrite_b: bool = False,
    check_finite: bool = True,
    **options: Any,
) -> Any:
    """Solve a x = b, given `cho_factor(a)`."""
    if not isinstance(c_and_lower, tuple | list) or len(c_and_lower) != 2:
        raise TypeError("c_and_lower must be the pair (factor, lower) that cho_factor returns")
    context, lower = RoutineContext(options, c=c_and_lower[0], b=b), bool(c_and_lower[1])
    c, b = context.prepare_system()
    with diagnose_nonfinite_inputs(c=(c, get_triangle_band(lower)), b=b):
        x = context.run_program(algorithms.cho_solve, c, b, lower, check_finite, is_last=True)
    return context.finalize_results(x)
