"""Distinguishes a column of rounding errors from a column of data in small units.

Scaling the columns to unit norm would treat both as data. A column is a candidate only if its
norm is at most max(m, n) ε ‖a‖₂, which is NumPy's cutoff.
"""

import numpy as np

from lambdapack.linalg.arrays import fetch_to_host
from lambdapack.runtime import MatrixView

#: A ratio between consecutive column norms that separates rounding errors from data. Powers of a
#: variable, and units that range over many decades, have smaller ratios.
MIN_NORM_GAP = 2.0**30
#: The number of rows, evenly spaced, that are sampled from a candidate column.
SAMPLE_ROW_COUNT = 1024
#: Cancellation leaves entries under this magnitude, within this many ulps of each other.
MAX_RESIDUE, MAX_RESIDUE_SPREAD = 2.0**-8, 8
#: Nonzero integers up to this magnitude are data, such as an intercept beside squared timestamps.
MAX_INTEGER_DATA = 2.0**32


def find_noise_columns(a: MatrixView, norms: np.ndarray, spectral_norm: float) -> np.ndarray:
    """Return a mask of the columns of `a` that hold only rounding errors.

    `norms` are the columns' norms and `spectral_norm` is ‖a‖₂. NumPy keeps every small column of a
    single-precision matrix, so there only the entries themselves count as evidence.
    """
    relative_norms = norms / spectral_norm if spectral_norm else norms
    size, limits = max(*a.shape, 16), np.finfo(a.dtype)
    is_noise = (norms > 0) & (relative_norms <= size * float(limits.eps))
    if not is_noise.any():
        return is_noise
    (candidates,) = np.nonzero(is_noise)
    is_isolated = _is_below_gap(norms) & (relative_norms <= size * np.finfo(float).eps)
    sample = fetch_to_host(a.matrix[:: -(-a.shape[0] // SAMPLE_ROW_COUNT)][:, candidates])
    for index, column in zip(candidates, sample.astype(a.dtype).T):
        parts = np.stack([column.real, column.imag]).astype(float)
        if is_isolated[index]:
            is_noise[index] = not _is_integer_valued(parts)
        else:
            is_noise[index] = _is_cancellation_residue(parts, limits.nmant)
    return is_noise


def _is_below_gap(norms: np.ndarray) -> np.ndarray:
    ascending = np.sort(norms[norms > 0])
    below_gaps = ascending[:-1][ascending[:-1] <= ascending[1:] / MIN_NORM_GAP]
    return norms <= below_gaps.max(initial=0)


def _is_integer_valued(parts: np.ndarray) -> bool:
    return bool(0 < np.abs(parts).max() <= MAX_INTEGER_DATA and np.all(parts == np.round(parts)))


def _is_cancellation_residue(parts: np.ndarray, mantissa_bits: int) -> bool:
    """Whether each row of `parts` is nearly constant, and has lost half of its mantissa bits."""
    max_abs = np.abs(parts).max()
    if not 0 < max_abs < MAX_RESIDUE:
        return False
    multiples = np.ldexp(parts, mantissa_bits // 2 - int(np.frexp(max_abs)[1]))
    if np.any(multiples != np.round(multiples)):
        return False
    bits = int(np.bitwise_or.reduce(np.abs(multiples).astype(np.int64), axis=None))
    return bool(np.ptp(multiples, axis=1).max() <= MAX_RESIDUE_SPREAD * (bits & -bits))
