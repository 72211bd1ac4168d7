"""The language's objects as ordinary Python, which defines a program's semantics.

The compiler recognises these names and never calls them. Only `Program.sequential` runs them.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from lambdapack.errors import ProgramError, SSAError

#: The type of `zeros` in the program that is running sequentially, or None outside such a run.
common_dtype: ContextVar[DTypeLike | None] = ContextVar("common_dtype", default=None)


@dataclass(frozen=True)
class AxisTiling:
    """The division of `size` elements into tiles of `tile`, the last possibly shorter."""

    size: int
    tile: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "tile", max(1, min(self.tile, self.size)))

    @property
    def count(self) -> int:
        return -(-self.size // self.tile)

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(self.get_length(i) for i in range(self.count))

    def get_length(self, i: int) -> int:
        return min(self.tile, self.size - i * self.tile)

    def get_slice(self, i: int) -> slice:
        return slice(i * self.tile, i * self.tile + self.get_length(i))


class Pages:
    """Single-assignment pages with any number of indices. Reads and writes copy the value."""

    def __init__(self, values: Mapping[tuple[int, ...], Any] | None = None) -> None:
        self._values = dict(values or {})

    def items(self) -> list[tuple[tuple[int, ...], Any]]:
        """Return the index and the value of each page that has been written, in index order."""
        return [(index, self._values[index]) for index in sorted(self._values)]

    def __getitem__(self, key: Any) -> Any:
        indices = self._expand_key(key)
        if isinstance(indices, list):
            return [copy.deepcopy(self._read_page(index)) for index in indices]
        return copy.deepcopy(self._read_page(indices))

    def __setitem__(self, key: Any, value: Any) -> None:
        indices = self._expand_key(key)
        pairs = (
            zip(indices, value, strict=True) if isinstance(indices, list) else [(indices, value)]
        )
        for index, page in pairs:
            self._write_page(index, copy.deepcopy(page))

    def _expand_key(self, key: Any) -> tuple[int, ...] | list[tuple[int, ...]]:
        key = key if isinstance(key, tuple) else (key,)
        for axis, part in enumerate(key):
            if isinstance(part, slice):
                stop = self._get_axis_length(axis) if part.stop is None else part.stop
                positions = range(part.start or 0, stop, 1 if part.step is None else part.step)
                return [(*key[:axis], i, *key[axis + 1 :]) for i in positions]
        return key

    def _get_axis_length(self, axis: int) -> int:
        raise ProgramError("a slice of pages needs an end")

    def _read_page(self, index: tuple[int, ...]) -> Any:
        if index not in self._values:
            raise ProgramError(f"page {list(index)} is read before it is written")
        return self._values[index]

    def _write_page(self, index: tuple[int, ...], value: Any) -> None:
        if index in self._values:
            raise SSAError(f"page {list(index)} is written twice")
        self._values[index] = value


class Tiles(Pages):
    """A matrix as a grid of tiles that may be assigned repeatedly."""

    def __init__(self, array: np.ndarray, rows: AxisTiling, cols: AxisTiling) -> None:
        super().__init__()
        self._array = array.view()
        self._array.flags.writeable = False
        self.rows, self.cols = rows, cols
        self.grid = (rows.count, cols.count)
        self.shape, self.dtype = array.shape, array.dtype

    def to_numpy(self) -> np.ndarray:
        if not all(self.grid):
            return self._array.copy()
        array = np.block([self[i, :] for i in range(self.grid[0])])
        return array.astype(np.result_type(array, self.dtype))

    def _get_axis_length(self, axis: int) -> int:
        return self.grid[axis]

    def _read_page(self, index: tuple[int, ...]) -> Any:
        i, j = self._check_index(index)
        return self._values.get(index, self._array[self.rows.get_slice(i), self.cols.get_slice(j)])

    def _write_page(self, index: tuple[int, ...], value: Any) -> None:
        self._values[self._check_index(index)] = value

    def _check_index(self, index: tuple[int, ...]) -> tuple[int, ...]:
        if not all(0 <= i < count for i, count in zip(index, self.grid, strict=True)):
            raise ProgramError(f"tile {list(index)} is outside the grid {self.grid}")
        return index


def is_sequential_call(args: tuple, kwargs: dict[str, Any]) -> bool:
    """Return whether a program that is running sequentially passes these arguments."""
    is_running = common_dtype.get() is not None
    for value in (*args, *kwargs.values()):
        items = value if is_running and isinstance(value, list | tuple) else (value,)
        for item in items:
            if isinstance(item, Pages if is_running else Tiles):
                return True
    return False


def zeros(rows: AxisTiling, cols: AxisTiling, dtype: DTypeLike | None = None) -> Tiles:
    """Return zero tiles on the given axes, such as `A.rows` and `B.cols`."""
    dtype = common_dtype.get() if dtype is None else dtype
    return Tiles(np.zeros((rows.size, cols.size), dtype), rows, cols)


def zeros_like(matrix: Tiles, dtype: DTypeLike | None = None) -> Tiles:
    """Return zero tiles with another matrix's axes and type."""
    return zeros(matrix.rows, matrix.cols, matrix.dtype if dtype is None else dtype)


def pages() -> Pages:
    """Return single-assignment pages with any number of indices."""
    return Pages()
