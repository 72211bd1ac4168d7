"""Converts the pages that a program returns to arrays of the caller's type."""

from __future__ import annotations

import itertools
import os
import shutil
from collections import defaultdict
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from dask.typing import Key

from lambdapack.analysis import Page
from lambdapack.errors import StoreError
from lambdapack.frontend import AxisTiling
from lambdapack.ir import Matrix
from lambdapack.kernels.tiles import is_on_gpu, map_tiles, to_gpu, to_host
from lambdapack.plan import Plan
from lambdapack.runtime.arrays import create_finished_array, get_finished_chunks, is_future
from lambdapack.runtime.assembly import ResultAssembler, copy_value
from lambdapack.runtime.execution_context import get_current_client
from lambdapack.runtime.executors.base import Executor
from lambdapack.runtime.stores.scratch import ScratchDirectory, check_visible
from lambdapack.runtime.stores.scratch_sources import ScratchCopy, StoredMatrix
from lambdapack.runtime.worker.loaders import PageFileLoader, TileLoader
from lambdapack.storage import create_lazy_array, get_source, save
from lambdapack.storage.lazy import wrap_local_array
from lambdapack.storage.page_files import PageFile
from lambdapack.storage.source import BLOCK_BYTES, choose_block_shape

#: Task outputs are fetched from a cluster in batches of this size, so that few are held twice.
FETCH_BATCH_SIZE = 16
#: A result of at most this size is held in memory and not in the scratch directory.
SMALL_RESULT_BYTES = 2**23

PageLoaders = dict[Page, TileLoader]


def collect_local_results(
    plan: Plan, executor: Executor, pages: PageLoaders, vectors: set[int], arrays: ResultAssembler
) -> list[Any]:
    """Return NumPy or CuPy arrays. `vectors` are the numbers of the matrices that get one axis."""
    if len(pages) > len(arrays.added_pages):
        pages_by_keys: dict[tuple[Key, ...], list[Page]] = defaultdict(list)
        for page, loader in pages.items():
            if page not in arrays.added_pages:
                pages_by_keys[tuple(loader.get_dependency_keys())].append(page)
        for batch in itertools.batched(pages_by_keys, FETCH_BATCH_SIZE):
            values = executor.fetch_values(itertools.chain(*batch))
            for page in (page for keys in batch for page in pages_by_keys[keys]):
                arrays.add_page(page, *pages[page].load(values))

    def get_array(number: int) -> Any:
        return arrays.get_array(number)[:, 0] if number in vectors else arrays.get_array(number)

    return _list_results(plan, get_array, arrays.page_values)


def collect_dask_results(
    plan: Plan,
    executor: Executor,
    pages: PageLoaders,
    tilings: list[tuple[AxisTiling, ...]],
    vectors: set[int],
    scratch: ScratchDirectory | None,
) -> list[Any]:
    """Return Dask arrays whose chunks stay where they are. Single pages come to this process.

    `tilings` are the chunks of each matrix, by which `pages` is indexed.
    """
    tiles: dict[int, dict[tuple[int, ...], Any]] = defaultdict(dict)
    for page, loader in pages.items():
        tiles[page[0]][page[1:]] = loader
    keys = {key for loader in pages.values() for key in loader.get_dependency_keys()}
    widened = executor.fetch_widened_dtypes(keys)

    def create_array(number: int) -> Any:
        ndim = 1 if number in vectors else 2
        if scratch:
            return _create_scratch_array(plan, number, ndim, tiles[number], scratch)
        dtypes = {widened[x.key][x.index] for x in tiles[number].values() if x.key in widened}
        return create_finished_array(
            plan.program.name,
            tilings[number][:ndim],
            np.result_type(plan.layout.dtypes[number], *dtypes),
            tiles[number],
            executor.dependencies,
            plan.job.has_gpu_results,
        )

    page_values = {}
    for page in filter(None, plan.result_pages):
        value, is_owned = pages[page].load(executor.fetch_values(pages[page].get_dependency_keys()))
        page_values[page] = value if is_owned else copy_value(value)
    return _list_results(plan, create_array, page_values)


def detach_from_inputs(array: Any) -> Any:
    """Return the values of a result in an array that is never recomputed from the job's inputs."""
    if not hasattr(array, "dask") or isinstance(get_source(array), StoredMatrix):
        return array
    chunks = get_finished_chunks(array)
    if chunks and not any(is_future(dependency) for _, dependency in chunks.values()):
        return array
    if is_on_gpu(array._meta):
        host_array = array.map_blocks(to_host, meta=to_host(array._meta))
        return _move_to_gpu(detach_from_inputs(host_array))
    if array.nbytes > SMALL_RESULT_BYTES:
        client = get_current_client()
        scratch = ScratchDirectory(client)
        try:
            check_visible(client, [str(scratch.path)], "")
        except StoreError:  # The workers share no directory.
            scratch.remove()
        else:
            source = get_source(save(array, scratch.path / "result.npy"))
            assert source
            return create_lazy_array(
                ScratchCopy(source.shape, source.dtype, source, scratch), array.chunks
            )
    return wrap_local_array(np.asarray(array.compute()), array.chunks)


def _list_results(
    plan: Plan, get_array: Callable[[int], Any], page_values: dict[Page, Any]
) -> list[Any]:
    results = [
        page_values[page] if page else get_array(cast(Matrix, result).number)
        for result, page in zip(plan.program.results, plan.result_pages)
    ]
    return list(map(_move_to_gpu, results)) if plan.job.has_gpu_results else results


def _create_scratch_array(
    plan: Plan,
    number: int,
    ndim: int,
    loaders: dict[tuple[int, ...], PageFileLoader],
    scratch: ScratchDirectory,
) -> Any:
    layout = plan.layout
    tiles = {index: _link_to_scratch(loader, scratch) for index, loader in loaders.items()}
    dtypes = {loader.file.get_entry(loader.slot)["dtype"] for loader in tiles.values()}
    shape, dtype = layout.shapes[number][:ndim], np.result_type(layout.dtypes[number], *dtypes)
    source = StoredMatrix(
        shape, dtype, layout.tilings[number], {**tiles}, str(scratch.path), scratch
    )
    if layout.get_matrix_bytes(number) <= min(SMALL_RESULT_BYTES, plan.task_bytes / 4):
        return wrap_local_array(source.read(slice(None), slice(None)).reshape(shape))
    # A worker must be able to hold several chunks, whatever it does with them next.
    can_merge = plan.task_bytes >= 8 * BLOCK_BYTES
    chunks = choose_block_shape(shape, dtype, source.chunks) if can_merge else source.chunks
    return create_lazy_array(source, chunks)


def _move_to_gpu(result: Any) -> Any:
    if hasattr(result, "dask") and not is_on_gpu(result._meta):
        return result.map_blocks(to_gpu, meta=to_gpu(result._meta))
    return map_tiles(to_gpu, result)


def _link_to_scratch(loader: PageFileLoader, scratch: ScratchDirectory) -> PageFileLoader:
    """A result must not depend on a checkpoint, which its owner may now delete."""
    path = scratch.path / loader.file.path.name
    if not path.exists():
        try:
            os.link(loader.file.path, path)
        except OSError:  # another file system
            shutil.copyfile(loader.file.path, path)
    return loader if path == loader.file.path else PageFileLoader(PageFile(path), loader.slot)
