"""Compares a candidate's result with that of the default recipe."""

import math
from typing import Any

import dask
import numpy as np

#: As in LAPACK's tests, errors may reach this many times n ε.
ERROR_FACTOR = 30


def matches_reference(result: Any, expected: Any, size: int) -> bool:
    """Return whether `result` is `expected` up to rounding. `size` is the longest input axis."""
    if isinstance(expected, tuple | list):
        return all(matches_reference(*pair, size) for pair in zip(result, expected))
    if np.shape(result) != np.shape(expected):
        return False
    if not math.prod(np.shape(expected)):
        return True
    dtype = np.dtype(getattr(expected, "dtype", type(expected)))
    if dtype.kind not in "fc":
        return bool(np.all(result == expected))
    epsilon = np.finfo(dtype).eps
    error, scale = dask.compute(np.max(abs(result - expected)), np.max(abs(expected)))
    return bool(error <= min(ERROR_FACTOR * size * epsilon, math.sqrt(epsilon)) * scale)
