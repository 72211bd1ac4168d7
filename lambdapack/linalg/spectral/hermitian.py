"""Eigenvalues and eigenvectors of Hermitian matrices."""

from typing import Any, NamedTuple

import numpy as np

from lambdapack.algorithms import bands, spectra
from lambdapack.linalg.context import RoutineContext
from lambdapack.linalg.finite import get_triangle_band
from lambdapack.linalg.scaling import materialize_and_find_exponent, undo_scaling
from lambdapack.linalg.spectral.krylov import BlockLanczos, parse_lanczos_options
from lambdapack.linalg.spectral.qdwh import compute_eigenpairs
from lambdapack.linalg.spectral.selection import (
    run_band_reduction,
    should_call_lapack,
    use_single_tile,
)
from lambdapack.runtime import MatrixView


class EighResult(NamedTuple):
    eigenvalues: Any
    eigenvectors: Any


def eigvalsh(a: Any, UPLO: str = "L", **options: Any) -> Any:
    """Return the ascending eigenvalues of a Hermitian matrix. Only one triangle of `a` is read."""
    context = RoutineContext(options, a=a)
    shape = context.require_matrix(square=True).shape[:1]
    (a,) = context.prepare_inputs(shape, dtypes=[context.real_dtype])
    values = undo_scaling(*compute_scaled_eigenvalues(context, a, _is_lower(UPLO)))
    return context.finalize_results(context.to_input_device(values))


def eigh(
    a: Any,
    UPLO: str = "L",
    *,
    k: int | None = None,
    tol: float | None = None,
    maxiter: int | None = None,
    rng: Any = None,
    **options: Any,
) -> EighResult:
    """Return ascending eigenvalues and orthonormal eigenvectors, from one triangle of `a`.

    Each column's largest entry (the first, of those within 0.1% of it) is real and positive.
    With `k`, the k algebraically largest are returned, each accurate to rounding, or with a
    residual below `tol` times its value. Raises LinAlgError if that takes over `maxiter` steps.
    """
    context, lower = RoutineContext(options, output_count=2, a=a), _is_lower(UPLO)
    n = context.require_matrix(square=True).shape[0]
    lanczos_options = parse_lanczos_options(n, k, tol, maxiter, rng)
    count, dtypes = int(k or n), [context.real_dtype, context.dtype]
    (a,) = context.prepare_inputs((count,), (n, count), dtypes=dtypes)
    if not n:
        empty = context.create_zeros(0, context.real_dtype), context.create_zeros((0, 0))
        return EighResult(*context.finalize_results(*empty))
    context.use_square_tiles()
    is_one_call = not lanczos_options and should_call_lapack(context, a, "eigh")
    with use_single_tile(context, a, is_one_call):
        a, exponent = scale_hermitian(context, a, lower, mirror=not (is_one_call and lower))
        triplets = None
        if lanczos_options:
            lanczos = BlockLanczos(context, a, lanczos_options, hermitian=True)
            triplets, context = lanczos.solve(), lanczos.context
            del lanczos
        if triplets:
            values, vectors = triplets[1][::-1], triplets[2][:, ::-1]
        else:
            values, vectors = compute_eigenpairs(context, a)
            values, vectors = values[-count:], vectors[:, -count:]
        del a
        vectors = context.run_program(spectra.normalize_signs, vectors, is_last=True)
    values = context.to_input_device(undo_scaling(values, exponent))
    return EighResult(*context.finalize_results(values, vectors))


def scale_hermitian(
    context: RoutineContext, a: MatrixView, lower: bool, mirror: bool = True
) -> tuple[MatrixView, int]:
    """As `scale_to_safe_range`, from one triangle. With `mirror`, both triangles are filled in."""
    context.use_square_tiles()
    a, exponent = materialize_and_find_exponent(context, a, get_triangle_band(lower))
    if mirror or exponent:
        a = context.run_to_view(spectra.make_scaled_hermitian, a, lower, -exponent)
    return a, exponent


def compute_scaled_eigenvalues(
    context: RoutineContext, a: MatrixView, lower: bool
) -> tuple[np.ndarray, int]:
    """Return the ascending eigenvalues divided by a power of two, and its exponent."""
    if not a.shape[0]:
        return np.zeros(0, context.real_dtype), 0
    context.use_square_tiles()
    is_one_call = should_call_lapack(context, a, "eigvalsh")
    with use_single_tile(context, a, is_one_call):
        a, exponent = scale_hermitian(context, a, lower, mirror=False)
        # The transpose of a Hermitian matrix has the same eigenvalues.
        a = a if lower else a.T
        if is_one_call:
            return context.run_to_host(
                spectra.run_single_tile_eigvalsh, a, tile=a.shape[0]
            ), exponent
        return run_band_reduction(context, bands.eigvalsh, a), exponent


def _is_lower(uplo: str) -> bool:
    if not isinstance(uplo, str) or uplo.upper() not in ("L", "U"):
        raise ValueError(f'UPLO must be "L" or "U", not {uplo!r}')
    return uplo.upper() == "L"
