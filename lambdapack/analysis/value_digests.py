"""Hashes of the arrays, files and installed packages that a kernel depends on."""

import hashlib
import math
import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

#: Arrays are read in blocks of about this size, since they may be larger than memory.
BLOCK_BYTES = 2**26


def hash_array(array: Any) -> str:
    """Return a hash of the values in C order. `array` need only support slicing its first axis."""
    digest = hashlib.sha256()
    step = max(1, BLOCK_BYTES // max(1, array.dtype.itemsize * math.prod(array.shape[1:])))
    row_count = array.shape[0] if array.shape else 1
    for start in range(0, row_count, step):
        block = np.asarray(array[start : start + step] if array.shape else array[()])
        digest.update(repr(block.tolist()).encode() if block.dtype.hasobject else block.tobytes())
    return digest.hexdigest()


def find_stored_data(strings: Collection[str]) -> list[str]:
    """Return the files and Zarr stores that `strings` name, alone or as a directory and a name."""
    directories = ["", *filter(os.path.isdir, strings)]
    paths = {
        os.path.join(parent, name.lstrip("/") if parent else name)
        for parent in directories
        for name in strings
    }
    suffixes = ("", "/zarr.json", "/.zarray", "/.zgroup")
    return sorted(path for path in paths if any(os.path.isfile(path + end) for end in suffixes))


def hash_path(path: str) -> str:
    """Return a hash of a file, or of all files in a directory."""
    digest = hashlib.sha256()
    for entry in sorted(Path(path).rglob("*")) or [Path(path)]:
        if entry.is_file():
            with entry.open("rb") as file:
                digest.update(bytes(entry.relative_to(path)))
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def hash_package_source(package: str) -> str:
    """Return a hash of an imported package's Python files, independent of its location."""
    file = Path(sys.modules[package].__file__ or "")
    paths = file.parent.rglob("*.py") if file.stem == "__init__" else [file]
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(file.parent).as_posix() for path in paths):
        digest.update(name.encode() + (file.parent / name).read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()
