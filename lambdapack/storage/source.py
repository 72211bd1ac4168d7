"""Sources, which read any block of an array on demand, and the geometry of blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from math import isqrt, prod
from typing import Any

import numpy as np

from lambdapack.errors import FormatError, LimitError, StoreError
from lambdapack.storage.masks import to_unmasked_array

BLOCK_BYTES = 32 * 2**20
MAX_ELEMENTS = 10**13
MAX_CHUNK_BYTES = 2**32

Shape = tuple[int, ...]
Region = tuple[slice, slice]


@dataclass(frozen=True, eq=False)
class ArraySource(ABC):
    """A small, picklable description of a vector or matrix that any worker can read."""

    shape: Shape
    dtype: np.dtype

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(map(int, self.shape)))
        object.__setattr__(self, "dtype", np.dtype(self.dtype).newbyteorder("="))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def paths(self) -> tuple[str, ...]:
        """The local paths that a worker must see."""
        return ()

    @property
    def is_read_by_tasks(self) -> bool:
        """Whether each task reads the blocks that it needs, so that no memory holds the array."""
        return bool(self.paths)

    def crop(self, region: Region) -> tuple["ArraySource", Region]:
        """Return the smallest source that a task needs to read `region`, and its region there."""
        return self, region

    @property
    def chunks(self) -> Shape | None:
        """The shape of the blocks in which the data is stored, if it has any."""
        return None

    def read(self, rows: slice, cols: slice) -> np.ndarray:
        """Return a block as a new 2-D array, in C or Fortran order. A vector is one column."""
        height, width = get_matrix_shape(self.shape)
        region = _clip_slice(rows, height), _clip_slice(cols, width)
        if 0 in (shape := get_region_shape(region)):
            return np.empty(shape, self.dtype)
        return self._read(*region).reshape(shape).astype(self.dtype, copy=False)

    def read_all(self) -> np.ndarray:
        return self.read(slice(None), slice(None)).reshape(self.shape)

    @abstractmethod
    def _read(self, rows: slice, cols: slice) -> np.ndarray:
        """Return the values of a non-empty block whose bounds lie inside the array."""


@dataclass(frozen=True, eq=False)
class SourceWrapper(ArraySource):
    """A source that reads another."""

    stored: ArraySource

    @property
    def paths(self) -> tuple[str, ...]:
        return self.stored.paths

    @property
    def chunks(self) -> Shape | None:
        return self.stored.chunks


@dataclass(frozen=True, eq=False)
class FunctionSource(ArraySource):
    function: Callable[[slice, slice], Any]

    def _read(self, rows: slice, cols: slice) -> np.ndarray:
        block = to_unmasked_array(self.function(rows, cols))
        shape = get_region_shape((rows, cols))
        call = f"for rows {rows.start}:{rows.stop} and columns {cols.start}:{cols.stop}"
        if block.shape not in (shape, shape[: len(self.shape)]):
            raise ValueError(f"the function returned shape {block.shape} {call}, not {shape}")
        if not np.can_cast(block.dtype, self.dtype, "same_kind"):
            raise TypeError(
                f"the function returned {block.dtype} {call}, but dtype={self.dtype} "
                f"was passed to from_function"
            )
        # Always a copy: the function may have returned data that it keeps.
        return block.astype(self.dtype)


def check_array_metadata(name: str, shape: Shape, dtype: Any, chunks: Shape | None = None) -> None:
    """Raise unless the metadata describes a numeric vector or matrix within the size limits."""
    if getattr(dtype, "kind", "O") not in "biufc":
        raise FormatError(f"{name} holds values of dtype {dtype}, not numbers")
    if len(shape) not in (1, 2) or min(shape) < 0:
        raise FormatError(f"{name} has shape {shape}, so it is not a vector or a matrix")
    if max(prod(shape), *shape) > MAX_ELEMENTS:
        raise LimitError(f"{name} has shape {shape}; the limit is {MAX_ELEMENTS:.0e} elements")
    if chunks and prod(shape) and min(chunks) < 1:
        raise FormatError(f"{name} has empty chunks, of shape {chunks}")
    if chunks and prod(chunks) * dtype.itemsize > MAX_CHUNK_BYTES:
        raise LimitError(
            f"{name} has chunks of shape {chunks}; the limit is {MAX_CHUNK_BYTES >> 30} GiB a chunk"
        )


def create_rewritten_error(path: object) -> StoreError:
    return StoreError(f"{path} was rewritten after it was opened; open it again")


@contextmanager
def report_missing_path(path: object) -> Iterator[None]:
    """Raise StoreError for a path that the client found and a task does not."""
    try:
        yield
    except FileNotFoundError as error:
        message = f"{path} is gone, or is not on a file system that every worker shares"
        raise StoreError(message) from error


def to_region(index: tuple[slice, ...]) -> Region:
    return index[0], index[1] if len(index) == 2 else slice(0, 1)


def get_matrix_shape(shape: Shape) -> tuple[int, int]:
    return shape[0], shape[1] if len(shape) == 2 else 1


def get_region_shape(region: Region) -> tuple[int, int]:
    rows, cols = region
    return rows.stop - rows.start, cols.stop - cols.start


def choose_block_shape(shape: Shape, dtype: np.dtype, unit: Shape | None = None) -> Shape:
    """Return a nearly square shape of about `BLOCK_BYTES` that is a multiple of `unit`."""
    height, width = (max(size, 1) for size in get_matrix_shape(shape))
    unit_rows, unit_cols = (max(size, 1) for size in get_matrix_shape(unit or (1, 1)))
    elements = BLOCK_BYTES // dtype.itemsize

    def round_length(length: int, step: int, size: int) -> int:
        return size if length >= size else min(size, max(length // step, 1) * step)

    rows = round_length(isqrt(elements), unit_rows, height)
    cols = round_length(elements // rows, unit_cols, width)
    return (round_length(elements // cols, unit_rows, height), cols)[: len(shape)]


def iter_regions(shape: Shape, block: Shape) -> Iterator[Region]:
    """Yield the regions of shape `block` that cover an array, in row-major order."""
    rows, cols = (
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(get_matrix_shape(shape), get_matrix_shape(block))
    )
    return product(rows, cols)


def _clip_slice(span: slice, size: int) -> slice:
    start, stop, step = span.indices(size)
    if step != 1:
        raise ValueError(f"the slices of a block must have step 1, not {step}")
    return slice(start, max(start, stop))
