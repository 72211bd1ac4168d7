"""NumPy's .npy files and memory maps."""

import mmap
import os
from math import prod
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy_format

from lambdapack.errors import FormatError
from lambdapack.storage.lazy import DaskArray
from lambdapack.storage.raw import RawLayout, RawSource, get_file_version
from lambdapack.storage.shared_files import write_shared_file
from lambdapack.storage.source import check_array_metadata


def open_source(path: Path) -> RawSource:
    with path.open("rb") as file:
        try:
            if npy_format.read_magic(file) == (1, 0):
                shape, is_fortran, dtype = npy_format.read_array_header_1_0(file)
            else:
                shape, is_fortran, dtype = npy_format.read_array_header_2_0(file)
        except (ValueError, SyntaxError, TokenError) as error:
            raise FormatError(f"{path} is not a .npy file: {error}") from error
        check_array_metadata(str(path), shape, dtype)
        layout = RawLayout.from_shape(shape, dtype, file.tell(), "F" if is_fortran else "C")
        size, _ = version = get_file_version(file)
    if size < (expected := layout.offset + prod(shape) * dtype.itemsize):
        raise FormatError(f"{path} is truncated: expected {expected} bytes, found {size}")
    return RawSource(shape, dtype, str(path), layout, version)


def write_array(x: DaskArray, path: Path) -> None:
    header = {"descr": npy_format.dtype_to_descr(x.dtype), "fortran_order": False, "shape": x.shape}
    with path.open("wb") as file:
        npy_format.write_array_header_1_0(file, header)
        layout = RawLayout.from_shape(x.shape, x.dtype, file.tell())
        file.truncate(layout.offset + int(x.nbytes))
    write_shared_file(x, path, layout)


def create_memmap_source(view: np.memmap) -> RawSource | None:
    """Return a source for a view of a mapped file, or None if the file may hold other values."""
    mapping = view
    while isinstance(mapping.base, np.ndarray):
        mapping = mapping.base  # type: ignore[assignment]
    is_mapped = isinstance(mapping, np.memmap) and isinstance(mapping.base, mmap.mmap)
    if not is_mapped or mapping.mode == "c" or mapping.filename is None:
        return None
    path = os.path.realpath(mapping.filename)
    if not _is_file_mapped_at(mapping.ctypes.data, path):
        return None
    mapping.flush()
    offset = mapping.offset + view.ctypes.data - mapping.ctypes.data
    strides = view.strides[0], view.strides[1] if view.ndim == 2 else view.itemsize
    return RawSource(view.shape, view.dtype, path, RawLayout(view.dtype, offset, strides))


def _is_file_mapped_at(address: int, path: str) -> bool:
    """A map outlives the removal or replacement of its file. Only Linux reports that."""
    table = Path("/proc/self/maps")
    if not table.exists():
        return os.path.exists(path)
    for line in table.read_bytes().splitlines():
        low, high = (int(bound, 16) for bound in line.split()[0].split(b"-"))
        if low <= address < high:
            return line.endswith(b" " + os.fsencode(path))
    return False
