"""Writing HDF5: a new file, or one dataset of a file that keeps its other contents."""

import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from lambdapack.errors import StoreError
from lambdapack.storage import hdf5
from lambdapack.storage.decoding import ENCODING_ATTRIBUTES
from lambdapack.storage.hdf5_files import (
    LOCK_IDLE_TIMEOUT_SECONDS,
    POLL_INTERVAL_SECONDS,
    is_file_at_path,
    open_with_shared_lock,
    require_h5py,
)
from lambdapack.storage.lazy import DaskArray
from lambdapack.storage.open_arrays import copy_to_dataset, fill_dataset
from lambdapack.storage.raw import RawLayout
from lambdapack.storage.shared_files import write_shared_file
from lambdapack.storage.source import ArraySource
from lambdapack.storage.staging import INCOMPLETE, WRITE_ID, create_staging_directory, sync_to_disk

DEFAULT_NAME = "data"
#: Readers' locks are awaited for this long before the file is copied instead.
READER_TIMEOUT_SECONDS = 0.5
#: Disk space that is reserved for a new dataset's metadata.
METADATA_BYTES = 2**16

_SCALE_ATTRIBUTES = ("DIMENSION_LIST", "REFERENCE_LIST")
# HDF5's lock does not exclude the threads of one process from each other.
_update_lock = threading.Lock()


def write_file(x: DaskArray, path: Path) -> None:
    """Create a file of one contiguous dataset, which workers fill without the HDF5 library."""
    with require_h5py().File(path, "x") as file:
        dataset = _allocate_dataset(file, DEFAULT_NAME, x)
        layout = RawLayout.from_shape(x.shape, x.dtype, dataset.id.get_offset())
    write_shared_file(x, path, layout)


def check_file_replaceable(path: Path) -> None:
    """Refuse a file that is open for writing: later writes would go to the unlinked inode."""
    if not require_h5py().is_hdf5(path):
        return
    with open_with_shared_lock(path) as file:
        # Handles of one process share their access mode.
        if file.mode != "r":
            raise StoreError(
                f"cannot replace {path}: it is open for writing; close it, or save to {path}/NAME"
            )


def has_dataset(path: Path, name: str) -> bool:
    """Return whether there is a dataset to replace. A group is never replaced."""
    if not path.stat().st_size:
        return False
    with open_with_shared_lock(path) as file:
        return _get_dataset(file, name) is not None


def write_dataset(source: ArraySource, path: Path, name: str, overwrite: bool) -> None:
    """Add or replace the dataset at the link-free `name`, with the values of a staged copy."""
    update = partial(_update_file, name=name, source=source, overwrite=overwrite)
    with _update_lock:
        deadline = time.monotonic() + READER_TIMEOUT_SECONDS
        while not _try_update_in_place(path, update):
            # This waits for any writer, so only readers remain.
            with open_with_shared_lock(path) as file:
                if time.monotonic() > deadline and _try_update_copy(path, file, update):
                    return
            time.sleep(POLL_INTERVAL_SECONDS)


def _try_update_in_place(path: Path, update: Callable[[Any], None]) -> bool:
    try:
        file = require_h5py().File(path, "a")
    except PermissionError:
        raise
    except OSError:
        if not path.exists():
            raise
        return False
    with file:
        if is_current := is_file_at_path(file, path):
            update(file)
        return is_current


def _try_update_copy(path: Path, original: Any, update: Callable[[Any], None]) -> bool:
    """Replace a file that readers have locked by an updated copy. They keep the old contents."""
    if original.mode != "r":
        return False
    with ExitStack() as cleanup:
        copy = Path(shutil.copy(path, create_staging_directory(path, cleanup) / "new"))
        with require_h5py().File(copy, "r+") as file:
            update(file)
        sync_to_disk(copy)
        # The shared lock of `original` excludes writers, but not another save of this kind.
        with _lock_renames(path):
            if is_current := is_file_at_path(original, path):
                copy.replace(path)
            return is_current


@contextmanager
def _lock_renames(path: Path) -> Iterator[None]:
    lock = path.with_name(f".{path.name[:100]}.lock")
    deadline = time.monotonic() + LOCK_IDLE_TIMEOUT_SECONDS
    while True:
        try:
            lock.mkdir()
            break
        except FileExistsError as error:
            if time.monotonic() > deadline:
                raise StoreError(f"{lock} exists; delete it if no save is running") from error
            time.sleep(POLL_INTERVAL_SECONDS)
    try:
        yield
    finally:
        lock.rmdir()


def _update_file(file: Any, name: str, source: ArraySource, overwrite: bool) -> None:
    label = f"{file.filename}/{name}"
    old = _get_dataset(file, name)
    if old is not None and not overwrite:
        raise FileExistsError(f"{label} exists; pass overwrite=True to replace it")
    if old is not None and _has_other_handles(old):
        # Writes through those handles would be lost if the dataset were unlinked.
        if (hdf5.get_shape(old), old.dtype) != (source.shape, source.dtype) or old.is_virtual:
            raise StoreError(
                f"{label} is open, so it cannot be replaced by a {source.dtype} dataset of shape "
                f"{source.shape}; release its handles, or choose another name"
            )
        fill_dataset(old, source, source.paths[0])
        old.attrs[WRITE_ID] = uuid4().hex
        return
    with _reserve_space(file, source.dtype.itemsize * source.size + METADATA_BYTES):
        # It has no name until it is complete, so a failure leaves every link as it was.
        new = _allocate_dataset(file, None, source)
        if old is not None:
            _copy_attributes(old, new)
        copy_to_dataset(source, new)
    if old is None:
        file[name] = new
    else:
        _replace_link(file, name, old, new)
    file.flush()


def _get_dataset(file: Any, name: str) -> Any:
    node = file.get(name or "/")
    if node is not None and not isinstance(node, require_h5py().Dataset):
        raise FileExistsError(f"{file.filename}/{name} is a group, so it is never replaced")
    return node


def _has_other_handles(dataset: Any) -> bool:
    h5f = require_h5py().h5f
    return h5f.get_obj_ids(types=h5f.OBJ_DATASET).count(dataset.id) > 1


@contextmanager
def _reserve_space(file: Any, byte_count: int) -> Iterator[None]:
    """Extend the file first: HDF5 can leave it unreadable if the disk fills during a flush."""
    file.flush()
    with open(file.filename, "r+b") as raw_file:
        size = raw_file.seek(0, os.SEEK_END)
        try:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(raw_file.fileno(), size, byte_count)
            else:
                raw_file.truncate(size + byte_count)
        except OSError:
            raw_file.truncate(size)
            raise
        yield


def _allocate_dataset(file: Any, name: str | None, x: DaskArray | ArraySource) -> Any:
    h5py = require_h5py()
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    dataset = file.create_dataset(name, x.shape, x.dtype, dcpl=properties)
    dataset.attrs[WRITE_ID] = uuid4().hex
    return dataset


def _copy_attributes(old: Any, new: Any) -> None:
    excluded = {*ENCODING_ATTRIBUTES, *_SCALE_ATTRIBUTES, WRITE_ID, INCOMPLETE}
    if old.ndim != new.ndim:
        excluded.add("DIMENSION_LABELS")
    for key in old.attrs.keys() - excluded:
        if not key.startswith("MATLAB_"):
            new.attrs.create(key, old.attrs[key], dtype=old.attrs.get_id(key).dtype)


def _replace_link(file: Any, name: str, old: Any, new: Any) -> None:
    """Point `name` at `new`, and move the attachments of dimension scales whose lengths match."""
    scales = [(old, axis, scale) for axis, dim in enumerate(old.dims) for scale in dim.values()]
    scales += [(file[ref], int(axis), old) for ref, axis in old.attrs.get("REFERENCE_LIST", ())]
    backup_name = uuid4().hex
    file.move(name, backup_name)
    try:
        file[name] = new
    except BaseException:
        file.move(backup_name, name)
        raise
    for dataset, axis, scale in scales:
        dataset.dims[axis].detach_scale(scale)
        dataset, scale = (new, scale) if dataset is old else (dataset, new)
        if dataset.shape[axis : axis + 1] == scale.shape[:1]:
            dataset.dims[axis].attach_scale(scale)
    del file[backup_name]
