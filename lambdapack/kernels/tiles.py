"""Copying, stacking and splitting tiles, on whichever device holds them."""

from __future__ import annotations

import copy
import ctypes
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from lambdapack.kernels.device import require_cuda

#: A NumPy or CuPy array.
type Tile = Any
type Order = Literal["C", "F", "K"]

#: The block size for copies that change the memory order, such that both blocks stay in cache.
_COPY_BLOCK = 320
#: Rows that are a multiple of this many bytes apart share a few cache sets.
_CRITICAL_STRIDE = 512

_read_word = ctypes.c_size_t.from_address


def is_on_gpu(tile: object) -> bool:
    """Whether `tile` is a CuPy array. None can exist before CuPy is imported."""
    return "cupy" in sys.modules and isinstance(tile, getattr(sys.modules["cupy"], "ndarray", ()))


def is_tile(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_on_gpu(value)


def namespace(tile: object) -> Any:
    """Return `cupy` for a CuPy array, and otherwise `numpy`."""
    return sys.modules["cupy"] if is_on_gpu(tile) else np


def to_host(value: Any) -> Any:
    """Copy a CuPy array to NumPy, which synchronizes the device. Other values are unchanged."""
    return sys.modules["cupy"].asnumpy(value, order="A") if is_on_gpu(value) else value


def to_gpu(value: Any) -> Any:
    """Copy a NumPy array to the current GPU, synchronously. Other values are unchanged."""
    if isinstance(value, np.ndarray):
        return require_cuda().asarray(value, order=get_memory_order(value), blocking=True)
    return value


def map_tiles(function: Callable[[Tile], Any], value: Any) -> Any:
    """Apply `function` to `value` if it is a tile, or to the tiles in its lists and tuples."""
    if type(value) in (list, tuple):
        return type(value)(map_tiles(function, item) for item in value)
    return function(value) if is_tile(value) else value


def is_view_of_larger_array(value: Any) -> bool:
    """Whether `value` is a view that keeps a larger array alive."""
    return getattr(getattr(value, "base", None), "nbytes", 0) > getattr(value, "nbytes", 0)


def like(tile: Tile, value: Any) -> Tile:
    """Return `value` as an array on the device of `tile`, or of a Dask array's chunks."""
    return namespace(getattr(tile, "_meta", tile)).asarray(value)


def get_memory_order(tile: Tile) -> Literal["C", "F"]:
    """Return the memory order that is closer to the strides of `tile`."""
    if tile.ndim != 2:
        return "F" if tile.flags.f_contiguous and not tile.flags.c_contiguous else "C"
    row_stride, column_stride = tile.strides
    return "F" if abs(row_stride) < abs(column_stride) else "C"


def copy_into(target: Tile, source: Tile) -> None:
    """Do `target[...] = source` for equal shapes, by blocks if their memory orders differ."""
    if (
        not isinstance(source, np.ndarray)
        or source.ndim != 2
        or source.size < 2**14
        or min(source.shape) < 32
        or get_memory_order(source) == get_memory_order(target)
    ):
        target[...] = source
        return
    if get_memory_order(source) == "F":
        target, source = target.T, source.T
    is_critical = source.strides[0] % _CRITICAL_STRIDE == 0
    padded = np.empty((_COPY_BLOCK, _COPY_BLOCK + 8), source.dtype) if is_critical else None
    for i, j in itertools.product(*[range(0, size, _COPY_BLOCK) for size in source.shape]):
        block = np.s_[i : i + _COPY_BLOCK, j : j + _COPY_BLOCK]
        values = source[block]
        if padded is not None:
            rows, cols = values.shape
            padded[:rows, :cols] = values
            values = padded[:rows, :cols]
        target[block] = values


def copy_as(tile: Tile, dtype: Any, order: Order = "K") -> Tile:
    """Return a new contiguous array of `dtype` with the values of `tile`."""
    order = get_memory_order(tile) if order == "K" else order
    result = namespace(tile).empty(tile.shape, dtype, order=order)
    copy_into(result, tile)
    return result


def private_copy(value: Any, order: Order = "K") -> Any:
    """Return a writable, aligned copy of a tile, a tile slice or any other value.

    A slice that forms a column is copied into one buffer, so that `stack` needs no copy.
    """
    if is_tile(value):
        return copy_as(value, value.dtype.newbyteorder("="), order)
    if not isinstance(value, list):
        return copy.deepcopy(value)
    if _forms_column(value):
        return split(_copy_stacked(value, order), value)
    return [private_copy(item, order) for item in value]


def stack(tiles: Sequence[Tile], order: Order = "K") -> Tile:
    """Stack `tiles` vertically into one matrix.

    It is a view where they are adjacent rows of one buffer, and otherwise a copy in `order`.
    """
    if len(tiles) == 1:
        return tiles[0]
    if len({tile.shape[1:] for tile in tiles}) != 1:
        raise ValueError(f"cannot stack tiles of shapes {[tile.shape for tile in tiles]}")
    if not all(itertools.starmap(_is_adjacent, itertools.pairwise(tiles))):
        return _copy_stacked(tiles, order)
    first = tiles[0]
    return namespace(first).lib.stride_tricks.as_strided(
        first, shape=get_stacked_shape([tile.shape for tile in tiles]), strides=first.strides
    )


def split(matrix: Tile, like_tiles: Sequence[Tile]) -> list[Tile]:
    """Return views of consecutive rows of `matrix`, with the row counts of `like_tiles`."""
    offsets = [0, *itertools.accumulate(tile.shape[0] for tile in like_tiles)]
    if offsets[-1] != matrix.shape[0]:
        raise ValueError(
            f"cannot split {matrix.shape[0]} rows into tiles with {offsets[-1]} in all"
        )
    return [matrix[start:stop] for start, stop in itertools.pairwise(offsets)]


def get_address(tile: Tile) -> int:
    """Return the address of the first element, in host or device memory."""
    if isinstance(tile, np.ndarray):
        # What C's PyArray_DATA reads. `tile.ctypes.data` costs as much as a 32×32 product.
        return _read_word(id(tile) + object.__basicsize__).value
    return tile.data.ptr


def is_writable(tile: Tile) -> bool:
    """Whether `tile` is writable. CuPy has no read-only arrays."""
    return not isinstance(tile, np.ndarray) or tile.flags.writeable


def _forms_column(values: list[Any]) -> bool:
    return (
        all(is_tile(value) and value.ndim > 0 for value in values)
        and len({(is_on_gpu(tile), tile.shape[1:], tile.dtype) for tile in values}) == 1
    )


def _is_adjacent(upper: Tile, lower: Tile) -> bool:
    return (
        upper.base is not None
        and upper.base is lower.base
        and upper.dtype == lower.dtype
        and upper.strides == lower.strides
        and is_writable(upper) == is_writable(lower)
        and get_address(lower) == get_address(upper) + upper.shape[0] * upper.strides[0]
    )


def get_stacked_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    return (sum(shape[0] for shape in shapes), *shapes[0][1:])


def _copy_stacked(tiles: Sequence[Tile], order: Order) -> Tile:
    dtype = np.result_type(*{tile.dtype for tile in tiles})
    order = get_memory_order(tiles[0]) if order == "K" else order
    shape = get_stacked_shape([tile.shape for tile in tiles])
    matrix = namespace(tiles[0]).empty(shape, dtype, order=order)
    for view, tile in zip(split(matrix, tiles), tiles):
        copy_into(view, tile)
    return matrix
