"""Loaders of the values that a task reads but does not compute."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from dask.typing import Key

from lambdapack.kernels.tiles import (
    Tile,
    copy_as,
    copy_into,
    get_memory_order,
    is_on_gpu,
    like,
    namespace,
)
from lambdapack.storage import ArraySource
from lambdapack.storage.masks import to_unmasked_array
from lambdapack.storage.page_files import PageFile

Region = tuple[slice, slice]
#: Input chunks and other tasks' outputs, by key.
DependencyValues = Mapping[Key, Any]


class TileLoader(Protocol):
    def get_dependency_keys(self) -> Iterable[Key]:
        return ()

    def load(self, dependencies: DependencyValues) -> tuple[Any, bool]:
        """Return the value and whether it is owned, that is, nothing else refers to it."""


@dataclass
class DependencyRef(TileLoader):
    """A dependency, or the part of it at `index`: a task output's slot or an array's region."""

    key: Key
    index: Any = None

    def get_dependency_keys(self) -> Iterable[Key]:
        return (self.key,)

    def load(self, dependencies: DependencyValues) -> tuple[Any, bool]:
        dependency = dependencies[self.key]
        return dependency if self.index is None else dependency[self.index], False


@dataclass
class PageFileLoader(TileLoader):
    file: PageFile
    slot: int

    def load(self, dependencies: DependencyValues) -> tuple[Any, bool]:
        return self.file[self.slot], True


@dataclass
class ZerosLoader(TileLoader):
    shape: tuple[int, ...]
    dtype: np.dtype

    def load(self, dependencies: DependencyValues) -> tuple[Tile, bool]:
        return np.zeros(self.shape, self.dtype), True


@dataclass
class SourceLoader(TileLoader):
    source: ArraySource
    region: Region

    def load(self, dependencies: DependencyValues) -> tuple[Tile, bool]:
        return self.source.read(*self.region), True


@dataclass
class RetilingLoader(TileLoader):
    """A tile made of pieces: (chunk loader, chunk shape, source region, target region)."""

    shape: tuple[int, int]
    pieces: list[tuple[TileLoader, tuple[int, int], Region, Region]]

    def get_dependency_keys(self) -> Iterable[Key]:
        return [key for chunk, *_ in self.pieces for key in chunk.get_dependency_keys()]

    def load(self, dependencies: DependencyValues) -> tuple[Tile, bool]:
        tile = None
        for loader, shape, source_region, target_region in self.pieces:
            chunk, is_owned = loader.load(dependencies)
            chunk = to_matrix(chunk)
            if chunk.shape != shape:
                raise ValueError(
                    f"a Dask array declares a chunk shape {shape}, but has {chunk.shape}"
                )
            if len(self.pieces) == 1:
                return chunk[source_region], is_owned and shape == self.shape
            if tile is None:
                tile = namespace(chunk).empty(
                    self.shape, chunk.dtype, order=get_memory_order(chunk)
                )
            # Chunks of zeros are on the host even where the others are on a GPU.
            tile = like(chunk if is_on_gpu(chunk) else tile, tile)
            tile = tile.astype(np.result_type(tile.dtype, chunk.dtype), copy=False)
            copy_into(tile[target_region], like(tile, chunk[source_region]))
        return tile, True


@dataclass
class ConvertingLoader(TileLoader):
    """An input tile in the dtype and orientation that the program sees."""

    loader: TileLoader
    dtype: np.dtype
    transposed: bool = False

    def get_dependency_keys(self) -> Iterable[Key]:
        return self.loader.get_dependency_keys()

    def load(self, dependencies: DependencyValues) -> tuple[Tile, bool]:
        tile, is_owned = self.loader.load(dependencies)
        if tile.dtype != self.dtype:
            if not np.can_cast(tile.dtype, self.dtype, "same_kind"):
                raise TypeError(f"an array that is read as {self.dtype} has a {tile.dtype} chunk")
            tile, is_owned = copy_as(tile, self.dtype), True
        return tile.T if self.transposed else tile, is_owned


def to_matrix(chunk: Any) -> Tile:
    """Return `chunk` without a mask, and as one column if it is a vector."""
    chunk = chunk if is_on_gpu(chunk) else to_unmasked_array(chunk)
    return chunk[:, None] if chunk.ndim == 1 else chunk
