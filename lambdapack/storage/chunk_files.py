"""Direct access to the chunk files of a local, uncompressed Zarr array.

On a float64 matrix of order 2048 in the page cache, zarr 3.5 took 2.3 to 3.9 times the CPU time to
read tiles of 336 or 512, and 1.6 times to write chunks of 512. Importing it costs a worker 0.4 s.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from lambdapack.storage.raw import RawLayout, write_extents
from lambdapack.storage.source import Region, Shape, get_matrix_shape


@dataclass(frozen=True)
class ChunkFiles:
    directory: Path
    #: A chunk's file name, with `{}` for each index.
    key_template: str
    chunks: Shape
    layout: RawLayout
    #: The value of the elements of a chunk that has no file.
    fill_value: Any

    def read_block(self, region: Region) -> np.ndarray:
        block = self.layout.allocate_block(region)
        for path, chunk_region, block_region in self._iter_overlaps(region):
            try:
                with path.open("rb") as file:
                    self.layout.read_block(file, chunk_region, block[block_region])
            except FileNotFoundError:
                block[block_region] = self.fill_value
        return block

    def write_chunk(self, region: Region, block: np.ndarray) -> None:
        ((path, chunk_region, _),) = self._iter_overlaps(region)
        chunk_bytes = prod(self.chunks) * self.layout.dtype.itemsize
        write_extents(path, self.layout.iter_extents(chunk_region, block), chunk_bytes)

    def _iter_overlaps(self, region: Region) -> Iterator[tuple[Path, Region, Region]]:
        """Yield each chunk that `region` meets, and the overlap relative to it and to `region`."""
        for axes in product(*map(_iter_axis_overlaps, region, get_matrix_shape(self.chunks))):
            index, chunk_region, block_region = zip(*axes)
            yield self.directory / self.key_template.format(*index), chunk_region, block_region


def _iter_axis_overlaps(span: slice, size: int) -> Iterator[tuple[int, slice, slice]]:
    for index in range(span.start // size, (span.stop - 1) // size + 1):
        origin = index * size
        low, high = max(span.start, origin), min(span.stop, origin + size)
        yield index, slice(low - origin, high - origin), slice(low - span.start, high - span.start)
