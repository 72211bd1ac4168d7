"""Solutions and inverses by one program on stacks, with their reciprocal condition numbers.

Each function returns None if the program does not fit in memory or its pivots are unstable.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from lambdapack.algorithms.stacked import stacked_inverse, stacked_solve
from lambdapack.kernels.systems import require_finite_solution
from lambdapack.kernels.tournament import UnstablePivotsError
from lambdapack.linalg.arrays import fetch_to_host, to_view
from lambdapack.linalg.condition import create_probe, estimate_rcond, is_well_conditioned
from lambdapack.linalg.context import RoutineContext
from lambdapack.linalg.distribution import StackLayout, run_in_memory
from lambdapack.linalg.pivoted import LUFactors
from lambdapack.linalg.scaling import find_max_abs
from lambdapack.runtime import MatrixView


def solve_on_stacks(
    context: RoutineContext, layout: StackLayout, a: MatrixView, b: MatrixView, finite: bool
) -> tuple[Any, float | None] | None:
    """Return a⁻¹ b, and None for the condition number if the probe shows it to be harmless."""
    n, results = a.shape[0], None
    arguments = a, b, create_probe(n, a.dtype), layout.class_count, finite
    with suppress(UnstablePivotsError):
        results = run_in_memory(context, stacked_solve, *arguments, tile=layout.tile[0])
    if results is None:
        return None
    x, column_sums, probe_magnitude, lu, pivots = results
    norm = float(column_sums.max())
    if is_well_conditioned(probe_magnitude, norm, n, a.dtype):
        return x, None
    factors = LUFactors(context, to_view(lu), pivots)

    def solve_vectors(vectors: np.ndarray, adjoint: bool) -> np.ndarray:
        return fetch_to_host(factors.solve(to_view(vectors), "C" if adjoint else "N", finite=False))

    return x, estimate_rcond(solve_vectors, norm, n, a.dtype)


def invert_on_stacks(
    context: RoutineContext, layout: StackLayout, a: MatrixView
) -> tuple[Any, float | None] | None:
    """Return a⁻¹, whose norm gives the condition number exactly."""
    results, keywords = None, {"tile": layout.tile[0], "is_last": True}
    with suppress(UnstablePivotsError):
        results = run_in_memory(context, stacked_inverse, a, layout.class_count, **keywords)
    if results is None:
        return None
    inverse, column_sums, inverse_sums = results
    if not np.isfinite(inverse_sums).all():  # A sum of finite entries may have overflowed.
        require_finite_solution(np.isfinite(find_max_abs(context, to_view(inverse))))
    norm, inverse_norm = np.nan_to_num([column_sums.max(), inverse_sums.max()]).tolist()
    return inverse, 1 / (norm * inverse_norm)
