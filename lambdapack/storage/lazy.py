"""Dask arrays that read an `ArraySource`, or wrap an array that this process holds."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import numpy as np

from lambdapack.storage.source import (
    ArraySource,
    FunctionSource,
    check_array_metadata,
    choose_block_shape,
    to_region,
)

if TYPE_CHECKING:
    from dask.array import Array

#: An alias is evaluated lazily, so annotations can use it without the slow import of `dask.array`.
type DaskArray = Array


@dataclass(frozen=True, eq=False)
class _BlockReader:
    source: ArraySource
    name: str

    def __call__(self, index: tuple[slice, ...]) -> np.ndarray:
        block = self.source.read(*to_region(index))
        return block if len(index) == 2 else block[:, 0]

    def __dask_tokenize__(self) -> str:
        return self.name


def create_lazy_array(source: ArraySource, chunks: Any = None) -> DaskArray:
    """Return a Dask array whose every chunk is read directly from `source`."""
    from dask.array.core import Array, normalize_chunks
    from dask.blockwise import blockwise
    from dask.highlevelgraph import HighLevelGraph
    from dask.layers import ArraySliceDep

    if chunks is None:
        chunks = choose_block_shape(source.shape, source.dtype, source.chunks)
    chunks = normalize_chunks(chunks, source.shape, dtype=source.dtype)
    # Never a hash of the path: for a known key, Dask would return the file's old values.
    name = f"read-{uuid4().hex}"
    axes = tuple(range(len(source.shape)))
    reader = _BlockReader(source, name)
    layer = blockwise(reader, name, axes, ArraySliceDep(chunks), axes, numblocks={})
    meta = np.empty((0,) * len(axes), source.dtype)
    return Array(HighLevelGraph.from_collections(name, layer), name, chunks, meta=meta)


def get_source(array: Any) -> ArraySource | None:
    """Return the source that `array` reads, or None if it was sliced, assigned to or persisted."""
    layers = getattr(getattr(array, "dask", None), "layers", None)
    task = getattr(layers.get(array.name), "task", None) if layers else None
    reader = getattr(task, "func", None)
    return reader.source if isinstance(reader, _BlockReader) else None


def from_function(
    f: Callable[[slice, slice], Any],
    shape: int | Sequence[int],
    dtype: Any = float,
    *,
    chunks: Any = None,
) -> DaskArray:
    """Return a lazy Dask array whose block `[rows, cols]` is `f(rows, cols)`.

    The slices have explicit bounds, and `cols` is `0:1` for a vector. `f` may be asked for any
    block, more than once and from several threads, and must give the same values each time.
    """
    if not callable(f):
        raise TypeError(f"f must be a function of two slices, not {type(f).__name__}")
    sizes = tuple(map(operator.index, np.atleast_1d(shape).tolist()))
    check_array_metadata("the array", sizes, np.dtype(dtype))
    return create_lazy_array(FunctionSource(sizes, dtype, f), chunks)


def wrap_local_array(matrix: Any, chunks: Any = None) -> DaskArray:
    """Return a Dask array over a NumPy or SciPy sparse array that this process holds.

    The chunks of a NumPy array are views of it. `dask.array.from_array` would copy it first.
    """
    from dask.array.core import Array, from_array, normalize_chunks, slices_from_chunks

    if chunks is None:
        chunks = choose_block_shape(matrix.shape, matrix.dtype)
    meta = np.empty((0,) * matrix.ndim, matrix.dtype)
    if not isinstance(matrix, np.ndarray):
        compressed = compress_sparse_matrix(matrix)
        return from_array(compressed, chunks, name=False, getitem=_get_dense_block, meta=meta)
    name, chunks = f"array-{uuid4().hex}", normalize_chunks(chunks, matrix.shape, dtype=meta.dtype)
    blocks = zip(np.ndindex(*map(len, chunks)), slices_from_chunks(chunks))
    return Array({(name, *index): matrix[part] for index, part in blocks}, name, chunks, meta=meta)


def compress_sparse_matrix(matrix: Any) -> Any:
    """Return CSR or CSC, which can be sliced. CSR takes memory for every row, even an empty one."""
    by_columns = matrix.ndim == 2 and matrix.shape[0] > max(matrix.nnz, matrix.shape[1])
    return matrix.tocsc() if by_columns else matrix.tocsr()


def get_local_chunks(array: DaskArray) -> list[np.ndarray] | None:
    """Return the chunks of `array` if they are all NumPy arrays in this process."""
    layer = array.dask.layers.get(array.name)
    if layer is None or not layer.is_materialized():
        return None
    chunks = [layer.get((array.name, *index)) for index in np.ndindex(array.numblocks)]
    return chunks if all(isinstance(chunk, np.ndarray) for chunk in chunks) else None


def gather_array(x: Any) -> Any:
    """Return the values of a Dask array in this process. Anything else is returned unchanged.

    A file or a single block is read, or copied, directly: running a graph would take longer.
    """
    if not hasattr(x, "dask"):
        return x
    is_one_block, source = x.npartitions == 1 and x.ndim, get_source(x)
    if source and (source.paths or is_one_block):
        return source.read_all()
    if is_one_block and (chunks := get_local_chunks(x)):
        return chunks[0].copy("K")
    return x.compute()


def _get_dense_block(matrix: Any, index: Any) -> np.ndarray:
    block = matrix[index]
    return block.toarray() if hasattr(block, "toarray") else block
