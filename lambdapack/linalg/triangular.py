"""Triangular systems."""

from typing import Any

from lambdapack import algorithms
from lambdapack.linalg.context import RoutineContext
from lambdapack.linalg.finite import diagnose_nonfinite_inputs, get_triangle_band
from lambdapack.linalg.scaling import upscale_inputs


def solve_triangular(
    a: Any,
    b: Any,
    trans: int | str = 0,
    *,
    lower: bool,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    **options: Any,
) -> Any:
    """Solve op(a) x = b, reading one triangle of `a`. Raises LinAlgError if that is singular."""
    trans = parse_trans(trans)
    context = RoutineContext(options, a=a, b=b)
    a, b = context.prepare_system(transposed=trans != "N")
    band, flags = get_triangle_band(lower, not unit_diagonal), (trans, unit_diagonal, check_finite)
    with diagnose_nonfinite_inputs(a=(a, band), b=b):
        if not unit_diagonal:
            (a, b), _ = upscale_inputs(context, a, b, band=band)
        x = context.run_program(algorithms.solve_triangular, a, b, lower, *flags, is_last=True)
    return context.finalize_results(x)


def parse_trans(trans: int | str) -> str:
    """Convert SciPy's `trans` argument to the BLAS flag."""
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f'trans must be 0, 1, 2, "N", "T" or "C", not {trans!r}')
    return trans if isinstance(trans, str) else "NTC"[trans]
