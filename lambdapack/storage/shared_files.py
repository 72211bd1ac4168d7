"""Writing one file from many tasks.

An NFS client writes back whole pages, so two hosts that write neighbouring bytes lose data. Only
the client's host therefore writes in place. Other hosts write to spool files, and afterwards one
task for each page-aligned segment of the file copies those into it.
"""

import socket
import struct
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from uuid import uuid4

import numpy as np
import psutil

from lambdapack.storage.lazy import DaskArray
from lambdapack.storage.raw import Extent, RawLayout, write_extents
from lambdapack.storage.source import Region, report_missing_path
from lambdapack.storage.writing import run_tasks, write_blocks

#: A multiple of every page size.
SEGMENT_BYTES = 2**28

_EXTENT_HEADER = struct.Struct("<QQ")


@cache
def get_host_id() -> tuple[str, float]:
    """Identify the page cache that this process uses. Host names alone need not be unique."""
    return socket.gethostname(), psutil.boot_time()


def write_shared_file(x: DaskArray, path: Path, layout: RawLayout) -> None:
    """Write `x` into a file that has its full size, and is alone in a staging directory."""
    write_blocks(x, partial(_write_block, path, layout, get_host_id()))
    segments = groupby(sorted(path.parent.glob("*.extents")), lambda p: p.name.split("@")[0])
    run_tasks(partial(_merge_segment, path, list(spool_paths)) for _, spool_paths in segments)


def _write_block(
    path: Path, layout: RawLayout, client_host_id: object, region: Region, block: np.ndarray
) -> None:
    extents = layout.iter_extents(region, block)
    if get_host_id() == client_host_id:
        write_extents(path, extents)
        return
    for segment, parts in groupby(_split_at_segments(extents), lambda e: e[0] // SEGMENT_BYTES):
        spool_path = path.with_name(f"{uuid4().hex}.partial")
        with report_missing_path(path), spool_path.open("xb") as file:
            for offset, data in parts:
                file.writelines((_EXTENT_HEADER.pack(offset, len(data)), data))
        # The last offset identifies the extents, so a repeated task replaces its own file.
        spool_path.replace(path.with_name(f"{segment}@{offset}.extents"))


def _split_at_segments(extents: Iterable[Extent]) -> Iterator[Extent]:
    for offset, data in extents:
        while len(data):
            length = min(len(data), SEGMENT_BYTES - offset % SEGMENT_BYTES)
            yield offset, data[:length]
            offset, data = offset + length, data[length:]


def _merge_segment(path: Path, spool_paths: list[Path]) -> None:
    write_extents(path, _read_extents(spool_paths))


def _read_extents(spool_paths: list[Path]) -> Iterator[Extent]:
    for spool_path in spool_paths:
        with spool_path.open("rb") as file:
            while header := file.read(_EXTENT_HEADER.size):
                offset, length = _EXTENT_HEADER.unpack(header)
                yield offset, memoryview(file.read(length))
