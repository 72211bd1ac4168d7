"""Conversion to NumPy that refuses masked entries. `np.asarray` exposes the values under them."""

from typing import Any

import numpy as np


def to_unmasked_array(x: Any) -> np.ndarray:
    """Return `x` as a base-class array, or raise ValueError if it has masked entries."""
    if type(x) is np.ndarray:
        return x
    # `__array__` may return a masked array, as that of a netCDF4 variable does.
    array = np.asanyarray(x)
    rows = x if array.ndim > 1 and isinstance(x, list | tuple) else ()
    if any(map(_has_masked_entries, (x, array, *rows))):
        raise ValueError("the array has masked entries; choose their values with .filled(value)")
    return np.asarray(array)


def _has_masked_entries(x: Any) -> bool:
    # NumPy and Astropy both use this attribute. In pandas it is a method or a column.
    mask = getattr(x, "mask", None)
    return isinstance(mask, np.ndarray | np.bool_) and bool(mask.any())
