"""Blocks of uncompressed arrays in files: .npy files, memory maps and plain Zarr chunks."""

import mmap
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal, Self

import numpy as np

from lambdapack.errors import FormatError
from lambdapack.storage.source import (
    ArraySource,
    Region,
    Shape,
    create_rewritten_error,
    get_matrix_shape,
    get_region_shape,
    report_missing_path,
)

#: The most that is mapped at a time, since mapped pages count as a worker's memory.
WINDOW_BYTES = 8 * 2**20

#: An offset in a file, and the bytes to write there.
Extent = tuple[int, memoryview]


@dataclass(frozen=True)
class RawLayout:
    """The byte offsets of a matrix's elements in a file."""

    dtype: np.dtype
    offset: int
    strides: tuple[int, int]

    @classmethod
    def from_shape(cls, shape: Shape, dtype: np.dtype, offset: int = 0, order: str = "C") -> Self:
        height, width = get_matrix_shape(shape)
        size = dtype.itemsize
        return cls(dtype, offset, (width * size, size) if order == "C" else (size, height * size))

    @property
    def order(self) -> Literal["C", "F"]:
        return "F" if abs(self.strides[0]) < abs(self.strides[1]) else "C"

    def get_offset(self, row: int, col: int) -> int:
        return self.offset + row * self.strides[0] + col * self.strides[1]

    def allocate_block(self, region: Region) -> np.ndarray:
        return np.empty(get_region_shape(region), self.dtype.newbyteorder("="), self.order)

    def read_block(self, file: BinaryIO, region: Region, out: np.ndarray) -> None:
        start = self.get_offset(region[0].start, region[1].start)
        out, strides = (out.T, self.strides[::-1]) if self.order == "F" else (out, self.strides)
        _, end = _get_byte_range(start, strides, out)
        if end > (size := os.fstat(file.fileno()).st_size):
            raise FormatError(f"{file.name} is truncated: expected {end} bytes, found {size}")
        if out.flags.c_contiguous and out.strides == strides and out.dtype == self.dtype:
            file.seek(start)
            file.readinto(out.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
            return
        step = max(WINDOW_BYTES // max(abs(strides[0]), 1), 1)
        for row in range(0, len(out), step):
            rows, offset = out[row : row + step], start + row * strides[0]
            low, high = _get_byte_range(offset, strides, rows)
            low -= low % mmap.ALLOCATIONGRANULARITY
            with mmap.mmap(file.fileno(), high - low, access=mmap.ACCESS_READ, offset=low) as data:
                rows[...] = np.ndarray(rows.shape, self.dtype, data, offset - low, strides)

    def iter_extents(self, region: Region, block: np.ndarray) -> Iterator[Extent]:
        """Yield the bytes of `block`, with their offsets in a C-ordered file."""
        rows, cols = region
        block = np.ascontiguousarray(block, self.dtype)
        if block.shape[1] * block.itemsize == self.strides[0]:
            block = block.reshape(1, -1)
        for row, row_bytes in enumerate(block.view(np.uint8), rows.start):
            yield self.get_offset(row, cols.start), row_bytes.data


@dataclass(frozen=True, eq=False)
class RawSource(ArraySource):
    path: str
    layout: RawLayout
    #: The file's size and modification time, if they must not change.
    version: tuple[int, int] | None = None

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,)

    def _read(self, rows: slice, cols: slice) -> np.ndarray:
        block = self.layout.allocate_block((rows, cols))
        with report_missing_path(self.path), open(self.path, "rb") as file:
            if self.version not in (None, get_file_version(file)):
                raise create_rewritten_error(self.path)
            self.layout.read_block(file, (rows, cols), block)
        return block


def get_file_version(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def write_extents(path: Path, extents: Iterable[Extent], min_size: int = 0) -> None:
    """Write in place. With a `min_size`, the file is created if it does not exist."""

    def open_without_truncating(name: str, flags: int) -> int:
        return os.open(name, flags | (os.O_CREAT if min_size else 0), 0o666)

    with report_missing_path(path), open(path, "r+b", opener=open_without_truncating) as file:
        if os.fstat(file.fileno()).st_size < min_size:
            file.truncate(min_size)
        for offset, data in extents:
            file.seek(offset)
            file.write(data)


def _get_byte_range(start: int, strides: Shape, block: np.ndarray) -> tuple[int, int]:
    spans = [(size - 1) * stride for size, stride in zip(block.shape, strides)]
    low = start + sum(min(span, 0) for span in spans)
    return low, low + sum(map(abs, spans)) + block.itemsize
