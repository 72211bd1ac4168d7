"""A task's streams, and its copies between the host and the GPU.

CuPy reuses a freed block in the order of the stream that allocated it. So a task allocates only on
its compute stream, and its copy stream waits for that before it accesses a new block.
"""

from __future__ import annotations

import functools
import math
import mmap
import queue
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from dask.system import CPU_COUNT

from lambdapack.kernels.device import require_cuda
from lambdapack.kernels.tiles import Tile, get_memory_order

#: Copies go through this many page-locked buffers of this size. Only those overlap with kernels.
BUFFER_COUNT, BUFFER_BYTES = 4, 2**25
#: One core copies into a buffer far more slowly than PCIe transfers it.
_COPY_THREADS, _PARALLEL_COPY_BYTES = min(8, CPU_COUNT), 2**22


class StreamContext:
    def __init__(self) -> None:
        self._cupy = cupy = require_cuda()
        # Both wait for the default stream, and it for them, which orders us with Dask's own tasks.
        self.compute_stream, self._copy_stream = cupy.cuda.Stream(), cupy.cuda.Stream()
        #: Each buffer with the event that ends its last use, least recently used first.
        self._buffers: deque[tuple[np.ndarray, Any]] = deque()
        # One thread, so that a region's prefault ends before its download starts.
        self._background = ThreadPoolExecutor(1, "lambdapack-download")
        self._pending: list[Future] = []
        self._downloader: StreamContext | None = None

    def upload(self, host: np.ndarray) -> tuple[Tile, Any]:
        """Return a copy on the GPU, and the event at which it is complete."""
        tile = self._cupy.empty(host.shape, host.dtype.newbyteorder("="), get_memory_order(host))
        self._copy_stream.wait_event(self.compute_stream.record())
        for target, source in _split_transfer(tile, host):
            with self._borrow_buffer(target) as pinned:
                _copy_on_host(pinned, source)
                target.set(pinned, stream=self._copy_stream)
        return tile, self._copy_stream.record()

    def download(self, tile: Tile, host: np.ndarray | None = None) -> np.ndarray:
        """Return a copy in `host` or a new array. Host copies overlap the later transfers."""
        if host is None:
            host = np.empty(tile.shape, tile.dtype, get_memory_order(tile))
        # The GPU changes a memory order far faster than the host.
        tile = self._cupy.asarray(tile, order=get_memory_order(host))
        self._copy_stream.wait_event(self.compute_stream.record())
        in_flight: deque[tuple[np.ndarray, np.ndarray, Any]] = deque()

        def unpack() -> None:
            target, pinned, event = in_flight.popleft()
            event.synchronize()
            _copy_on_host(target, pinned)

        for source, target in _split_transfer(tile, host):
            if len(in_flight) == BUFFER_COUNT:
                unpack()
            with self._borrow_buffer(source) as pinned:
                source.get(stream=self._copy_stream, out=pinned, blocking=False)
            in_flight.append((target, pinned, self._copy_stream.record()))
        while in_flight:
            unpack()
        return host

    def download_later(self, tile: Tile, host: np.ndarray | None) -> Future[np.ndarray]:
        """As `download`, on another thread and stream, so that later kernels do not wait for it."""
        downloader = self._downloader = self._downloader or StreamContext()
        ready = self.compute_stream.record()

        def download_tile() -> np.ndarray:
            with tile.device, downloader.compute_stream:
                downloader.compute_stream.wait_event(ready)
                return downloader.download(tile, host)

        return self._submit(download_tile)

    def prefault_later(self, host: np.ndarray) -> None:
        """Map the pages of a region of zeros that `download_later` will overwrite."""
        rows = host if get_memory_order(host) == "C" else host.T
        if host.nbytes >= _PARALLEL_COPY_BYTES:
            self._submit(partial(_copy_in_parts, rows[:, :: mmap.PAGESIZE // host.itemsize], 0))

    def _submit(self, function: Callable[[], Any]) -> Future:
        self._pending.append(future := self._background.submit(function))
        return future

    def wait_for_downloads(self) -> None:
        wait(self._pending)
        self._pending.clear()

    def synchronize(self) -> None:
        """Wait for all queued work."""
        self.wait_for_downloads()
        self.compute_stream.wait_event(self._copy_stream.record())
        self.compute_stream.synchronize()

    @contextmanager
    def _borrow_buffer(self, part: Tile) -> Iterator[np.ndarray]:
        """Borrow page-locked memory like `part`, for a copy that the block queues."""
        if len(self._buffers) < BUFFER_COUNT:
            memory = self._cupy.cuda.alloc_pinned_memory(BUFFER_BYTES)
            buffer = np.frombuffer(memory, np.uint8, BUFFER_BYTES)
        else:
            buffer, last_use = self._buffers.popleft()
            if not last_use.done:
                last_use.synchronize()
        try:
            yield buffer[: part.nbytes].view(part.dtype).reshape(part.shape)
        finally:
            self._buffers.append((buffer, self._copy_stream.record()))


# By GPU. Contexts are reused, because CuPy's pool holds freed memory for each stream separately.
_idle_contexts: dict[int, queue.LifoQueue[StreamContext]] = defaultdict(queue.LifoQueue)


@contextmanager
def borrow_streams() -> Iterator[StreamContext]:
    """Borrow a context on the current GPU. Its work is complete when the block ends."""
    cupy = require_cuda()
    idle = _idle_contexts[cupy.cuda.runtime.getDevice()]
    if (outer := cupy.cuda.get_current_stream()).ptr:
        outer.synchronize()  # Only the default stream is synchronized implicitly.
    try:
        context = idle.get_nowait()
    except queue.Empty:
        context = StreamContext()
    try:
        with context.compute_stream:
            yield context
    finally:
        context.synchronize()
        idle.put(context)


def _split_transfer(tile: Tile, host: np.ndarray) -> Iterator[tuple[Tile, np.ndarray]]:
    """Yield matching row-major parts of a contiguous tile and a host array that fit a buffer."""
    if not tile.flags.c_contiguous:
        tile, host = tile.T, host.T
    if tile.nbytes <= BUFFER_BYTES:
        yield from [(tile, host)] if tile.size else []
    elif rows := BUFFER_BYTES // (math.prod(tile.shape[1:]) * tile.itemsize):
        yield from ((tile[i : i + rows], host[i : i + rows]) for i in range(0, len(tile), rows))
    else:
        for row in range(len(tile)):
            yield from _split_transfer(tile[row], host[row])


def _copy_on_host(target: np.ndarray, source: np.ndarray) -> None:
    if target.nbytes < _PARALLEL_COPY_BYTES:
        np.copyto(target, source)
    else:
        _copy_in_parts(target, source)


def _copy_in_parts(target: np.ndarray, source: Any) -> None:
    parts = (
        np.array_split(x, _COPY_THREADS) for x in (target, np.broadcast_to(source, target.shape))
    )
    list(_get_copy_pool().map(np.copyto, *parts))


@functools.cache
def _get_copy_pool() -> ThreadPoolExecutor:
    # An upload and a download may run at once.
    return ThreadPoolExecutor(2 * _COPY_THREADS, "lambdapack-copy")
