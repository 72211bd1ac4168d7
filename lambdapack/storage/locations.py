"""Parsing a path or URL into a location and a format."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from lambdapack.errors import FormatError

FORMATS = {
    ".zarr": "zarr",
    ".npy": "npy",
    ".h5": "hdf5",
    ".hdf5": "hdf5",
    ".mat": "hdf5",
    ".mtx": "mtx",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "csv",
}
TEXT_FORMATS = ("csv", "mtx")

_FILE_URL = re.compile(r"file:(?://localhost(?=/)|//|(?=/))(.*)", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class Location:
    """A local file or directory. `member` names a dataset inside an HDF5 file."""

    path: Path
    format: str
    member: str = ""


def is_location(x: Any) -> bool:
    return isinstance(x, str | os.PathLike)


def parse_location(path_or_url: str | os.PathLike[str]) -> Location | str:
    """Return a local location, or the URL of a Zarr array."""
    text = os.fspath(path_or_url)
    if match := _FILE_URL.fullmatch(text):
        from urllib.request import url2pathname

        # Quoted again, so that an unescaped ? or # stays part of the path.
        text = url2pathname(quote(unquote(match[1])))
    if not text:
        raise ValueError("the path is empty")
    if "://" in text:
        *parents, name = text.rstrip("/").split("/")
        if _get_format(name) not in (None, "zarr") or "hdf5" in map(_get_format, parents[3:]):
            raise FormatError(f"{text}: only Zarr arrays are read and written at URLs")
        return text
    path = Path(text).expanduser()
    for file in path.parents:
        if _get_format(file.name) == "hdf5" and not file.is_dir():
            return Location(file.resolve(), "hdf5", path.relative_to(file).as_posix())
    file_format = _get_format(path.name)
    if file_format is None and not path.is_dir() and (path.suffix or path.exists()):
        raise FormatError(f"{path}: the name must end in one of {', '.join(FORMATS)}")
    return Location(path.resolve(), file_format or "zarr")


def _get_format(name: str) -> str | None:
    stem = name.lower().removesuffix(".gz")
    file_format = FORMATS.get(stem[stem.rfind(".") :])
    return file_format if stem == name.lower() or file_format in TEXT_FORMATS else None
