"""Running the tasks that write the blocks of a Dask array."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import batched
from math import prod
from typing import Any
from uuid import uuid4

import dask
import numpy as np

from lambdapack.storage.lazy import DaskArray, get_local_chunks, get_source
from lambdapack.storage.masks import to_unmasked_array
from lambdapack.storage.source import BLOCK_BYTES, ArraySource, Region, get_region_shape, to_region

#: Writes a 2-D block to a region.
BlockWriter = Callable[[Region, np.ndarray], None]


@dataclass(frozen=True)
class _StoreTarget:
    """Adapts a `BlockWriter` to `dask.array.store`."""

    write: BlockWriter
    dtype: np.dtype

    def __setitem__(self, index: tuple[slice, ...], block: Any) -> None:
        region, block = to_region(index), _cast_block(block, self.dtype)
        shape = get_region_shape(region)
        if block.shape != (expected := shape[: len(index)]):
            message = f"the Dask array declares a {self.dtype} chunk of shape {expected}"
            raise ValueError(f"{message}, but computed one of shape {block.shape}")
        self.write(region, block.reshape(shape))


def to_host_array(block: Any) -> np.ndarray:
    return block.get() if hasattr(block, "__cuda_array_interface__") else to_unmasked_array(block)


def write_blocks(x: DaskArray, write: BlockWriter, chunks: Any = None) -> None:
    """Call `write` on each chunk of `x`, or each of `chunks`, in the task that computes it."""
    from dask.array.core import normalize_chunks, slices_from_chunks, store

    if not x.size:
        return
    target: Any = _StoreTarget(write, x.dtype)
    local_chunks, source = get_local_chunks(x), get_source(x)
    if chunks and normalize_chunks(chunks, x.shape) != x.chunks:
        # Dask merges chunks into the dtype of the first, even if that truncates the others.
        x = x.map_blocks(_cast_block, x.dtype, meta=x._meta).rechunk(chunks, method="tasks")
    if local_chunks and len(local_chunks) == x.npartitions == 1:
        target[tuple(slice(0, size) for size in x.shape)] = local_chunks[0]
    elif source and source.paths:
        # Small chunks are copied several to a task, since each task is sent the whole source.
        batch_size = max(1, BLOCK_BYTES // (prod(x.chunksize) * x.dtype.itemsize))
        batches = batched(map(to_region, slices_from_chunks(x.chunks)), batch_size)
        run_tasks(partial(_copy_regions, source, write, batch) for batch in batches)
    else:
        # Values that this process holds are written from here, not first sent to a cluster.
        store(x, target, lock=False, scheduler="threads" if local_chunks else None)


def run_tasks(functions: Iterable[Callable[[], None]]) -> None:
    dask.compute(*(dask.delayed(function, f"save-{uuid4().hex}")() for function in functions))


def _cast_block(block: Any, dtype: np.dtype) -> np.ndarray:
    if not np.can_cast((block := to_host_array(block)).dtype, dtype, "same_kind"):
        raise ValueError(f"the Dask array declares {dtype}, but computed a {block.dtype} chunk")
    return block.astype(dtype, copy=False)


def _copy_regions(source: ArraySource, write: BlockWriter, regions: Iterable[Region]) -> None:
    for region in regions:
        write(region, source.read(*region))
