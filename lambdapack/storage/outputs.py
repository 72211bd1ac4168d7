"""Saving to a path, a URL or an open array, so that a failure loses no data."""

import errno
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lambdapack.errors import FormatError, StoreError
from lambdapack.storage import delimited, hdf5_output, matrix_market, npy, zarr_arrays, zarr_groups
from lambdapack.storage.hdf5_files import require_h5py, resolve_links
from lambdapack.storage.inputs import is_instance, to_numeric_array
from lambdapack.storage.lazy import DaskArray, gather_array, wrap_local_array
from lambdapack.storage.locations import TEXT_FORMATS, Location, is_location, parse_location
from lambdapack.storage.open_arrays import check_open_array, stage_fill
from lambdapack.storage.source import Shape, get_matrix_shape
from lambdapack.storage.staging import (
    Commit,
    create_staging_directory,
    keep_copy_on_failure,
    replace_path,
)
from lambdapack.storage.text import check_writable_size
from lambdapack.storage.urls import check_bucket, get_local_file_system, open_file_system
from lambdapack.storage.writing import to_host_array
from lambdapack.storage.zarr_uploads import stage_upload


def check_target(
    target: Any,
    *,
    overwrite: bool = False,
    shape: Shape | None = None,
    dtype: Any = None,
    storage_options: dict[str, Any] | None = None,
) -> bool:
    """Raise what `save` would raise for this target. Return whether the target holds data."""
    if shape is not None and len(shape) not in (1, 2):
        raise ValueError(f"only vectors and matrices can be saved, not shape {shape}")
    location = resolve_target(target)
    if location is None:
        check_open_array(target, shape, dtype)
        return True
    if isinstance(location, str):
        fs, root = open_file_system(location, storage_options)
        check_bucket(fs, root)
        exists = zarr_groups.has_array(fs, root, location)
    else:
        exists = _check_local(location)
        if location.format in TEXT_FORMATS and shape is not None:
            check_writable_size(location.path, shape)
    if exists and not overwrite:
        raise FileExistsError(f"{target} exists; pass overwrite=True to replace it")
    return exists


def resolve_target(target: Any) -> Location | str | None:
    """Return where `target` is written, with all links followed, or None for an open array."""
    location = parse_location(target) if is_location(target) else None
    if isinstance(location, Location) and location.member:
        path, member = resolve_links(location.path, location.member)
        return replace(location, path=path, member=member or "/")
    return location


def save(
    x: Any, target: Any, *, overwrite: bool = False, storage_options: dict[str, Any] | None = None
) -> DaskArray:
    """Write `x` to a path, a URL or an open Zarr or HDF5 array, and return a Dask array of that.

    The target changes only after all of `x` has been computed, so `x` may be read from it.
    """
    return save_arrays([(x, target)], overwrite=overwrite, storage_options=storage_options)[0]


def save_arrays(
    pairs: list[tuple[Any, Any]], *, overwrite: bool, storage_options: dict[str, Any] | None = None
) -> list[DaskArray]:
    """Save each (array, target) pair. No target changes until every array has been staged."""
    for x, target in pairs:
        if is_location(x) and hasattr(target, "__array_function__"):
            raise TypeError(f"give the array first and then its path: save(x, {str(x)!r})")
    pairs = [(to_numeric_array(x), target) for x, target in pairs]
    locations: list[Any] = [resolve_target(target) for _, target in pairs]
    check = partial(check_target, overwrite=overwrite, storage_options=storage_options)
    for (x, target), location in zip(pairs, locations):
        check(target, shape=x.shape, dtype=x.dtype)
        is_default = isinstance(location, Location) and location.member == hdf5_output.DEFAULT_NAME
        if is_default and replace(location, member="") in locations:
            raise ValueError(f"{target} is also the dataset in which {location.path} is saved")

    def stage_array(x: Any, target: Any, location: Any) -> AbstractContextManager[Commit]:
        x = x if is_instance(x, "dask.array.core", "Array") else wrap_local_array(to_host_array(x))
        if location is None:
            return stage_fill(x, target)
        if isinstance(location, str):
            return stage_upload(x, *open_file_system(location, storage_options))
        return _stage_local(x, location, overwrite)

    with ExitStack() as cleanup:
        commits = [
            cleanup.enter_context(stage_array(x, target, location))
            for (x, target), location in zip(pairs, locations)
        ]
        # Something else may have taken or locked a path during a long write.
        for (_, target), location in zip(pairs, locations):
            if isinstance(location, Location):
                check(target)
        order = sorted(range(len(pairs)), key=lambda index: _get_commit_rank(locations[index]))
        saved = {index: commits[index]() for index in order}
    return [to_numeric_array(t if saved[n] is None else saved[n]) for n, (_, t) in enumerate(pairs)]


def _get_commit_rank(location: Location | str | None) -> int:
    """Remote and in-place writes fail most often, and a file must precede its added datasets."""
    return 1 + bool(location.member) if isinstance(location, Location) else 0


@contextmanager
def _report_full_disk(path: Path) -> Iterator[None]:
    """Add the path, which the operating system's error lacks."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise StoreError(f"cannot write {path}: {error.strerror}") from error


@contextmanager
def _stage_local(x: DaskArray, location: Location, overwrite: bool) -> Iterator[Commit]:
    path = location.path

    def commit_copy() -> DaskArray | None:
        if location.member:
            with keep_copy_on_failure(cleanup, path / location.member, staged_path):
                source = npy.open_source(staged_path)
                hdf5_output.write_dataset(source, path, location.member, overwrite)
        else:
            replace_path(path, staged_path)
        if location.format == "zarr":
            zarr_groups.update_ancestors(get_local_file_system(), path.as_posix())
        return values

    with ExitStack() as cleanup:
        with _report_full_disk(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            directory = create_staging_directory(path, cleanup)
            staged_path = directory / ("result.npy" if location.member else f"new{path.suffix}")
            values = _write_local(x, location, staged_path)
        yield commit_copy


def _write_local(x: DaskArray, location: Location, staged_path: Path) -> DaskArray | None:
    """For text, return the values written, which need not be parsed again."""
    path = location.path
    if location.format == "zarr":
        fs, root = get_local_file_system(), path.as_posix()
        zarr_arrays.write_array(x, staged_path, zarr_groups.inherit_properties(fs, root, x.shape))
    elif location.format == "npy" or location.member:
        npy.write_array(x, staged_path)
    elif location.format == "hdf5":
        hdf5_output.write_file(x, staged_path)
    else:
        values = to_host_array(gather_array(x)).astype(x.dtype, casting="same_kind", copy=False)
        matrix = values.reshape(get_matrix_shape(x.shape))
        if location.format == "mtx":
            matrix_market.write_matrix(matrix, staged_path)
        else:
            is_tsv = path.name.lower().endswith((".tsv", ".tsv.gz"))
            delimited.write_matrix(matrix, staged_path, "\t" if is_tsv else ",")
        return wrap_local_array(values)
    return None


def _check_local(location: Location) -> bool:
    """Return whether the location holds data."""
    path = location.path
    if location.format == "hdf5":
        if path.suffix.lower() == ".mat":
            raise FormatError(f"cannot write {path}: MATLAB files are read-only; use .h5")
        require_h5py()
    directory = next(parent for parent in (*path.parents, path) if parent.exists())
    if not directory.is_dir():
        raise NotADirectoryError(f"cannot write {path}: {directory} is not a directory")
    for required in (directory, path):
        if required.exists() and not os.access(required, os.W_OK):
            raise PermissionError(f"cannot write {path}: {required} is read-only")
    if location.format == "zarr":
        zarr_groups.has_array(get_local_file_system(), path.as_posix(), str(path))
        return path.exists()
    if not path.exists():
        return False
    if not path.is_file():
        raise FileExistsError(f"{path} is not a regular file, so it is never replaced")
    if location.member:
        return hdf5_output.has_dataset(path, location.member)
    if location.format == "hdf5":
        hdf5_output.check_file_replaceable(path)
    return True
