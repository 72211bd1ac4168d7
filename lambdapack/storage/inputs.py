"""Conversion of every supported kind of matrix argument to a NumPy, CuPy or Dask array."""

import errno
import os
import sys
from typing import Any

import numpy as np

from lambdapack.storage import delimited, hdf5, matrix_market, npy, zarr_arrays
from lambdapack.storage.lazy import DaskArray, create_lazy_array, wrap_local_array
from lambdapack.storage.locations import is_location, parse_location
from lambdapack.storage.masks import to_unmasked_array
from lambdapack.storage.query_planning import to_graph_array


def open(
    path: str | os.PathLike[str],
    *,
    chunks: Any = None,
    storage_options: dict[str, Any] | None = None,
    header: int | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
) -> DaskArray:
    """Return a lazy Dask array of a Zarr, .npy, HDF5, Matrix Market or CSV file.

    `storage_options` go to fsspec with a URL. `header` (the number of lines above the data),
    `delimiter` and `decimal` resolve an ambiguous CSV file.
    """
    location = parse_location(path)
    is_csv = not isinstance(location, str) and location.format == "csv"
    if not is_csv and (header, delimiter, decimal) != (None, None, None):
        raise TypeError(f"header=, delimiter= and decimal= are for CSV files, not for {path}")
    if isinstance(location, str):
        return zarr_arrays.wrap_array(zarr_arrays.open_array(location, storage_options), chunks)
    if not location.path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
    match location.format:
        case "zarr":
            return zarr_arrays.wrap_array(zarr_arrays.open_array(location.path), chunks)
        case "npy":
            return create_lazy_array(npy.open_source(location.path), chunks)
        case "hdf5":
            return hdf5.open_dataset(location.path, location.member, chunks)
        case "mtx":
            return wrap_local_array(matrix_market.read_matrix(location.path), chunks)
    matrix = delimited.read_matrix(location.path, header, delimiter, decimal)
    return wrap_local_array(matrix, chunks)


def to_numeric_array(x: Any) -> Any:
    """Return `x` as a numeric NumPy array, CuPy array or Dask array of known, dense chunks.

    Files and sparse matrices become lazy Dask arrays.
    """
    if type(x) is np.ndarray and x.dtype.kind in "biufc" and x.dtype.isnative:
        return x
    if is_location(x):
        return open(x)
    if is_instance(x, "cupy", "ndarray"):
        return x
    if is_instance(x := to_graph_array(x), "dask.array.core", "Array"):
        return _normalize_dask_array(x)
    if is_instance(x, "zarr", "Array"):
        return zarr_arrays.wrap_array(x)
    if is_instance(x, "h5py", "Dataset"):
        return hdf5.wrap_dataset(x)
    if isinstance(x, np.memmap) and x.ndim in (1, 2):
        dtype, source = _to_numeric_numpy(x[:0]).dtype, npy.create_memmap_source(x)
        return create_lazy_array(source) if source else wrap_local_array(np.asarray(x, dtype))
    if is_instance(x, "xarray", "DataArray", "Variable"):
        return to_numeric_array(x.data)
    if is_instance(x, "pandas", "DataFrame", "Series"):
        return _convert_pandas(x)
    if is_instance(x, "dask.dataframe", "DataFrame", "Series"):
        return to_numeric_array(x.to_dask_array(lengths=True))
    if is_instance(x, "scipy.sparse", "sparray", "spmatrix"):
        return wrap_local_array(x)
    return _to_numeric_numpy(x)


def is_instance(x: Any, module: str, *classes: str) -> bool:
    """`isinstance` without the import: a library that is not loaded has no instances."""
    loaded = sys.modules.get(module)
    return any(isinstance(x, getattr(loaded, name, ())) for name in classes)


def _to_numeric_numpy(x: Any) -> np.ndarray:
    array = to_unmasked_array(x)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"expected an array of numbers, not {type(x).__name__} of {array.dtype}")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _convert_pandas(table: Any) -> np.ndarray:
    types = list(table.dtypes.items()) if table.ndim == 2 else [(table.name, table.dtype)]
    for label, dtype in types:
        if dtype.kind not in "biufc":
            raise TypeError(f"column {label!r} holds {dtype}, not numbers")
    # Nullable and sparse columns name their NumPy type in an attribute.
    dtypes = {getattr(t, "numpy_dtype", getattr(t, "subtype", t)) for _, t in types}
    common = np.result_type(*dtypes) if dtypes else np.dtype(float)
    if all(isinstance(dtype, np.dtype) for _, dtype in types) or not table.isna().any(axis=None):
        return table.to_numpy(common)
    return table.to_numpy(np.result_type(common, np.float32), na_value=np.nan)


def _normalize_dask_array(x: DaskArray) -> DaskArray:
    dtype = _to_numeric_numpy(np.empty(0, x.dtype)).dtype
    is_dense = type(x._meta) is np.ndarray or is_instance(x._meta, "cupy", "ndarray")
    if np.isnan(x.shape).any():
        # The method changes its array in place.
        x = x.copy().compute_chunk_sizes()
    if not is_dense or dtype != x.dtype:
        x = x.map_blocks(_to_dense_block, meta=np.empty((0,) * x.ndim, dtype))
    return x


def _to_dense_block(block: Any) -> np.ndarray:
    return _to_numeric_numpy(block.todense() if hasattr(block, "todense") else block)
