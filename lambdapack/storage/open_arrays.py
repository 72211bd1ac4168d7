"""Open Zarr arrays and HDF5 datasets as targets, which are filled in place from a staged copy."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from glob import has_magic
from pathlib import Path
from typing import Any

import numpy as np

from lambdapack.storage import hdf5, zarr_arrays
from lambdapack.storage.decoding import ENCODING_ATTRIBUTES
from lambdapack.storage.inputs import is_instance
from lambdapack.storage.lazy import DaskArray, create_lazy_array
from lambdapack.storage.source import (
    ArraySource,
    Shape,
    check_array_metadata,
    choose_block_shape,
    iter_regions,
)
from lambdapack.storage.staging import (
    INCOMPLETE,
    Commit,
    create_staging_directory,
    keep_copy_on_failure,
    sync_to_disk,
)
from lambdapack.storage.urls import get_local_file_system
from lambdapack.storage.writing import to_host_array, write_blocks
from lambdapack.storage.zarr_groups import ArrayProperties, update_ancestors
from lambdapack.storage.zarr_uploads import upload_copy


def check_open_array(target: Any, shape: Shape | None, dtype: Any) -> None:
    if is_instance(target, "zarr", "Array"):
        zarr_arrays.check_array(target)
        read_only, target_shape = target.read_only, target.shape
    elif is_instance(target, "h5py", "Dataset"):
        if not target:
            raise ValueError("the target's HDF5 file is closed")
        read_only, target_shape = target.file.mode == "r", hdf5.get_shape(target)
        check_array_metadata("the target", target_shape, target.dtype)
    else:
        raise TypeError(
            f"the target must be a path, a URL or an open Zarr or HDF5 array, "
            f"not {type(target).__name__}"
        )
    if read_only:
        raise PermissionError(f"the target {target} is open for reading only")
    if shape is not None and tuple(shape) != target_shape:
        raise ValueError(f"the target has shape {target_shape}, but the result has {tuple(shape)}")
    if dtype is not None and not np.can_cast(dtype, target.dtype):
        raise TypeError(f"a target of dtype {target.dtype} cannot hold {np.dtype(dtype)} exactly")


@contextmanager
def stage_fill(x: DaskArray, target: Any) -> Iterator[Commit]:
    """Copy `x` next to `target`, and yield the function that fills `target` from that copy.

    Even computed chunks are copied first: one lost with its worker would be recomputed, perhaps
    from the half-overwritten target.
    """
    is_zarr = is_instance(target, "zarr", "Array")
    if not (zarr_arrays if is_zarr else hdf5).is_shared(target):
        values = to_host_array(x.compute())

        def assign_values() -> None:
            target[...] = values.T if not is_zarr and hdf5.is_transposed(target) else values
            _remove_encoding(target)

        yield assign_values
        return

    def commit_copy() -> None:
        with keep_copy_on_failure(cleanup, "the target", location):
            fill = _fill_zarr_array if is_zarr else fill_dataset
            fill(target, zarr_arrays.create_source(copy), location)

    path = zarr_arrays.get_directory(target) if is_zarr else Path(target.file.filename).absolute()
    with ExitStack() as cleanup:
        if path:
            staged_path = create_staging_directory(path, cleanup) / "result.zarr"
            copy = zarr_arrays.write_array(x, staged_path, ArrayProperties())
            location = str(staged_path)
        else:
            fs, parent = _locate_zarr_array(target)
            copy, root = upload_copy(x, fs, parent, ArrayProperties(), cleanup)
            location = fs.unstrip_protocol(root)
        yield commit_copy


def fill_dataset(dataset: Any, copy: ArraySource, location: str) -> None:
    """Overwrite an HDF5 dataset from `copy`, whose local `location` it names until it is done."""
    sync_to_disk(Path(location))
    dataset.attrs[INCOMPLETE] = location
    copy_to_dataset(copy, dataset)
    _remove_encoding(dataset)
    del dataset.attrs[INCOMPLETE]
    dataset.file.flush()


def copy_to_dataset(source: ArraySource, dataset: Any) -> None:
    """Copy and sync in this process: HDF5 allows one writer, the process that has the file open."""
    dataset.file.flush()
    is_transposed = hdf5.is_transposed(dataset)
    # Whole rows of a contiguous dataset take one write.
    unit = dataset.chunks or (1, *dataset.shape[1:])
    block_shape = choose_block_shape(dataset.shape, source.dtype, unit)
    for rows, cols in iter_regions(dataset.shape, block_shape):
        block = source.read(cols, rows).T if is_transposed else source.read(rows, cols)
        block = block.astype(dataset.dtype, copy=False)
        dataset[(rows, cols)[: dataset.ndim]] = block if dataset.ndim == 2 else block[:, 0]
    dataset.file.flush()
    sync_to_disk(Path(dataset.file.filename))


def _fill_zarr_array(target: Any, copy: ArraySource, location: str) -> None:
    fs, root = _locate_zarr_array(target)
    array = zarr_arrays.to_absolute_path(target)
    # Zarr omits a chunk by deleting its key, with an `rm` that expands glob characters.
    if has_magic(root) or not array.config.read_missing_chunks:
        array = array.with_config({"write_empty_chunks": True})
    if zarr_arrays.is_rectilinear(target):
        chunks = target.write_chunk_sizes
    else:
        chunks = choose_block_shape(copy.shape, copy.dtype, target.shards or target.chunks)
    if copy.paths:
        sync_to_disk(Path(location))
    target.attrs[INCOMPLETE] = location
    write_blocks(create_lazy_array(copy, chunks), partial(zarr_arrays.write_region, array))
    if copy.paths:
        sync_to_disk(Path(root))
    has_new_attributes = _remove_encoding(target)
    del target.attrs[INCOMPLETE]
    if has_new_attributes:
        update_ancestors(fs, root)


def _remove_encoding(target: Any) -> bool:
    """Remove the attributes with which the new values would be decoded. Return whether any was."""
    keys = [key for key in ENCODING_ATTRIBUTES if key in target.attrs]
    for key in keys:
        del target.attrs[key]
    if is_instance(target, "zarr", "Array") and zarr_arrays.has_masking_fill_value(target):
        target.attrs["_FillValue"] = None
        return True
    return bool(keys)


def _locate_zarr_array(array: Any) -> tuple[Any, str]:
    if directory := zarr_arrays.get_directory(array):
        return get_local_file_system(), directory.as_posix()
    # Zarr's own file system object is asynchronous.
    zarr_fs = getattr(array.store.fs, "sync_fs", array.store.fs)
    options = {**zarr_fs.storage_options, "asynchronous": False}
    root = f"{array.store.path}/{array.path}".rstrip("/")
    return type(zarr_fs)(*zarr_fs.storage_args, **options), root
