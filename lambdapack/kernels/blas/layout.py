"""Describes a strided tile to Fortran: as a column-major matrix, its transpose, or a copy."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from lambdapack.kernels.tiles import Tile, is_on_gpu

type MemoryOrder = Literal["C", "F"]

#: The letter that starts a routine's name, for each type that BLAS computes in.
PREFIXES = {np.dtype(code): prefix for code, prefix in zip("fdFD", "sdcz")}

_LARGEST_INDEX = 2**31 - 1


def get_routine_name(name: str, dtype: np.dtype) -> str:
    """Return the typed name. For real types, `he` and `un` become `sy` and `or`."""
    if dtype not in PREFIXES:
        raise TypeError(f"{name} needs float32, float64, complex64 or complex128, not {dtype}")
    if dtype.kind == "f":
        name = {"he": "sy", "un": "or", "hb": "sb", "hp": "sp"}.get(name[:2], name[:2]) + name[2:]
    return PREFIXES[dtype] + name


class BlasOperand(NamedTuple):
    """A placeholder for two BLAS arguments: a pointer and a leading dimension."""

    #: The tile's index among the call's tiles.
    position: int
    order: MemoryOrder
    leading: int
    #: Whether the routine works on a copy, which is copied back if `written`.
    is_copied: bool
    is_written: bool


@dataclass(frozen=True, eq=False)
class TileLayout:
    """All that a call depends on, other than a tile's address and values."""

    shape: tuple[int, int]
    dtype: np.dtype
    #: The leading dimension in each order in which BLAS can read the tile without a copy.
    leading: dict[MemoryOrder, int]
    is_writable: bool
    is_on_gpu: bool

    @property
    def orders(self) -> tuple[MemoryOrder, ...]:
        """The orders that need no copy, or else "F". A single row or column has both."""
        return tuple(self.leading) or ("F",)

    def describe_input(
        self, position: int, dtype: np.dtype, order: MemoryOrder | None = None
    ) -> BlasOperand:
        """Describe the tile as an input of type `dtype`, in `order` if one is given."""
        if self.dtype != dtype and np.result_type(self.dtype, dtype) != dtype:
            raise TypeError(f"a {self.dtype} operand does not fit a {dtype} result")
        order = order or self.orders[0]
        if order in self.leading and self.dtype == dtype:
            return BlasOperand(
                position, order, self.leading[order], is_copied=False, is_written=False
            )
        packed = max(1, self.shape[0 if order == "F" else 1])
        return BlasOperand(position, order, packed, is_copied=True, is_written=False)

    def describe_output(self, position: int, order: MemoryOrder | None = None) -> BlasOperand:
        """Describe the tile as an output, in `order` if one is given."""
        if not self.is_writable:
            raise ValueError("the tile to overwrite is read-only, or its elements overlap")
        return self.describe_input(position, self.dtype, order)._replace(is_written=True)


def get_layout(tile: Tile) -> TileLayout:
    try:
        flags = tile.flags.num
    except AttributeError:
        if not is_on_gpu(tile):
            raise TypeError(f"a tile is a NumPy or CuPy array, not {type(tile).__name__}") from None
        flags = None
    return _compute_layout(tile.shape, tile.strides, tile.dtype, flags)


@functools.lru_cache(maxsize=4096)
def _compute_layout(shape: Any, strides: Any, dtype: np.dtype, flags: int | None) -> TileLayout:
    if len(shape) != 2:
        raise ValueError(f"a tile must have two dimensions, not shape {shape}")
    if max(shape) > _LARGEST_INDEX:
        raise ValueError(f"a tile of shape {shape} is too large for 32-bit BLAS indices")
    aligned = flags is None or flags & 0x100  # NPY_ARRAY_ALIGNED
    writable = flags is None or flags & 0x400  # NPY_ARRAY_WRITEABLE
    broadcast = 0 not in shape and any(n > 1 and step == 0 for n, step in zip(shape, strides))
    candidates: dict[MemoryOrder, int | None] = {
        "F": _find_leading_dimension(shape, strides, dtype.itemsize),
        "C": _find_leading_dimension(shape[::-1], strides[::-1], dtype.itemsize),
    }
    leading = {order: size for order, size in candidates.items() if size and aligned}
    return TileLayout(
        shape, dtype, leading, bool(writable) and not broadcast, is_on_gpu=flags is None
    )


def _find_leading_dimension(shape: Any, strides: Any, itemsize: int) -> int | None:
    """Return the leading dimension of a column-major view, or None for other strides."""
    rows, cols = shape
    if rows == 0 or cols == 0:
        return max(1, rows)
    if rows > 1 and strides[0] != itemsize:
        return None
    if cols == 1:
        return rows
    leading, remainder = divmod(strides[1], itemsize)
    return leading if remainder == 0 and rows <= leading <= _LARGEST_INDEX else None
