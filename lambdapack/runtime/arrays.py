"""Creates Dask arrays from finished task outputs, and locates the chunks of Dask inputs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import numpy as np
from dask.typing import Key

from lambdapack.frontend import AxisTiling
from lambdapack.kernels.device import require_cuda
from lambdapack.kernels.tiles import is_tile, private_copy
from lambdapack.runtime.inputs import ChunkLocator, Locator, create_verifier
from lambdapack.runtime.worker.loaders import (
    DependencyRef,
    DependencyValues,
    TileLoader,
    ZerosLoader,
)
from lambdapack.storage.inputs import is_instance

if TYPE_CHECKING:
    from dask.array import Array


def create_finished_array(
    name: str,
    tilings: tuple[AxisTiling, ...],
    dtype: np.dtype,
    tiles: Mapping[tuple[int, ...], DependencyRef],
    dependencies: DependencyValues,
    is_on_gpu: bool,
) -> Array:
    """Return an array of `tiles`, with zeros elsewhere. It has one axis for each of `tilings`."""
    from dask.array.core import Array, from_array
    from dask.highlevelgraph import HighLevelGraph
    from dask.task_spec import Task, TaskRef

    name = f"{name}-{uuid4().hex}"
    zeros = _create_gpu_zeros if is_on_gpu else np.zeros
    if not all(axis.count for axis in tilings):
        return from_array(zeros([axis.size for axis in tilings], dtype), name=name)
    layer: dict[Any, Any] = {}
    for index in itertools.product(*(range(axis.count) for axis in tilings)):
        key, shape = (name, *index), tuple(axis.get_length(i) for axis, i in zip(tilings, index))
        tile = tiles.get((*index, 0)[:2])
        if tile is None:
            layer[key] = Task(key, zeros, shape, dtype)
        elif is_future(dependency := dependencies[tile.key]):
            layer[dependency.key] = dependency
            layer[key] = Task(
                key, _extract_chunk, TaskRef(dependency.key), tile.index, shape, dtype
            )
        else:
            chunk = _extract_chunk(dependency, tile.index, shape, dtype)
            # Otherwise it may be a view of the caller's array.
            layer[key] = chunk if tile.index in dependency.owned_slots else private_copy(chunk)
    graph = HighLevelGraph.from_collections(name, layer)
    return Array(
        graph, name, [axis.lengths for axis in tilings], meta=zeros((0,) * len(tilings), dtype)
    )


def create_dask_locator(
    array: Array, add_dependency: Callable[[Key, Any], None], is_for_tasks: bool = True
) -> Locator:
    """Persist `array` and return its locator, which passes each chunk to `add_dependency`."""
    chunks = get_finished_chunks(array) or get_finished_chunks(array.persist())
    # Dask recomputes a lost chunk, perhaps from a file. lambdapack's results verify their inputs.
    needs_verification = is_for_tasks and any(
        isinstance(loader, DependencyRef) and loader.index is None and is_future(dependency)
        for loader, dependency in chunks.values()
    )
    verify = create_verifier(f"the Dask array {array.name}") if needs_verification else None

    def create_loader(i: int, j: int) -> TileLoader:
        loader, dependency = chunks[(i, j)[: array.ndim]]
        for key in loader.get_dependency_keys():
            add_dependency(key, dependency)
        return verify(loader, (i, j)) if verify else loader

    return ChunkLocator(array.chunks, create_loader)


def get_finished_chunks(array: Array) -> dict[tuple, tuple[TileLoader, Any]]:
    """Return each chunk's loader and dependency, or nothing if any chunk is still lazy."""
    layer = array.dask.layers.get(array.name)
    if layer is None or not layer.is_materialized():
        return {}
    chunks: dict[tuple, tuple[TileLoader, Any]] = {}
    name = f"input-{uuid4().hex}"
    for index in np.ndindex(array.numblocks):
        node = layer.get((array.name, *index))
        function = getattr(node, "func", None)
        if is_future(node):
            chunks[index] = DependencyRef(node.key), node
        elif is_tile(node):
            chunks[index] = DependencyRef((name, *index)), node
        # lambdapack's results are read from their task outputs, with no task to extract them.
        elif function is _extract_chunk and is_future(dependency := layer.get(node.args[0].key)):
            chunks[index] = DependencyRef(dependency.key, node.args[1]), dependency
        elif (
            function in (np.zeros, _create_gpu_zeros)
            and len(node.args) == 2
            and not node.dependencies
        ):
            chunks[index] = ZerosLoader(*node.args), None
        else:
            return {}
    return chunks


def _extract_chunk(output: Any, slot: int | None, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    return output[slot].reshape(shape).astype(dtype, copy=False)


def _create_gpu_zeros(shape: Any, dtype: np.dtype) -> Any:
    return require_cuda().zeros(shape, dtype)


def is_future(value: Any) -> bool:
    return is_instance(value, "distributed", "Future")
