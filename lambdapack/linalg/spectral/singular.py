"""The singular value and polar decompositions. A wide matrix is handled as its transpose."""

from typing import Any, NamedTuple

import numpy as np

from lambdapack.algorithms import bands, matmul, solve_triangular, spectra
from lambdapack.linalg import scaling
from lambdapack.linalg.arrays import fetch_to_host, join_columns, to_view
from lambdapack.linalg.context import RoutineContext
from lambdapack.linalg.orthogonal import compute_implicit_qr, compute_qr, compute_r
from lambdapack.linalg.spectral.hermitian import compute_scaled_eigenvalues, scale_hermitian
from lambdapack.linalg.spectral.krylov import BlockLanczos, LanczosOptions, parse_lanczos_options
from lambdapack.linalg.spectral.qdwh import compute_eigenpairs, compute_polar_factor
from lambdapack.linalg.spectral.selection import (
    run_band_reduction,
    should_call_lapack,
    use_single_tile,
)
from lambdapack.runtime import MatrixView


class SVDResult(NamedTuple):
    U: Any
    S: Any
    Vh: Any


def svdvals(x: Any, /, **options: Any) -> Any:
    """Return the singular values in descending order."""
    return svd(x, compute_uv=False, **options)


def svd(
    a: Any,
    full_matrices: bool = False,
    compute_uv: bool = True,
    hermitian: bool = False,
    *,
    k: int | None = None,
    tol: float | None = None,
    maxiter: int | None = None,
    rng: Any = None,
    **options: Any,
) -> Any:
    """Return U, the descending S, and Vh, with a = U diag(S) Vh. Thin unless `full_matrices`.

    In each of the shorter vectors (Vh's rows, or U's columns if `a` is wide), the largest entry
    (the first, of those within 0.1% of it) is real and positive. With `k`, the k largest triplets
    are returned, each with its value accurate to rounding, or its residual below `tol` times that
    value. Raises LinAlgError if that takes over `maxiter` iterations. With `hermitian`, only the
    lower triangle is read.
    """
    context = RoutineContext(options, output_count=3 if compute_uv else 1, a=a)
    m, n = context.require_matrix(square=bool(hermitian)).shape
    lanczos_options = parse_lanczos_options(min(m, n), k, tol, maxiter, rng)
    count, full = int(k or min(m, n)), bool(full_matrices)
    if k and full and compute_uv:
        raise ValueError(f"k={k} gives {k} vectors, so it conflicts with full_matrices=True")
    if compute_uv:
        shapes = (m, m if full else count), (count,), (n if full else count, n)
        dtypes = [context.dtype, context.real_dtype, context.dtype]
        (a,) = context.prepare_inputs(*shapes, dtypes=dtypes)
    else:
        (a,) = context.prepare_inputs((count,), dtypes=[context.real_dtype])
    if compute_uv or lanczos_options:
        u, values, vh, exponent = compute_scaled_svd(context, a, hermitian, full, lanczos_options)
    else:
        values, exponent = compute_scaled_singular_values(context, a, hermitian)
    s = context.to_input_device(scaling.undo_scaling(values[:count], exponent))
    if not compute_uv:
        return context.finalize_results(s)
    if len(values) > count:
        u, vh = u[:, :count], vh[:count]
    return SVDResult(*context.finalize_results(u, s, vh))


def polar(a: Any, side: str = "right", **options: Any) -> tuple[Any, Any]:
    """Return U with orthonormal columns or rows, and the semidefinite P of a = U P or a = P U."""
    if side not in ("right", "left"):
        raise ValueError(f'side must be "right" or "left", not {side!r}')
    context = RoutineContext(options, output_count=2, a=a)
    m, n = context.require_matrix().shape
    shapes = (m, n), (n, n) if side == "right" else (m, m)
    (a,) = context.prepare_inputs(*shapes)
    if 0 in a.shape:
        return context.finalize_results(*map(context.create_zeros, shapes))
    a = a.T if m < n else a
    with (
        context.transpose_tile(m < n),
        use_single_tile(context, a, _is_one_call(context, a, "polar")),
    ):
        a, exponent = scaling.scale_to_safe_range(context, a)
        q, r = compute_qr(context, a) if m != n else (None, a)
        with context.override_options(tile=context.tile_size):
            u = _compute_square_polar_factor(context, to_view(r))
        u = u if q is None else context.run_program(matmul, q, u)
        with context.override_options(tile=context.tile_size):
            # On the left, P is a Uᴴ, which is the transpose of (Uᵀ)ᴴ aᵀ.
            factors = (u, a) if (side == "right") != (m < n) else (to_view(u).T, a.T)
            product = context.run_to_view(spectra.compute_hermitian_product, *factors)
            p = scaling.scale_by_power(context, product, exponent).array
    return context.finalize_results(u.T if m < n else u, p if side == "right" else p.T)


def compute_singular_values(context: RoutineContext, a: MatrixView) -> np.ndarray:
    """Return the descending singular values as a host array."""
    return scaling.undo_scaling(*compute_scaled_singular_values(context, a))


def compute_scaled_singular_values(
    context: RoutineContext, a: MatrixView, hermitian: bool = False
) -> tuple[np.ndarray, int]:
    """Return the descending singular values divided by a power of two, and its exponent."""
    if hermitian:
        values, exponent = compute_scaled_eigenvalues(context, a, lower=True)
        return -np.sort(-np.abs(values)), exponent
    if 0 in a.shape:
        return np.zeros(0, context.real_dtype), 0
    with context.transpose_tile(is_wide := a.shape[0] < a.shape[1]):
        a = a.T if is_wide else a
        with use_single_tile(context, a, _is_one_call(context, a, "svdvals")):
            a, exponent = scaling.scale_to_safe_range(context, a)
        if _is_tall(a):
            a = to_view(compute_r(context, a))
        if should_call_lapack(context, a, "svdvals"):
            return context.run_to_host(
                spectra.run_single_tile_svdvals, a, tile=max(a.shape)
            ), exponent
        return run_band_reduction(context, bands.svdvals, a), exponent


def compute_scaled_svd(
    context: RoutineContext,
    a: MatrixView,
    hermitian: bool = False,
    full: bool = False,
    lanczos_options: LanczosOptions | None = None,
) -> tuple[Any, np.ndarray, Any, int]:
    """Return U, the singular values divided by a power of two, Vh, and that power's exponent."""
    (m, n), first_exponent = a.shape, 0
    if not m or not n:
        u, v = (context.to_input_device(np.eye(k, k * full, dtype=a.dtype)) for k in (m, n))
        return u, np.zeros(0, context.real_dtype), v.T, 0
    if hermitian:
        a, first_exponent = scale_hermitian(context, a, lower=True)
    a = a.T if m < n else a
    with context.transpose_tile(m < n):
        if lanczos_options:
            u, values, vh, exponent = _compute_leading_triplets(context, a, lanczos_options)
        else:
            with use_single_tile(context, a, _is_one_call(context, a, "svd")):
                a, exponent = scaling.scale_to_safe_range(context, a)
                u, values, vh = _compute_all_triplets(context, a, full)
    exponent += first_exponent
    return (vh.T, values, u.T, exponent) if m < n else (u, values, vh, exponent)


def _is_tall(a: MatrixView) -> bool:
    """Whether it is faster to reduce `a` to its R factor first."""
    return a.shape[0] > 1.5 * a.shape[1]


def _is_one_call(context: RoutineContext, a: MatrixView, routine: str) -> bool:
    return not _is_tall(a) and should_call_lapack(context, a, routine)


def _compute_leading_triplets(
    context: RoutineContext, a: MatrixView, options: LanczosOptions
) -> tuple[Any, np.ndarray, Any, int]:
    a, exponent = context.materialize_input(a, keep_orientation=True), 0
    lanczos = BlockLanczos(context, a, options, hermitian=False)
    # The first product reveals a NaN or an extreme scale, which saves a pass to check for them.
    with context.override_options(tile=None):
        max_abs = scaling.find_max_abs(context, to_view(lanczos.first_product))
    if not scaling.is_in_safe_range(max_abs, a.dtype):
        a, exponent = scaling.scale_to_safe_range(context, a)
        lanczos = BlockLanczos(context, a, options, hermitian=False)
    if not (triplets := lanczos.solve()):
        return *_compute_all_triplets(lanczos.context, a, full=False), exponent
    u, values, v = triplets
    vh, u = lanczos.context.run_program(spectra.normalize_paired_signs, v, u, tile=None)
    return u, values, vh, exponent


def _compute_all_triplets(
    context: RoutineContext, a: MatrixView, full: bool
) -> tuple[Any, np.ndarray, Any]:
    (m, n), q, divisor, run = a.shape, None, None, context.run_program
    if m > n and (full or not _is_one_call(context, a, "svd")):
        if full:
            q, r = compute_qr(context, a, complete=True)
        else:
            q, divisor, r = compute_implicit_qr(context, a)
        a = to_view(r[:n])
    with context.override_options(tile=context.tile_size):
        if should_call_lapack(context, a, "svd"):
            u, values, v = run(spectra.run_single_tile_svd, a, tile=max(a.shape))
            values = fetch_to_host(values)
        else:
            # a = W P and P = V S Vᴴ, so U = W V. The eigenvalues of −P are in the required order.
            w = compute_polar_factor(context, a)
            values, v = compute_eigenpairs(
                context, run(spectra.compute_hermitian_product, w, a, -1.0)
            )
            u, values = run(matmul, w, v), np.abs(np.minimum(values, 0))
            del w
        vh, u = run(spectra.normalize_paired_signs, v, u)
    if q is None:
        return u, values, vh
    if full:
        return join_columns(run(matmul, q[:, :n], u), q[:, n:]), values, vh
    if divisor is not None:
        # Q is q divisor⁻¹. Dividing the small matrix saves a pass over the tall one.
        u = run(solve_triangular, divisor, u, False, tile=None)
    return context.run_program(matmul, to_view(q), u), values, vh


def _compute_square_polar_factor(context: RoutineContext, a: MatrixView) -> Any:
    if not should_call_lapack(context, a, "polar"):
        return compute_polar_factor(context, a)
    u, _, v = context.run_program(spectra.run_single_tile_svd, a, tile=a.shape[0])
    return context.run_program(spectra.multiply_by_adjoint, u, v)
