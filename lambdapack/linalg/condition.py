"""Estimates a condition number from a few solves."""

import functools
import warnings
from collections.abc import Callable

import numpy as np
from scipy.linalg import LinAlgWarning

from lambdapack.kernels.blas import lapack
from lambdapack.kernels.blas.host import get_integer_type

#: Returns a⁻¹ x, or a⁻ᴴ x if its second argument is true.
Solver = Callable[[np.ndarray, bool], np.ndarray]

#: The component of a normal vector along a given direction is below 1 / f with probability ~1 / f.
PROBE_SAFETY_FACTOR = 1e5


@functools.lru_cache(maxsize=8)
def create_probe(n: int, dtype: np.dtype) -> np.ndarray:
    """Return a read-only column of `n` normally distributed numbers, from a fixed seed."""
    probe = np.random.default_rng(0x1A3BDA).standard_normal((n, 1)).astype(dtype)
    probe.setflags(write=False)
    return probe


def is_well_conditioned(probe_magnitude: float, norm: float, n: int, dtype: np.dtype) -> bool:
    """Whether max |a⁻¹ probe| and the `norm` of a show that its condition number is below 1 / ε."""
    return probe_magnitude * norm * n * PROBE_SAFETY_FACTOR * float(np.finfo(dtype).eps) < 1


def warn_if_ill_conditioned(rcond: float | None, dtype: np.dtype) -> None:
    """Warn the caller of the routine that calls this, if `rcond` is below ε."""
    if rcond is not None and rcond < np.finfo(dtype).eps:
        message = f"An ill-conditioned matrix detected: rcond = {rcond:.3g}"
        warnings.warn(f"{message}. The result may not be accurate.", LinAlgWarning, 3)


def estimate_rcond(solve: Solver, norm: float, n: int, dtype: np.dtype) -> float | None:
    """Return LAPACK's estimate of 1 / (‖a‖₁ ‖a⁻¹‖₁), or None if one solve shows it to exceed ε."""
    # Right-hand sides of this magnitude keep the solutions in range at any scale of a.
    scale = min(norm, float(np.finfo(dtype).max)) ** 0.5
    probe = create_probe(n, dtype)
    with np.errstate(all="ignore"):
        solution = solve(probe * scale, False)
        if is_well_conditioned(float(np.abs(solution).max()), scale, n, dtype):
            return None
        inverse_norm = _estimate_one_norm(lambda x, adjoint: solve(x * scale, adjoint), n, dtype)
        estimates = [np.abs(solution).sum() / np.abs(probe).sum(), inverse_norm]
        return float(np.nan_to_num(1 / (np.float64(np.max(estimates)) * scale)))


def _estimate_one_norm(multiply: Solver, n: int, dtype: np.dtype) -> float:
    """Return Hager's estimate. `lacn2` requests a product with `kase` 1, and its adjoint with 2."""
    x, workspace = np.zeros((2, n), dtype)
    signs = [np.zeros(n, get_integer_type())] * (dtype.kind == "f")
    estimate = np.zeros((), np.finfo(dtype).dtype)
    kase, state = np.zeros((), get_integer_type()), np.zeros(3, get_integer_type())
    while True:
        lapack("lacn2", dtype, n, workspace, x, *signs, estimate, kase, state)
        if not kase:
            return float(estimate)
        x[:] = multiply(x[:, None], bool(kase == 2))[:, 0]
        if not np.isfinite(x).all():
            return np.inf
