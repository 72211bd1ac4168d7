"""Reading datasets in HDF5 files. A path such as `run.h5/group/name` names one."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lambdapack.errors import FormatError
from lambdapack.storage.decoding import TransposedSource, decode_cf
from lambdapack.storage.hdf5_files import is_file_at_path, open_for_reading, require_h5py
from lambdapack.storage.hdf5_virtual import list_source_paths
from lambdapack.storage.lazy import DaskArray, create_lazy_array, wrap_local_array
from lambdapack.storage.source import (
    ArraySource,
    FunctionSource,
    Shape,
    check_array_metadata,
    create_rewritten_error,
    report_missing_path,
)
from lambdapack.storage.staging import WRITE_ID, check_complete

MATLAB_CLASS = "MATLAB_class"
_MATLAB_NUMERIC_CLASSES = ("double", "single", "logical", "int", "uint")


@dataclass(frozen=True, eq=False)
class Hdf5Source(ArraySource):
    path: str
    name: str
    stored_chunks: Shape | None
    identity: tuple[Any, ...]
    #: The source files of a virtual dataset.
    virtual_paths: tuple[str, ...]

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path, *self.virtual_paths)

    @property
    def chunks(self) -> Shape | None:
        return self.stored_chunks

    def _read(self, rows: slice, cols: slice) -> np.ndarray:
        index = (rows, cols)[: len(self.shape)]

        def check_sources(file: Any, options: dict[str, Any]) -> None:
            if self.virtual_paths and self.name in file:
                list_source_paths(file[self.name], options, index)

        with report_missing_path(self.path), open_for_reading(self.path, check_sources) as file:
            dataset = file.get(self.name)
            # A writer may append to a dataset, but must not shrink it.
            if (
                dataset is None
                or _get_identity(dataset) != self.identity
                or np.less(dataset.shape, self.shape).any()
            ):
                raise create_rewritten_error(self.path)
            return _read_block(dataset, index)


def open_dataset(path: Path, name: str, chunks: Any) -> DaskArray:
    with open_for_reading(str(path)) as file:
        if not name or not isinstance(file.get(name), require_h5py().Dataset):
            names = _list_dataset_names(file)
            if name or len(names) != 1:
                choices = ", ".join(names) or "none"
                raise FormatError(f"write {path}/NAME for one of its datasets ({choices})")
            name = names[0]
        return wrap_dataset(file[name], chunks)


def wrap_dataset(dataset: Any, chunks: Any = None) -> DaskArray:
    """Return a Dask array of the decoded values. They are read now if workers cannot read them."""
    label = f"{dataset.file.filename}{dataset.name}"
    shape, dtype = dataset.shape or (), _get_dtype(dataset)
    check_array_metadata(label, shape, dtype, dataset.chunks)
    check_complete(label, dataset.attrs)
    _check_matlab_class(label, dataset.attrs)
    dataset.file.flush()
    virtual_paths = _find_virtual_paths(dataset)
    referenced_paths = [*virtual_paths, *(path for path, *_ in dataset.external or ())]
    stored: ArraySource
    # Workers have working directories of their own.
    if is_shared(dataset) and all(map(os.path.isabs, referenced_paths)):
        path, identity = os.path.abspath(dataset.file.filename), _get_identity(dataset)
        name = _find_name(dataset)
        stored = Hdf5Source(shape, dtype, path, name, dataset.chunks, identity, virtual_paths)
    else:
        stored = FunctionSource(shape, dtype, lambda *i: _read_block(dataset, i[: len(shape)]))
    if is_transposed(dataset):
        source: ArraySource = TransposedSource(shape[::-1], dtype, stored)
    else:
        source = decode_cf(label, stored, dataset.attrs)
    if source.paths:
        return create_lazy_array(source, chunks)
    return wrap_local_array(source.read_all(), chunks)


def is_shared(dataset: Any) -> bool:
    """Return whether another process that opens the file by name gets this dataset."""
    file = dataset.file
    # From version 3, a file that is open for writing is flagged, and no other process opens it.
    is_flagged = file.mode != "r" and file.id.get_create_plist().get_version()[0] >= 3
    is_named = file.driver == "sec2" and dataset.name is not None
    return is_named and not is_flagged and is_file_at_path(file, Path(file.filename))


def is_transposed(dataset: Any) -> bool:
    """MATLAB 7.3 stores a column-major matrix as its row-major transpose."""
    return dataset.ndim == 2 and MATLAB_CLASS in dataset.attrs


def get_shape(dataset: Any) -> Shape:
    return dataset.shape[::-1] if is_transposed(dataset) else dataset.shape or ()


def _get_dtype(dataset: Any) -> np.dtype:
    """Return the dataset's type. MATLAB stores a complex number as a compound of two fields."""
    if dataset.dtype.names == ("real", "imag"):
        return np.result_type(dataset.dtype["real"], np.complex64)
    return dataset.dtype


def _read_block(dataset: Any, index: tuple[slice, ...]) -> np.ndarray:
    missing_filters = _load_filters(dataset)
    try:
        block = dataset[index]
    except OSError as error:
        if not missing_filters:
            raise
        raise FormatError(
            f"{dataset.file.filename}{dataset.name} needs the HDF5 filters {missing_filters}: "
            f"pip install hdf5plugin, on the workers too, or set HDF5_PLUGIN_PATH"
        ) from error
    if not block.dtype.names:
        return block
    values = block["real"].astype(_get_dtype(dataset))
    values.imag = block["imag"]
    return values


def _load_filters(dataset: Any) -> list[int]:
    """Register hdf5plugin's filters if the dataset may need them. Return the IDs still missing."""
    properties, is_available = dataset.id.get_create_plist(), require_h5py().h5z.filter_avail
    filter_ids = [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]
    # A virtual dataset does not list the filters of its sources.
    if dataset.is_virtual or not all(map(is_available, filter_ids)):
        with suppress(ImportError):
            import hdf5plugin  # noqa: F401
    return [filter_id for filter_id in filter_ids if not is_available(filter_id)]


def _find_name(dataset: Any) -> str:
    """After a soft link into another file, `dataset.name` is the name of that link."""
    file = dataset.file
    return str(dataset.name if file.get(dataset.name) == dataset else file[dataset.ref].name)


def _find_virtual_paths(dataset: Any) -> tuple[str, ...]:
    if not dataset.is_virtual:
        return ()
    is_locking, _ = dataset.file.id.get_access_plist().get_file_locking()
    options: dict[str, Any] = {} if is_locking else {"locking": False}
    if dataset.file.swmr_mode:
        options["swmr"] = True
    return tuple(list_source_paths(dataset, options))


def _check_matlab_class(label: str, attributes: Any) -> None:
    if MATLAB_CLASS not in attributes:
        return
    matlab_class = np.asarray(attributes[MATLAB_CLASS]).astype(str).item()
    if not matlab_class.startswith(_MATLAB_NUMERIC_CLASSES):
        raise FormatError(f"{label} has the MATLAB class {matlab_class!r}; expected numbers")
    # Its stored values are its dimensions.
    if attributes.get("MATLAB_empty"):
        raise FormatError(f"{label} is an empty MATLAB array")


def _list_dataset_names(file: Any) -> list[str]:
    names: list[str] = []
    file.visit(names.append)
    return [name for name in names if isinstance(file[name], require_h5py().Dataset)]


def _get_identity(dataset: Any) -> tuple[Any, ...]:
    return dataset.maxshape, dataset.dtype, dataset.attrs.get(WRITE_ID)
