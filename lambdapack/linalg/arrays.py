"""Conversions between the NumPy, CuPy and Dask arrays that programs return."""

import warnings
from contextlib import nullcontext
from typing import Any

import numpy as np

from lambdapack.kernels.tiles import is_on_gpu, to_host
from lambdapack.runtime import MatrixView, create_input_view
from lambdapack.runtime.arrays import create_dask_locator, is_future
from lambdapack.runtime.execution_context import get_current_client, guard_submission
from lambdapack.runtime.inputs import create_tile_loader
from lambdapack.runtime.uploads import upload_blocks
from lambdapack.storage import gather_array, get_source
from lambdapack.storage.lazy import wrap_local_array


def to_view(array: Any) -> MatrixView:
    if type(array) is np.ndarray:  # It needs none of the checks of an argument.
        return MatrixView(array, array.dtype)
    return create_input_view(array, "intermediate result")


def fetch_array(array: Any, dtype: np.dtype | None = None) -> Any:
    """Return the values of `array` in this process. Computed chunks are read without a task graph.

    They are read as `dtype`, since chunks may have a wider type than their array declares.
    """
    if not hasattr(array, "dask"):
        return array
    source = get_source(array)
    if (source and source.paths) or is_on_gpu(array._meta) or not (array.ndim and array.size):
        return gather_array(array)
    view = MatrixView(array, array.dtype if dtype is None else dtype)
    region = slice(0, view.shape[0]), slice(0, view.shape[1])
    chunks: dict[Any, Any] = {}
    client = get_current_client()
    with guard_submission(client) if client else nullcontext():
        loader = create_tile_loader(
            view, create_dask_locator(array, chunks.__setitem__, is_for_tasks=False), region
        )
    if futures := {key: chunk for key, chunk in chunks.items() if is_future(chunk)}:
        client = next(iter(futures.values())).client
        with guard_submission(client):
            chunks |= client.gather(futures)
    # A buffer that was received from a worker may be read-only or unaligned.
    return np.require(loader.load(chunks)[0].reshape(array.shape), requirements=["A", "W"])


def fetch_to_host(array: Any) -> np.ndarray:
    return to_host(fetch_array(array))


def to_dask_array(array: Any) -> Any:
    """Wrap a local `array` in a Dask array, and persist it on the cluster if there is one."""
    from dask.array.core import Array, from_array

    is_numpy = isinstance(array, np.ndarray) and array.ndim
    result = wrap_local_array(array) if is_numpy else from_array(array, name=False)
    if not (client := get_current_client()):
        return result
    with guard_submission(client), warnings.catch_warnings():
        if is_numpy:
            futures = upload_blocks(client, dict(result.dask))
            return Array(futures, result.name, result.chunks, meta=result._meta)
        # Data in the graph survives the loss of a worker, and scattered data does not.
        warnings.filterwarnings("ignore", "Sending large graph")
        return result.persist(optimize_graph=False)


def join_columns(*arrays: Any) -> Any:
    """Concatenate the matrices that are not None. The result is a Dask array if any is one."""
    arrays = tuple(array for array in arrays if array is not None)
    if len(arrays) == 1:
        return arrays[0]
    if not any(hasattr(array, "dask") for array in arrays):
        return np.concatenate(arrays, axis=1)
    from dask.array.core import concatenate, from_array

    return concatenate([a if hasattr(a, "dask") else from_array(a, name=False) for a in arrays], 1)
