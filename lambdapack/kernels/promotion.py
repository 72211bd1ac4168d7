"""Selects the dtype in which a kernel computes."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from lambdapack.kernels.blas.layout import PREFIXES
from lambdapack.kernels.tiles import Tile, copy_as


def _find_working_dtype(*types: Any) -> np.dtype:
    """Return the BLAS dtype for `types`, which are tiles' dtypes and scalars' Python types.

    Integers and bools alone give float64. A scalar can make the dtype complex, but never wider.
    """
    dtypes = [item for item in types if isinstance(item, np.dtype)]
    if all(dtype.kind in "biufc" for dtype in dtypes):
        common = np.result_type(*dtypes, 1j if any(item is complex for item in types) else 1.0)
        common = np.promote_types(common, np.float32)
        if common in PREFIXES:
            return common
    names = " and ".join(sorted({str(dtype) for dtype in dtypes}))
    raise TypeError(f"tiles of {names} do not fit float32, float64, complex64 or complex128")


# Typed, because `np.dtype(float) == float`.
get_working_dtype: Callable[..., np.dtype] = lru_cache(1024, typed=True)(_find_working_dtype)


def promote_tile(tile: Tile, dtype: np.dtype) -> Tile:
    """Return `tile` if it has `dtype`, and otherwise a converted copy."""
    return tile if tile.dtype == dtype else copy_as(tile, dtype)


def to_scalar(value: Any) -> Any:
    """Convert any number, or array of one element, to a Python number."""
    if type(value) in (int, float, complex):
        return value
    return value.item() if hasattr(value, "item") else float(value)
