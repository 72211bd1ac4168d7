"""The file format of a task's outputs in a scratch directory or a checkpoint.

Layout, version 1: the magic line, each array's raw bytes, a JSON index, and the index's offset as
8 little-endian bytes. Nothing is pickled.
"""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4

import numpy as np

from lambdapack.errors import StoreError

MAGIC = b"lambdapack pages 1\n"
PARTIAL_SUFFIX = ".partial"


def write_pages(
    path: Path, values: Mapping[int, Any], notes: Any = None, durable: bool = False
) -> None:
    """Write `values` by slot, atomically. A `durable` file has checksums and is synced to disk."""
    partial = path.with_name(uuid4().hex + PARTIAL_SUFFIX)
    try:
        with _report_errors("write", path):
            with partial.open("xb") as file:
                file.write(MAGIC)
                entries = {slot: _write_value(file, item, durable) for slot, item in values.items()}
                offset = file.tell()
                file.write(json.dumps({"values": entries, "notes": notes}).encode())
                file.write(offset.to_bytes(8, "little"))
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            # Windows cannot rename an open file.
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class PageFile:
    """Reads values by slot. It pickles as its path, and reads its index once."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def index(self) -> dict[str, Any]:
        with _report_errors("read", self.path), self.path.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise ValueError("it is damaged, or from a later version")
            end = file.seek(-8, os.SEEK_END)
            start = file.seek(int.from_bytes(file.read(8), "little"))
            return json.loads(file.read(max(0, end - start)))

    def get_entry(self, slot: int) -> dict[str, Any]:
        return dict(self.index["values"][str(slot)])

    def __getitem__(self, slot: int) -> Any:
        entry = self.get_entry(slot)
        with _report_errors("read", self.path), self.path.open("rb") as file:
            return _read_value(file, entry)

    def __reduce__(self) -> tuple[Any, ...]:
        return PageFile, (self.path,)


@contextmanager
def _report_errors(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise
    except (OSError, ValueError, OverflowError) as error:
        raise StoreError(f"cannot {action} {path}: {getattr(error, 'strerror', error)}") from error


def _write_value(file: BinaryIO, value: Any, checksum: bool) -> dict[str, Any]:
    if type(value) in (list, tuple):
        return {type(value).__name__: [_write_value(file, item, checksum) for item in value]}
    if value is None or type(value) in (bool, int, float, str):
        return {"plain": value}
    array = np.asarray(value)
    if array.dtype.kind not in "biufc" or not isinstance(value, np.ndarray | np.generic | complex):
        raise StoreError(
            f"a {type(value).__name__} cannot be stored: pages in a store hold arrays of numbers, "
            "numbers, strings, and lists or tuples of those"
        )
    is_fortran = array.ndim == 2 and abs(array.strides[0]) < abs(array.strides[1])
    data = np.ascontiguousarray(array.T if is_fortran else array).reshape(-1).view(np.uint8)
    entry = {
        "offset": file.tell(),
        "shape": array.shape,
        "dtype": array.dtype.str,
        "order": "F" if is_fortran else "C",
        "scalar": not isinstance(value, np.ndarray),
    }
    file.write(data.data)
    return entry | {"crc32": zlib.crc32(data.data)} if checksum else entry


def _read_value(file: Any, entry: dict[str, Any]) -> Any:
    match entry:
        case {"plain": value}:
            return value
        case {"list": items}:
            return [_read_value(file, item) for item in items]
        case {"tuple": items}:
            return tuple(_read_value(file, item) for item in items)
    if np.dtype(entry["dtype"]).kind not in "biufc":
        raise ValueError(f"it is damaged: found the dtype {entry['dtype']}")
    array = np.empty(entry["shape"], entry["dtype"], order=entry["order"])
    data = array.reshape(-1, order="A").view(np.uint8).data
    file.seek(entry["offset"])
    is_complete = file.readinto(data) == array.nbytes
    if not is_complete or ("crc32" in entry and zlib.crc32(data) != entry["crc32"]):
        raise ValueError(f"it is damaged at offset {entry['offset']}")
    return array[()] if entry["scalar"] else array
