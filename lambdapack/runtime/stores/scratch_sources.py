"""Sources for results in a scratch directory. Each keeps its directory from being removed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from lambdapack.frontend import AxisTiling
from lambdapack.kernels.tiles import copy_as
from lambdapack.runtime.inputs import ChunkLocator
from lambdapack.runtime.worker.loaders import TileLoader, ZerosLoader
from lambdapack.storage import ArraySource
from lambdapack.storage.source import SourceWrapper


@dataclass(frozen=True, eq=False)
class StoredMatrix(ArraySource):
    """A result in page files."""

    tilings: tuple[AxisTiling, ...]
    tiles: dict[tuple[int, ...], TileLoader]
    directory: str
    #: A `ScratchDirectory`, which is pickled as a plain path.
    scratch: Any

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.directory,)

    @property
    def chunks(self) -> tuple[int, ...]:
        return tuple(axis.tile for axis in self.tilings)[: len(self.shape)]

    def _read(self, rows: slice, cols: slice) -> np.ndarray:
        def get_loader(i: int, j: int) -> TileLoader:
            shape = (self.tilings[0].get_length(i), self.tilings[1].get_length(j))
            return self.tiles.get((i, j)) or ZerosLoader(shape, self.dtype)

        locate = ChunkLocator(tuple(axis.lengths for axis in self.tilings), get_loader)
        block, is_owned = locate((rows, cols)).load({})
        return block if is_owned and block.dtype == self.dtype else copy_as(block, self.dtype)


@dataclass(frozen=True, eq=False)
class ScratchCopy(SourceWrapper):
    """A copy of a result in a `.npy` file."""

    scratch: Any

    def _read(self, rows: slice, cols: slice) -> np.ndarray:
        return self.stored.read(rows, cols)
