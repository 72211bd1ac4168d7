"""What the text formats share: decoding and size limits."""

import gzip
import zlib
from collections.abc import Callable, Iterator
from math import prod
from pathlib import Path
from typing import Any

from lambdapack.errors import FormatError, LimitError
from lambdapack.storage.source import Shape

# Text is parsed whole, in the calling process.
MAX_TEXT_BYTES = 2**32
MAX_LINE_CHARACTERS = 2**28
MAX_WRITTEN_ELEMENTS = MAX_TEXT_BYTES // 64

#: A line's number, counted from 1, and its text without the terminator.
Line = tuple[int, str]

_ADVICE = "use .zarr or .npy for a matrix this large"


def get_opener(path: Path) -> Callable[..., Any]:
    return gzip.open if path.suffix.lower() == ".gz" else open


def iter_lines(path: Path) -> Iterator[Line]:
    try:
        # Numbers are ASCII, so another encoding's letters can only be in titles and comments.
        with get_opener(path)(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            # Decompressing is many times faster than parsing, so the size is checked first.
            file.buffer.seek(MAX_TEXT_BYTES)
            if file.buffer.read(1):
                raise LimitError(f"{path} has over {MAX_TEXT_BYTES >> 30} GiB of text; {_ADVICE}")
            file.seek(0)
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
                if len(line) == MAX_LINE_CHARACTERS:
                    limit = f"{MAX_LINE_CHARACTERS >> 20} MiB"
                    raise LimitError(f"{path}, line {number} is over {limit} long; {_ADVICE}")
                if "\0" in line:
                    raise create_line_error(path, number, "found a NUL; save the file as UTF-8")
                yield number, line.rstrip("\n")
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise FormatError(f"{path} cannot be decompressed: {error}") from error


def create_line_error(path: Path, line_number: int, cause: str) -> FormatError:
    return FormatError(f"{path}, line {line_number}: {cause}")


def check_writable_size(path: Path, shape: Shape) -> None:
    if not 0 < prod(shape) <= MAX_WRITTEN_ELEMENTS:
        raise LimitError(
            f"{path}: a text file holds 1 to {MAX_WRITTEN_ELEMENTS:,} numbers, so use .zarr or "
            f".npy for shape {shape}"
        )
