"""The sources of virtual datasets. HDF5 reads one that it cannot open as fill values."""

import os
from typing import Any

from lambdapack.errors import StoreError
from lambdapack.storage.hdf5_files import MAX_LINK_COUNT, list_search_paths, require_h5py


def list_source_paths(
    dataset: Any, options: dict[str, Any], index: tuple[slice, ...] | None = None, depth: int = 0
) -> list[str]:
    """List the files that `dataset[index]` is read from, or raise StoreError if one is missing.

    Each is opened with `options`, as HDF5 opens it with those of the dataset's own file. A path is
    relative if it was found through the working directory.
    """
    if not dataset.is_virtual:
        return []
    h5py, own_path, paths = require_h5py(), os.path.abspath(dataset.file.filename), []
    label = f"the virtual dataset {own_path}{dataset.name}"
    if depth > MAX_LINK_COUNT:
        raise StoreError(f"{label} has sources nested more than {MAX_LINK_COUNT} levels deep")
    for space, file_name, name, _ in dataset.virtual_sources():
        # With a %b pattern, the sources that exist define the extent.
        if "%b" in file_name + name or (index and not _selection_intersects(space, index)):
            continue
        file_name, name = file_name.replace("%%", "%"), name.replace("%%", "%")
        candidates = list_search_paths(file_name, own_path, "HDF5_VDS_PREFIX")
        path = own_path if file_name == "." else next(filter(os.path.isfile, candidates), None)
        if path is None:
            raise StoreError(f"{label} has the source file {file_name}, which is missing")
        with h5py.File(path, "r", **options) as file:
            if not isinstance(source := file.get(name), h5py.Dataset):
                raise StoreError(f"{label} has the source dataset {name}, which {path} lacks")
            paths += [path, *list_source_paths(source, options, depth=depth + 1)]
    return list(dict.fromkeys(paths))


def _selection_intersects(space: Any, index: tuple[slice, ...]) -> bool:
    h5s = require_h5py().h5s
    is_regular = space.get_select_type() == h5s.SEL_HYPERSLABS and space.is_regular_hyperslab()
    # An unlimited selection has no bounds.
    if is_regular and any(h5s.UNLIMITED in sizes for sizes in space.get_regular_hyperslab()):
        return True
    if (bounds := space.get_select_bounds()) is None:
        return False
    return all(low < span.stop and span.start <= high for low, high, span in zip(*bounds, index))
