"""Linear systems and inverses."""

from typing import Any, NamedTuple

import numpy as np

from lambdapack.algorithms.elementwise import mirror_triangle
from lambdapack.algorithms.stacked import stacked_inverse
from lambdapack.kernels.tiles import like
from lambdapack.linalg import structures
from lambdapack.linalg.condition import warn_if_ill_conditioned
from lambdapack.linalg.context import RoutineContext
from lambdapack.linalg.distribution import choose_stack_layout
from lambdapack.linalg.finite import FULL_BAND, Band, diagnose_nonfinite_inputs, get_triangle_band
from lambdapack.linalg.refinement import should_refine, solve_with_refinement
from lambdapack.linalg.scaling import upscale_inputs
from lambdapack.linalg.stacked import invert_on_stacks, solve_on_stacks
from lambdapack.linalg.structures import DefiniteSystem, GeneralSystem, TriangularSystem
from lambdapack.runtime import MatrixView


class MatrixStructure(NamedTuple):
    system_class: type[structures.LinearSystem]
    #: The diagonals that are read. None means the triangle that `lower=` names.
    band: Band | None
    #: For a matrix that is mirrored and then solved as general: whether to conjugate the mirror.
    conjugate: bool | None = None


STRUCTURES = {
    **dict.fromkeys((None, "general", "gen", "banded"), MatrixStructure(GeneralSystem, FULL_BAND)),
    **dict.fromkeys(("positive definite", "pos"), MatrixStructure(DefiniteSystem, None)),
    **dict.fromkeys(("symmetric", "sym"), MatrixStructure(GeneralSystem, None, conjugate=False)),
    **dict.fromkeys(("hermitian", "her"), MatrixStructure(GeneralSystem, None, conjugate=True)),
    "lower triangular": MatrixStructure(TriangularSystem, get_triangle_band(True)),
    "upper triangular": MatrixStructure(TriangularSystem, get_triangle_band(False)),
    "tridiagonal": MatrixStructure(structures.TridiagonalSystem, (-1, 1)),
    "diagonal": MatrixStructure(structures.DiagonalSystem, (0, 0)),
}


def solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
    *,
    refine: bool | None = None,
    **options: Any,
) -> Any:
    """Solve a x = b, or aᵀ x = b. Only the part of `a` that `assume_a` implies is read.

    Raises LinAlgError if `a` is singular, and warns if it nearly is. `refine` says whether to try
    single-precision factors first. By default they are tried where that is faster.
    """
    context = RoutineContext(options, a=a, b=b)
    structure, band = _get_structure(assume_a, lower)
    a, b = context.prepare_system(bool(transposed), is_reread=True)
    if 0 in b.shape:
        return context.finalize_results(like(b.array, np.zeros(b.array.shape, context.dtype)))
    with diagnose_nonfinite_inputs(a=(a, band), b=b):
        system_class = structure.system_class
        a, lower = _prepare_matrix(context, structure, band, bool(transposed))
        a = _materialize_matrix(context, structure, a)
        band = (-band[1], -band[0]) if transposed else band
        is_general = system_class is GeneralSystem
        (a, b), _ = upscale_inputs(context, a, b, band=FULL_BAND if is_general else band)
        can_refine = context.dtype.char in "dD" and (is_general or system_class is DefiniteSystem)
        if can_refine and refine is None:
            refine = should_refine(context, b.shape[0], b.shape[1], not is_general)
        if can_refine and refine:
            x = solve_with_refinement(context, system_class, a, lower, b)
            if x is not None:
                return context.finalize_results(x)
        layout = choose_stack_layout(context, a) if is_general else None
        if result := layout and solve_on_stacks(context, layout, a, b, check_finite):
            x, rcond = result
        else:
            system = system_class(context, a, lower)
            x, rcond = system.solve(b, finite=check_finite, is_last=True), system.estimate_rcond()
    warn_if_ill_conditioned(rcond, a.dtype)
    return context.finalize_results(x)


def inv(
    a: Any,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    assume_a: str | None = None,
    lower: bool = False,
    **options: Any,
) -> Any:
    """Return a⁻¹. Raises LinAlgError if `a` is singular, and warns if it nearly is."""
    context = RoutineContext(options, a=a)
    structure, band = _get_structure(assume_a, lower)
    (a,) = context.prepare_inputs(context.require_matrix(square=True).shape, is_reread=True)
    if 0 in a.shape:
        return context.finalize_results(context.create_zeros(a.shape))
    with diagnose_nonfinite_inputs(a=(a, band)):
        a, lower = _prepare_matrix(context, structure, band)
        is_general = structure.system_class is GeneralSystem
        layout = choose_stack_layout(context, a, stacked_inverse) if is_general else None
        if result := layout and invert_on_stacks(context, layout, a):
            inverse, rcond = result
        else:
            a = _materialize_matrix(context, structure, a)
            system = structure.system_class(context, a, lower)
            inverse, rcond = system.compute_inverse(), system.estimate_rcond()
    warn_if_ill_conditioned(rcond, a.dtype)
    return context.finalize_results(inverse)


def _get_structure(assume_a: str | None, lower: bool) -> tuple[MatrixStructure, Band]:
    """Return the structure that `assume_a` names, and the diagonals of `a` that are read."""
    if assume_a not in STRUCTURES:
        raise ValueError(
            f"assume_a={assume_a!r} is not a recognized matrix structure: use one of "
            + ", ".join(map(repr, STRUCTURES))
        )
    structure = STRUCTURES[assume_a]
    return structure, structure.band or get_triangle_band(bool(lower))


def _prepare_matrix(
    context: RoutineContext, structure: MatrixStructure, band: Band, transposed: bool = False
) -> tuple[MatrixView, bool]:
    """Return the matrix to factor, and whether its lower triangle is the one to read."""
    context.use_square_tiles()
    a = context.inputs[0].T if transposed else context.inputs[0]
    lower = (band[1] == 0) != transposed
    if structure.conjugate is not None:
        return context.run_to_view(mirror_triangle, a, lower, structure.conjugate), lower
    return a, lower


def _materialize_matrix(
    context: RoutineContext, structure: MatrixStructure, a: MatrixView
) -> MatrixView:
    """Return `a`, copied once if it is an input that is expensive to read repeatedly."""
    is_read_once = issubclass(structure.system_class, structures.TridiagonalSystem)
    return a if is_read_once or structure.conjugate is not None else context.materialize_input(a)
