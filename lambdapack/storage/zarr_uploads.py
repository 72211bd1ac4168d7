"""Writing Zarr arrays to file systems that cannot rename a directory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import numpy as np

from lambdapack.errors import StoreError
from lambdapack.storage import zarr_arrays, zarr_groups
from lambdapack.storage.lazy import DaskArray
from lambdapack.storage.source import Region
from lambdapack.storage.staging import INCOMPLETE, Commit, keep_copy_on_failure
from lambdapack.storage.urls import list_keys, make_directories, remove_keys
from lambdapack.storage.writing import to_host_array
from lambdapack.storage.zarr_groups import UPLOAD_MARKER, ArrayProperties, is_chunk_key, open_store

if TYPE_CHECKING:
    import zarr


@contextmanager
def stage_upload(x: DaskArray, fs: Any, root: str) -> Iterator[Commit]:
    """Upload the chunks of `x`, and yield the function that makes them the array at `root`.

    The new chunks get other keys than the old ones (`c.0.0` for `c/0/0`), so the old array stays
    whole until the one request that replaces its metadata.
    """
    upload_id, store = _acquire_marker(fs, root), open_store(fs, root)
    properties = zarr_groups.inherit_properties(fs, root, x.shape)
    is_replacing = zarr_groups.read_node(fs, root) is not None
    is_zarr2 = properties.zarr_format == 2
    old_key = zarr_arrays.open_array(store).metadata.encode_chunk_key((0,)) if is_replacing else ""
    separator = "." if is_zarr2 or old_key == "c/0" else "/"
    metadata = zarr_arrays.create_metadata(x, properties, separator)
    array = zarr_arrays.bind_metadata(metadata, store)

    def is_new_chunk(key: str) -> bool:
        return is_chunk_key(key) and (is_zarr2 or key.startswith(f"c{separator}"))

    def remove_new_chunks() -> None:
        _check_marker(fs, root, upload_id)
        remove_keys(fs, root, filter(is_new_chunk, list_keys(fs, root)))

    def commit_upload() -> zarr.Array:
        _check_marker(fs, root, upload_id)
        if copy_root:
            copy_url = fs.unstrip_protocol(copy_root)
            with keep_copy_on_failure(cleanup, fs.unstrip_protocol(root), copy_url):
                marked = metadata.update_attributes({**metadata.attributes, INCOMPLETE: copy_url})
                zarr_arrays.write_metadata(fs, root, marked)
                remove_new_chunks()
                for key in filter(is_chunk_key, list_keys(fs, copy_root)):
                    fs.cp_file(f"{copy_root}/{key}", f"{root}/{key}")
        # A request that reports a failure may still have been applied, so the chunks must stay.
        cleanup.pop_all()
        names = zarr_arrays.write_metadata(fs, root, metadata)
        zarr_groups.update_ancestors(fs, root)
        keys = list_keys(fs, root)
        remove_keys(fs, root, (key for key in keys if not is_new_chunk(key) and key not in names))
        return array

    with ExitStack() as cleanup:
        if is_zarr2 and is_replacing:
            # Zarr 2 has no second set of chunk keys, so the commit copies from a complete upload.
            _, copy_root = upload_copy(x, fs, root, properties, cleanup)
        else:
            copy_root = ""
            # An interrupted upload may have left chunks where this one has zeros.
            remove_new_chunks()
            cleanup.callback(_ignore_os_errors, remove_new_chunks)
            _upload_chunks(x, array, fs, root, upload_id)
        yield commit_upload


def upload_copy(
    x: DaskArray, fs: Any, parent: str, properties: ArrayProperties, cleanup: ExitStack
) -> tuple[zarr.Array, str]:
    """Upload `x` to a new path under `parent`, which `cleanup` deletes. Return array and path."""
    root = f"{parent}/{uuid4().hex}.partial"
    metadata = zarr_arrays.create_metadata(x, properties)
    array = zarr_arrays.bind_metadata(metadata, open_store(fs, root))
    cleanup.callback(_ignore_os_errors, fs.rmdir, root)
    cleanup.callback(_ignore_os_errors, lambda: remove_keys(fs, root, list_keys(fs, root)))
    _upload_chunks(x, array, fs, root, _acquire_marker(fs, root))
    zarr_arrays.write_metadata(fs, root, metadata)
    return array, root


def _acquire_marker(fs: Any, root: str) -> bytes:
    """Return a new upload ID. It cancels any earlier upload to `root`, which uses the same keys."""
    make_directories(fs, root)
    fs.pipe_file(f"{root}/{UPLOAD_MARKER}", upload_id := uuid4().hex.encode())
    return upload_id


def _check_marker(fs: Any, root: str, upload_id: bytes) -> None:
    with suppress(FileNotFoundError):
        if fs.cat_file(f"{root}/{UPLOAD_MARKER}") == upload_id:
            return
    raise StoreError(f"cannot write {fs.unstrip_protocol(root)}: a later save has the same target")


def _upload_chunks(x: DaskArray, array: zarr.Array, fs: Any, root: str, upload_id: bytes) -> None:
    # Zarr omits a chunk by deleting its key, with an `rm` that expands glob characters.
    target = array.with_config({"write_empty_chunks": True})

    def upload_chunk(region: Region, block: np.ndarray) -> None:
        _check_marker(fs, root, upload_id)
        zarr_arrays.write_region(target, region, block)

    if zarr_arrays.is_shared(array):
        zarr_arrays.write_chunks(x, array, upload_chunk)
    else:
        values = to_host_array(x.compute())
        _check_marker(fs, root, upload_id)
        target[...] = values


def _ignore_os_errors(function: Callable[..., object], *arguments: Any) -> None:
    with suppress(OSError):
        function(*arguments)
