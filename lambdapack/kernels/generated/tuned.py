"""Tuned equivalents of NumPy and SciPy calls, with those libraries' results and errors.

Each `try_` function returns None where it would differ from the library by more than rounding,
as for integers, mixed types or broadcasting. The caller then evaluates the expression as written.
"""

from __future__ import annotations

import cmath
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lambdapack.kernels import blas, dense
from lambdapack.kernels.blas.layout import PREFIXES
from lambdapack.kernels.blas.options import apply_trans
from lambdapack.kernels.checks import check
from lambdapack.kernels.definition import updating_kernel
from lambdapack.kernels.tiles import Tile, copy_as, is_on_gpu, is_tile, namespace, private_copy

#: SciPy's values of `trans`.
TRANS_FLAGS = {0: "N", 1: "T", 2: "C", "N": "N", "T": "T", "C": "C"}


def get_library_name(function: Any) -> str:
    """Return a name such as "scipy.linalg.qr", without the private modules that define it."""
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", None)
    if not (isinstance(module, str) and isinstance(name, str)):
        return ""
    return f"{module.partition('._')[0]}.{name}"


def _are_blas_tiles(first: Any, *others: Any) -> bool:
    return all(
        is_tile(tile)
        and tile.ndim == 2
        and tile.size
        and tile.dtype in PREFIXES
        and (tile.dtype, is_on_gpu(tile)) == (first.dtype, is_on_gpu(first))
        and type(tile) is type(first)
        for tile in (first, *others)
    )


def _multiply_factors(factors: tuple, dtype: np.dtype) -> Any:
    """Return the product of numbers that keep `dtype`, or None. BLAS would drop NaN times zero."""
    for factor in factors:
        is_number = isinstance(factor, int | float | complex | np.number)
        if not is_number or np.result_type(dtype, factor) != dtype:
            return None
    product = math.prod(x.item() if isinstance(x, np.number) else x for x in factors)
    return product if product and cmath.isfinite(product) else None


def _get_product_shape(a: Tile, b: Tile, trans_a: str, trans_b: str) -> tuple[int, int] | None:
    (rows, inner), (other, cols) = apply_trans(a.shape, trans_a), apply_trans(b.shape, trans_b)
    return (rows, cols) if inner == other else None


def try_multiply(a: Any, b: Any, *, alpha: tuple, trans_a: str, trans_b: str) -> Tile | None:
    """`alpha` holds the factors of the scale."""
    if not (_are_blas_tiles(a, b) and _get_product_shape(a, b, trans_a, trans_b)):
        return None
    scale = _multiply_factors(alpha, a.dtype)
    return scale and dense.multiply.function(a, b, alpha=scale, trans_a=trans_a, trans_b=trans_b)


def try_gemm(
    c: Any, a: Any, b: Any, *, alpha: tuple, beta: tuple, trans_a: str, trans_b: str
) -> Tile | None:
    """Overwrites `c`. `alpha` and `beta` hold the factors of the scales."""
    if not (_are_blas_tiles(c, a, b) and _get_product_shape(a, b, trans_a, trans_b) == c.shape):
        return None
    scales = {"alpha": _multiply_factors(alpha, c.dtype), "beta": _multiply_factors(beta, c.dtype)}
    if None in scales.values():
        return None
    return dense.gemm.function(c, a, b, **scales, trans_a=trans_a, trans_b=trans_b)


@updating_kernel("a", flops=dense.potrf.flops, efficiency=dense.potrf.efficiency)
def potrf(a: Tile, *, lower: bool, check_finite: bool) -> Tile:
    """Return the Cholesky factor of one triangle. As in NumPy, NaN alone is no error."""
    if check_finite:
        _check_finite(a)
    check(_require_positive_definite, blas.potrf(a, lower=lower))
    blas.zero_triangle(a, lower=not lower)
    return a


def try_potrf(a: Any, *, lower: Any, check_finite: Any) -> Tile | None:
    """Overwrites `a`."""
    if not (_are_blas_tiles(a) and a.shape[0] == a.shape[1]):
        return None
    return potrf.function(a, lower=bool(lower), check_finite=check_finite)


def try_trsm(
    a: Any, b: Any, *, side: str, lower: Any, trans: str, unit_diagonal: Any, check_finite: Any
) -> Tile | None:
    """Overwrites `b`."""
    if not (_are_blas_tiles(a, b) and a.shape == (b.shape[side == "right"],) * 2):
        return None
    if check_finite:
        _check_finite(a, b)
    if not unit_diagonal:
        check(_require_nonsingular, a.diagonal())
    flags = {"lower": bool(lower), "unit_diagonal": bool(unit_diagonal)}
    return dense.trsm.function(a, b, side=side, trans=trans, **flags)


def _check_finite(*tiles: Tile) -> None:
    for tile in tiles:
        check(_require_finite, namespace(tile).isfinite(tile).all())


def _require_finite(is_finite: Any) -> None:
    if not is_finite:
        raise ValueError("array must not contain infs or NaNs")


def _require_positive_definite(status: Any) -> None:
    if status:
        raise np.linalg.LinAlgError(
            f"a tile is not positive definite: its leading minor of order {status} is not positive"
        )


def _require_nonsingular(diagonal: np.ndarray) -> None:
    if not diagonal.all():
        row = np.argmin(diagonal != 0)
        raise np.linalg.LinAlgError(f"singular matrix: the tile's diagonal is zero in row {row}")


def _try_numpy_cholesky(a: Any, upper: Any = False) -> Tile | None:
    return _try_scipy_cholesky(a, not upper, check_finite=False)


def _try_scipy_cholesky(
    a: Any, lower: Any = False, overwrite_a: Any = False, check_finite: Any = True
) -> Tile | None:
    return try_potrf(private_copy(a), lower=lower, check_finite=check_finite)


def _try_solve_triangular(
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: Any = False,
    unit_diagonal: Any = False,
    overwrite_b: Any = False,
    check_finite: Any = True,
) -> Tile | None:
    if trans not in TRANS_FLAGS:
        return None
    flags = {"lower": lower, "unit_diagonal": unit_diagonal, "check_finite": check_finite}
    return try_trsm(a, private_copy(b), side="left", trans=TRANS_FLAGS[trans], **flags)


def _try_numpy_qr(a: Any, mode: Any = "reduced") -> Any:
    """GEQRT makes the same reflectors as NumPy's GEQRF, so the signs agree."""
    if not (_are_blas_tiles(a) and mode in ("reduced", "r")):
        return None
    reflectors, count = copy_as(a, a.dtype, "F"), min(a.shape)
    block_factor = blas.geqrt(reflectors)
    r = copy_as(reflectors[:count], a.dtype)
    blas.zero_triangle(r, lower=True)
    if mode == "r":
        return r
    q = namespace(a).eye(len(a), count, dtype=a.dtype, order="F")
    blas.gemqrt(reflectors, block_factor, q)
    return _get_qr_result_type()(q, r)


@functools.cache
def _get_qr_result_type() -> type:
    return type(np.linalg.qr(np.ones((1, 1))))


def _try_scipy_qr(a: Any, *args: Any, mode: Any = "full", **options: Any) -> Any:
    if args or options or mode != "economic" or not _are_blas_tiles(a):
        return None
    _check_finite(a)
    return tuple(_try_numpy_qr(a))


#: By library name, functions with the library's signature that leave their arguments unchanged.
REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "numpy.linalg.cholesky": _try_numpy_cholesky,
    "numpy.linalg.qr": _try_numpy_qr,
    "scipy.linalg.cholesky": _try_scipy_cholesky,
    "scipy.linalg.qr": _try_scipy_qr,
    "scipy.linalg.solve_triangular": _try_solve_triangular,
}


def call_replacement(name: str, fallback: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = REPLACEMENTS[name](*args, **kwargs)
    return fallback(*args, **kwargs) if result is None else result
