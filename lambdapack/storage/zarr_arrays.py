"""Zarr 2 and 3 arrays, in a directory or at an fsspec URL."""

from __future__ import annotations

import json
import os
import struct
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import numpy as np

from lambdapack.errors import FormatError
from lambdapack.storage.chunk_files import ChunkFiles
from lambdapack.storage.decoding import decode_cf
from lambdapack.storage.lazy import DaskArray, create_lazy_array, wrap_local_array
from lambdapack.storage.raw import RawLayout
from lambdapack.storage.source import (
    BLOCK_BYTES,
    ArraySource,
    Region,
    Shape,
    check_array_metadata,
    choose_block_shape,
    create_rewritten_error,
    report_missing_path,
)
from lambdapack.storage.staging import WRITE_ID, check_complete
from lambdapack.storage.urls import get_local_file_system
from lambdapack.storage.writing import BlockWriter, write_blocks
from lambdapack.storage.zarr_groups import DIMENSIONS_ATTRIBUTE, ArrayProperties

if TYPE_CHECKING:
    import zarr

_METADATA_NAMES = {2: (".zarray", ".zattrs"), 3: ("zarr.json",)}


@dataclass(frozen=True, eq=False)
class ZarrSource(ArraySource):
    """Reads an array, and raises StoreError once that has been replaced or deleted."""

    #: With `ChunkFiles`, workers do not import Zarr for as long as the metadata is unchanged.
    reader: zarr.Array | ChunkFiles
    directory: Path | None
    identity: str
    documents: tuple[bytes, ...]

    @property
    def paths(self) -> tuple[str, ...]:
        return (str(self.directory),) if self.directory else ()

    @property
    def chunks(self) -> Shape | None:
        if not isinstance(self.reader, ChunkFiles):
            return None if is_rectilinear(self.reader) else self.reader.chunks
        # Part of an uncompressed chunk is as cheap to read as the whole.
        is_large = prod(self.reader.chunks) * self.dtype.itemsize > BLOCK_BYTES
        return None if is_large else self.reader.chunks

    def _read(self, rows: slice, cols: slice) -> np.ndarray:
        reader: Any = self.reader
        is_plain, index = isinstance(reader, ChunkFiles), (rows, cols)[: len(self.shape)]
        block = reader.read_block((rows, cols)) if is_plain else np.asarray(reader[index])
        # An absent chunk reads as the fill value, so an absent array would read as zeros.
        if _read_documents(reader, self.directory) != self.documents:
            with report_missing_path(label := self.directory or reader.store_path):
                array = open_array(self.directory) if is_plain else _reopen_array(reader)
                if _get_identity(array) != self.identity:
                    raise create_rewritten_error(label)
        return block


def open_array(store: Any, storage_options: dict[str, Any] | None = None) -> zarr.Array:
    import zarr

    try:
        node = zarr.open(store, mode="r", storage_options=storage_options)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"there is no Zarr array at {store}") from error
    except (ValueError, TypeError, KeyError) as error:
        raise FormatError(f"{store} has Zarr metadata that cannot be read: {error}") from error
    if isinstance(node, zarr.Group):
        names = ", ".join(sorted(node.array_keys())) or "none"
        raise FormatError(f"{store} is a Zarr group; add /NAME for one of its arrays ({names})")
    return node


def wrap_array(array: zarr.Array, chunks: Any = None) -> DaskArray:
    """Return a Dask array of the decoded values. They are read now if workers cannot read them."""
    source = create_source(array)
    if is_shared(array):
        return create_lazy_array(source, chunks)
    return wrap_local_array(source.read_all(), chunks)


def create_source(array: zarr.Array) -> ArraySource:
    directory = get_directory(array)
    # Read first: if the array changes meanwhile, these then differ from what later reads find.
    documents = _read_documents(array, directory)
    array = _reopen_array(array)
    check_array(array)
    check_complete(label := str(array.store_path), array.attrs)
    if documents:
        # Zarr reads a stored chunk length of 0 as 1, and then misreads any chunk that exists.
        document = json.loads(documents[0])
        grid = document.get("chunk_grid", {}).get("configuration", {})
        stored_chunks = document.get("chunks") or grid.get("chunk_shape")
        check_array_metadata(label, array.shape, array.dtype, stored_chunks)
    files = _get_chunk_files(array) if array.config.read_missing_chunks else None
    reader, identity = files or array, _get_identity(array)
    stored = ZarrSource(array.shape, array.dtype, reader, directory, identity, documents)
    return decode_cf(label, stored, _get_cf_attributes(array))


def _get_cf_attributes(array: zarr.Array) -> dict[str, Any]:
    attributes: dict[str, Any] = dict(array.attrs)
    if has_masking_fill_value(array):
        attributes.setdefault("_FillValue", array.fill_value)
    # JSON has no NaN, so xarray writes a floating-point `_FillValue` of Zarr 3 in Base64.
    if isinstance(fill_value := attributes.get("_FillValue"), str | list):
        from xarray.backends.zarr import FillValueCoder

        # `decode_cf` reports a value that stays a string.
        with suppress(TypeError, ValueError, struct.error):
            attributes["_FillValue"] = FillValueCoder.decode(fill_value, array.dtype)
    return attributes


def check_array(array: zarr.Array) -> None:
    name, is_regular = str(array.store_path), not is_rectilinear(array)
    chunks = array.chunks if is_regular else tuple(max((1, *s)) for s in array.read_chunk_sizes)
    check_array_metadata(name, array.shape, array.dtype, chunks)
    if "pickle" in _describe_encoding(array).lower():
        raise FormatError(f"{name} uses the pickle codec, which can run code, so it is not read")


def get_directory(array: zarr.Array) -> Path | None:
    from zarr.storage import LocalStore

    store = array.store
    return Path(os.path.abspath(store.root), array.path) if isinstance(store, LocalStore) else None


def is_shared(array: zarr.Array) -> bool:
    """Return whether another process that unpickles the array gets the same data."""
    from zarr.storage import FsspecStore, LocalStore

    if isinstance(array.store, FsspecStore):
        return "memory" not in getattr(array.store.fs, "sync_fs", array.store.fs).protocol
    return isinstance(array.store, LocalStore)


def to_absolute_path(array: zarr.Array) -> zarr.Array:
    """Return the array with an absolute path, as workers have their own working directories."""
    from zarr.storage import LocalStore

    if not (directory := get_directory(array)):
        return array
    store = LocalStore(directory, read_only=array.read_only)
    return bind_metadata(array.metadata, store, array.config)


def is_rectilinear(array: zarr.Array) -> bool:
    """Return whether its chunks or shards differ in size."""
    grid = getattr(array.metadata, "chunk_grid", None) if array.metadata.zarr_format == 3 else None
    return hasattr(grid, "chunk_shapes")


def has_masking_fill_value(array: zarr.Array) -> bool:
    """In Zarr 2, xarray keeps `_FillValue` as the array's fill value."""
    is_from_xarray = array.metadata.zarr_format == 2 and DIMENSIONS_ATTRIBUTE in array.attrs
    return is_from_xarray and array.fill_value is not None and not np.isnan(array.fill_value)


def write_array(x: DaskArray, directory: Path, properties: ArrayProperties) -> zarr.Array:
    """Write a new array, uncompressed: floats barely compress, and it is slower than the disk."""
    from zarr.storage import LocalStore

    array = bind_metadata(create_metadata(x, properties), LocalStore(directory))
    files = _get_chunk_files(array)
    assert files
    directory.mkdir()
    for row in range(array.cdata_shape[0]):
        (directory / files.key_template.format(row, 0)).parent.mkdir(parents=True, exist_ok=True)
    write_chunks(x, array, files.write_chunk)
    write_metadata(get_local_file_system(), directory.as_posix(), array.metadata)
    return array


def write_chunks(x: DaskArray, array: zarr.Array, write_chunk: BlockWriter) -> None:
    """Fill a new array with one call for each chunk. Chunks of zeros are omitted if allowed."""
    config = array.config
    if array.fill_value == 0 and config.read_missing_chunks and not config.write_empty_chunks:
        write_chunk = partial(_write_if_nonzero, write_chunk)
    write_blocks(x, write_chunk, array.chunks)


def _write_if_nonzero(write_chunk: BlockWriter, region: Region, block: np.ndarray) -> None:
    block = np.ascontiguousarray(block)
    # Bytes are compared, so that -0.0 is kept. The last row usually decides.
    if block[-1].view(np.uint8).any() or block.view(np.uint8).max():
        write_chunk(region, block)


def write_region(array: zarr.Array, region: Region, block: np.ndarray) -> None:
    """Write a region of whole chunks or shards. Two writers of one would corrupt it."""
    if directory := get_directory(array):
        # Zarr would silently create the directory on this worker's own disk.
        with report_missing_path(directory):
            directory.stat()
    array[region[: array.ndim]] = block if array.ndim == 2 else block[:, 0]


def _get_chunk_files(array: zarr.Array) -> ChunkFiles | None:
    """Return None unless each chunk is a local file of raw elements, with a standard name."""
    metadata: Any = array.metadata
    if is_rectilinear(array) or not (directory := get_directory(array)):
        return None
    if metadata.zarr_format == 2:
        is_plain = metadata.compressor is None and not metadata.filters
        layout = RawLayout.from_shape(array.chunks, array.dtype, order=metadata.order)
    else:
        codecs = [codec.to_dict() for codec in metadata.codecs]
        is_plain = [codec["name"] for codec in codecs] == ["bytes"]
        is_plain &= metadata.chunk_key_encoding.name in ("default", "v2")
        byte_order: Any = ">" if codecs[0].get("configuration") == {"endian": "big"} else "<"
        layout = RawLayout.from_shape(array.chunks, array.dtype.newbyteorder(byte_order))
    if not is_plain:
        return None
    key_template = metadata.encode_chunk_key(("{}",) * array.ndim)
    fill_value = 0 if array.fill_value is None else array.fill_value
    return ChunkFiles(directory, key_template, array.chunks, layout, fill_value)


def _read_documents(array: Any, directory: Path | None) -> tuple[bytes, ...]:
    """Return the stored metadata unparsed: a worker may lack the settings that parsing needs."""
    if directory:
        documents = []
        for name in _METADATA_NAMES[3] + _METADATA_NAMES[2]:
            with suppress(FileNotFoundError):
                documents.append((directory / name).read_bytes())
        return tuple(documents)
    from zarr.core.sync import sync

    names = _METADATA_NAMES[array.metadata.zarr_format]
    buffers = (sync((array.store_path / name).get()) for name in names)
    return tuple(buffer.to_bytes() for buffer in buffers if buffer is not None)


def create_metadata(x: DaskArray, properties: ArrayProperties, separator: str | None = None) -> Any:
    import zarr

    chunks = tuple(map(int, x.chunksize))
    if (chunk_bytes := prod(chunks) * x.dtype.itemsize) > BLOCK_BYTES * 4:
        chunks = choose_block_shape(x.shape, x.dtype)
    elif chunk_bytes < BLOCK_BYTES // 64:
        # Merging whole chunks needs memory for one block only.
        chunks = choose_block_shape(x.shape, x.dtype, chunks)
    names = properties.dimension_names
    attributes: dict[str, Any] = {**(properties.attributes or {}), WRITE_ID: uuid4().hex}
    options: dict[str, Any]
    if properties.zarr_format == 3:
        key_encoding = {"name": "default", "separator": separator or "/"}
        options = {"fill_value": 0, "dimension_names": names}
    else:
        key_encoding = {"name": "v2", "separator": separator or "."}
        # xarray would read every element that equals the fill value as NaN.
        options = {"fill_value": None if names else 0, "order": "C"}
        attributes |= {DIMENSIONS_ATTRIBUTE: list(names)} if names else {}
    options |= {"zarr_format": properties.zarr_format, "chunk_key_encoding": key_encoding}
    return zarr.create_array(
        {},
        shape=x.shape,
        dtype=x.dtype.newbyteorder("<"),
        chunks=chunks,
        compressors=None,
        attributes=attributes,
        **options,
    ).metadata


def write_metadata(fs: Any, root: str, metadata: Any) -> list[str]:
    """Write the metadata documents, and return their names."""
    from zarr.buffer import default_buffer_prototype

    buffers = metadata.to_buffer_dict(default_buffer_prototype())
    # `.zarray` goes last, since it makes the array visible.
    for name in sorted(buffers, reverse=True):
        fs.pipe_file(f"{root}/{name}", buffers[name].to_bytes())
    return list(buffers)


def bind_metadata(metadata: Any, store: Any, config: Any = None) -> zarr.Array:
    import zarr
    from zarr.storage import StorePath

    return zarr.Array(zarr.AsyncArray(metadata, StorePath(store), config))


def _reopen_array(array: zarr.Array) -> zarr.Array:
    import zarr

    array = to_absolute_path(array)
    if not is_shared(array):
        return array
    store, zarr_format = array.store.with_read_only(True), array.metadata.zarr_format
    reopened = zarr.open_array(store, path=array.path, mode="r", zarr_format=zarr_format)
    return reopened.with_config(array.config)


def _describe_encoding(array: zarr.Array) -> str:
    items = array.metadata.to_dict().items()
    return repr([item for item in items if item[0] not in ("attributes", "dimension_names")])


def _get_identity(array: zarr.Array) -> str:
    return f"{array.attrs.get(WRITE_ID)} {_describe_encoding(array)}"
