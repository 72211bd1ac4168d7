"""LU factorizations, and the determinants that are computed from them."""

import math
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import LinAlgError, LinAlgWarning

from lambdapack import algorithms
from lambdapack.algorithms.elementwise import extract_triangle, take_rows
from lambdapack.algorithms.factored import make_permutation_matrix, solve_factored
from lambdapack.algorithms.stacked import stacked_lu
from lambdapack.errors import MemoryLimitError
from lambdapack.kernels.masks import keep_triangle, ldexp
from lambdapack.kernels.pivoting import compute_row_order
from lambdapack.kernels.tiles import like, to_host
from lambdapack.kernels.tournament import UnstablePivotsError
from lambdapack.linalg.arrays import fetch_to_host, to_view
from lambdapack.linalg.context import RoutineContext
from lambdapack.linalg.distribution import choose_stack_layout
from lambdapack.linalg.fast_paths import getrs, run_fast_path
from lambdapack.linalg.finite import diagnose_nonfinite_inputs
from lambdapack.linalg.scaling import find_max_abs, upscale_inputs
from lambdapack.linalg.triangular import parse_trans
from lambdapack.plan.rules import choose_panel_recipe
from lambdapack.runtime import MatrixView, create_input_view


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


@dataclass
class LUFactors:
    """L U = a[permutation], in LAPACK's storage. `pivots` is a host array."""

    context: RoutineContext
    lu: MatrixView
    pivots: np.ndarray

    @cached_property
    def permutation(self) -> np.ndarray:
        return compute_row_order(self.pivots, self.lu.shape[0])

    def solve(
        self, b: MatrixView, trans: str = "N", finite: bool = True, is_last: bool = False
    ) -> Any:
        context, lu = self.context, self.lu
        is_direct = context.runs_locally(lu, b)
        if is_direct and (x := run_fast_path(getrs, lu, self.pivots, b, trans)) is not None:
            return x
        solve = partial(context.run_program, solve_factored)
        if trans == "N":
            b = to_view(permute_rows(context, b, self.permutation)).astype(b.dtype)
            return solve(lu, b, trans, finite, is_last=is_last)
        x = to_view(solve(lu, b, trans, finite))
        return permute_rows(context, x, np.argsort(self.permutation), is_last)


def permute_rows(
    context: RoutineContext, a: MatrixView, rows: np.ndarray, is_last: bool = False
) -> Any:
    """Return a[rows]. For a block of vectors, indexing is faster than a program."""
    indices = like(a.array, rows.astype(np.int32))
    if a.is_local and a.shape[1] < 256 and not a.transposed:
        return a.array[indices]
    return context.run_program(take_rows, a, indices, is_last=is_last)


def factor_lu(
    context: RoutineContext, a: MatrixView, is_last: bool = False, allow_stacks: bool = True
) -> tuple[LUFactors, np.ndarray]:
    """Return the factors and the diagonal of U. Raises LinAlgError if they are not finite."""
    context.use_square_tiles()
    if 0 in a.shape:
        empty = to_view(context.create_zeros(a.shape, a.dtype))
        return LUFactors(context, empty, np.zeros(0, np.int32)), np.zeros(0, a.dtype)
    lu, pivots, diagonal = _run_lu(context, a, is_last, allow_stacks)
    lu, diagonal = to_view(lu), to_host(diagonal)
    # In a square matrix, NaN and infinity always propagate to the diagonal.
    if not np.isfinite(diagonal if a.shape[0] == a.shape[1] else find_max_abs(context, lu)).all():
        raise LinAlgError(
            "the LU factors overflow: the matrix is too large in scale, or its pivots grow"
        )
    return LUFactors(context, lu, to_host(pivots).astype(np.int32)), diagonal


def _run_lu(
    context: RoutineContext, a: MatrixView, is_last: bool, allow_stacks: bool
) -> tuple[Any, Any, Any]:
    """Use stacks where they are faster, or else partial pivoting if its panels fit a worker."""
    run = partial(context.run_program, is_last=is_last)
    if allow_stacks and (layout := choose_stack_layout(context, a)):
        with suppress(UnstablePivotsError):
            return run(stacked_lu, a, layout.class_count, tile=layout.tile)
    with suppress(MemoryLimitError):
        if not context.runs_locally(a):
            job = context.describe_job(algorithms.lu, a)
            if recipe := choose_panel_recipe(job, has_recipe=context.options.recipe is not None):
                return run(algorithms.lu, a, recipe=recipe)
        return run(algorithms.lu, a)
    try:
        return run(algorithms.tournament_lu, a)
    except UnstablePivotsError as instability:
        try:
            return run(algorithms.lu, a, tile=None)
        except MemoryLimitError as error:
            raise LinAlgError(f"{instability}, and with partial pivoting {error}") from None


def lu_factor(
    a: Any, overwrite_a: bool = False, check_finite: bool = True, **options: Any
) -> tuple[Any, Any]:
    """Return L and U in one matrix, and the pivots, for `lu_solve` or SciPy's `lu_solve`.

    Warns if `a` is singular. The pivots are always a local array, and `out=` takes the matrix.
    """
    context = RoutineContext(options, a=a)
    (a,) = context.prepare_inputs(context.require_matrix().shape)
    with diagnose_nonfinite_inputs(a=a):
        factors, diagonal = factor_lu(context, a, is_last=True)
    if not diagonal.all():
        message = f"Diagonal number {np.argmin(diagonal != 0) + 1} is exactly zero."
        warnings.warn(f"{message} Singular matrix.", LinAlgWarning, stacklevel=2)
    return context.finalize_results(factors.lu.array), context.to_input_device(factors.pivots)


def lu(
    a: Any,
    permute_l: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = True,
    p_indices: bool = False,
    **options: Any,
) -> tuple[Any, ...]:
    """Return P, L and U with a = P L U. `permute_l` gives P L and U, and `p_indices` L[p] U's p."""
    context = RoutineContext(options, output_count=2 if permute_l else 3, a=a)
    m, n = context.require_matrix().shape
    k = min(m, n)
    shapes: list[tuple[int, ...]] = [(m, k), (k, n)]
    dtypes = [context.dtype] * 2
    if not permute_l:
        shapes.insert(0, (m if k else 0,) * (1 if p_indices else 2))
        dtypes.insert(0, np.dtype(np.int32) if p_indices else context.real_dtype)
    (a,) = context.prepare_inputs(*shapes, dtypes=dtypes)
    with diagnose_nonfinite_inputs(a=a):
        factors, _ = factor_lu(context, a)
    packed, rows = factors.lu.array, np.argsort(factors.permutation).astype(np.int32)
    lower = context.run_to_view(extract_triangle, packed[:, :k], lower=True, unit_diagonal=True)
    if context.runs_locally(factors.lu) and k == m:
        # In place. With the program, which copies, `lu` is 11% slower at order 300.
        upper = run_fast_path(keep_triangle.function, packed, lower=False)
    else:
        upper = context.run_program(extract_triangle, packed[:k], lower=False, is_last=True)
    if permute_l:
        return context.finalize_results(permute_rows(context, lower, rows, is_last=True), upper)
    p = like(packed, rows if k else rows[:0])
    if not p_indices:
        p = context.run_program(make_permutation_matrix, p, context.real_dtype.name, is_last=True)
    return context.finalize_results(p, lower.array, upper)


def lu_solve(
    lu_and_piv: tuple[Any, Any],
    b: Any,
    trans: int | str = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
    **options: Any,
) -> Any:
    """Solve op(a) x = b, given `lu_factor(a)`. Raises LinAlgError if `a` is singular."""
    if not isinstance(lu_and_piv, tuple | list) or len(lu_and_piv) != 2:
        raise TypeError("lu_and_piv must be the pair (lu, piv) that lu_factor returns")
    trans = parse_trans(trans)
    context = RoutineContext(options, lu=lu_and_piv[0], b=b)
    packed, b = context.prepare_system(transposed=trans != "N")
    context.use_square_tiles()
    factors = LUFactors(context, packed, _validate_pivots(lu_and_piv[1], packed.shape[0]))
    with diagnose_nonfinite_inputs(lu=packed, b=b):
        return context.finalize_results(factors.solve(b, trans, check_finite, is_last=True))


def _validate_pivots(piv: Any, n: int) -> np.ndarray:
    pivots = fetch_to_host(create_input_view(piv, "piv").array).ravel()
    is_integral = pivots.dtype.kind in "iu" or np.isin(pivots, np.arange(n)).all()
    # A negative pivot wraps around to a large one.
    if len(pivots) != n or not is_integral or np.count_nonzero(pivots.real.astype(np.uint64) >= n):
        raise ValueError(f"piv must hold {n} integers from 0 to {n - 1}, but is {pivots}")
    return pivots.real.astype(np.int32)


def slogdet(a: Any, /, **options: Any) -> SlogdetResult:
    """Return the determinant's sign and the logarithm of its magnitude: 0 and -inf if singular."""
    context = RoutineContext(options, output_count=0, a=a)
    mantissa, exponent = _compute_determinant(context)
    sign = mantissa / abs(mantissa) if mantissa else 0
    logarithm = np.log(abs(mantissa)) + exponent * np.log(2) if mantissa else -np.inf
    return SlogdetResult(context.dtype.type(sign), context.real_dtype.type(logarithm))


def det(a: Any, /, **options: Any) -> Any:
    """Return the determinant. It overflows or underflows only if its own value is out of range."""
    context = RoutineContext(options, output_count=0, a=a)
    mantissa, exponent = _compute_determinant(context)
    return context.dtype.type(ldexp.function(np.array(mantissa), exponent))


def _compute_determinant(context: RoutineContext) -> tuple[Any, int]:
    """Return the determinant as a mantissa and a binary exponent."""
    context.require_matrix(square=True)
    (a,) = context.prepare_inputs()
    with diagnose_nonfinite_inputs(a=a):
        (a,), scaling_exponent = upscale_inputs(context, a)
        factors, diagonal = factor_lu(context, a)
    swap_count = np.count_nonzero(factors.pivots != np.arange(len(diagonal)))
    terms = diagonal.astype(np.promote_types(diagonal.dtype, float))
    exponent = -scaling_exponent * len(diagonal)
    while True:
        # With magnitudes from 1 to 2, the product of 512 terms is finite.
        exponents = np.frexp(np.abs(terms))[1] - 1
        terms, exponent = ldexp.function(terms, -exponents), exponent + int(exponents.sum())
        if len(terms) <= 512:
            break
        terms = np.multiply.reduceat(terms, np.arange(0, len(terms), 512))
    product = -terms.prod() if swap_count % 2 else terms.prod()
    shift = math.frexp(abs(product))[1] - 1
    return product * 2.0**-shift, exponent + shift
