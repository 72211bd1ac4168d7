"""A task's values in a run that uses a GPU. Each is copied to the device of its kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from lambdapack.kernels.blas.policy import override_policy
from lambdapack.kernels.device import require_cuda, translate_device_memory_errors
from lambdapack.kernels.tiles import (
    Tile,
    get_memory_order,
    is_on_gpu,
    is_tile,
    is_view_of_larger_array,
    map_tiles,
    private_copy,
)
from lambdapack.plan import CallSite, Operation
from lambdapack.runtime.gpu.resident import DeviceSlots
from lambdapack.runtime.gpu.streams import StreamContext, borrow_streams
from lambdapack.runtime.gpu.tile_cache import CacheEntry, TileCache, get_cache
from lambdapack.runtime.recording import TaskTiming
from lambdapack.runtime.worker.loaders import DependencyValues
from lambdapack.runtime.worker.task import SlotLoaders, SlotTable, TaskSpec
from lambdapack.runtime.worker.task_output import TaskOutput


@dataclass(frozen=True)
class GpuTaskSpec:
    """How a task uses the GPU. Calling it opens the task's slots."""

    run_id: str
    #: The GPU's number. A worker uses its current one.
    device: int | None
    host_statements: frozenset[int]
    #: The cache key of call loaded or exported slot that another task may read too.
    cache_keys: dict[int, Hashable]
    #: The slots whose values the task leaves on the host. Other results end on the GPU.
    to_host: frozenset[int]
    #: Returns the region of a result into which a slot's tile can be downloaded, if any.
    find_target_region: Callable[[int, Tile], np.ndarray | None] | None
    #: What call call may use for emulated products.
    workspace_bytes: float
    #: The caller's `lambdapack.gpu-acceleration`.
    is_accelerated: bool

    @contextmanager
    def __call__(
        self,
        spec: TaskSpec,
        loaders: SlotLoaders,
        dependencies: DependencyValues,
        timing: TaskTiming,
    ) -> Iterator[SlotTable]:
        cache = get_cache(self.run_id)
        acquired: list[CacheEntry] = []
        with (
            cache.task_semaphore,
            translate_device_memory_errors(),
            require_cuda().cuda.Device(self.device),
        ):
            try:
                with (
                    borrow_streams() as streams,
                    override_policy(
                        is_accelerated=self.is_accelerated,
                        workspace_bytes=self.workspace_bytes,
                    ),
                ):
                    slots = _GpuSlots(
                        spec, loaders, dependencies, timing, self, streams, cache, acquired
                    )
                    yield slots
            finally:
                cache.release(acquired)
            for key, tile in slots.exported.items():
                cache.try_insert(key, CacheEntry(tile))


class _GpuSlots(DeviceSlots):
    def __init__(
        self,
        spec: TaskSpec,
        loaders: SlotLoaders,
        dependencies: DependencyValues,
        timing: TaskTiming,
        gpu: GpuTaskSpec,
        streams: StreamContext,
        cache: TileCache,
        acquired: list[CacheEntry],
    ) -> None:
        super().__init__(spec, loaders, dependencies, timing)
        self._gpu, self._streams, self._cache, self._acquired = gpu, streams, cache, acquired
        self._next_calls = iter(spec.operations[1:])
        #: For slots that are being uploaded, the events that a kernel must wait for.
        self._upload_events: dict[int, list[Any]] = {}
        self._on_host = False
        self._downloads: dict[int, Future[np.ndarray]] = {}
        #: The GPU's copies of downloaded values, for the cache once they are complete.
        self.exported: dict[Hashable, Any] = {}

    def call_kernel(self, site: CallSite, operation: Operation) -> None:
        self._on_host = site.number in self._gpu.host_statements
        # Copies queued before a kernel overlap it, so the next call's uploads start now.
        for call in operation, next(self._next_calls, None):
            if call and call.statement not in self._gpu.host_statements:
                for slot in call.reads:
                    if slot in self._spec.loaders and slot not in self._values:
                        self._start_upload(slot)
        if not self._gpu.is_accelerated:
            return super().call_kernel(site, operation)
        if operation is self._spec.operations[0]:
            self._prefault_results()
        super().call_kernel(site, operation)
        # A slot is written once, so its download can overlap the task's remaining calls.
        for slot in self._gpu.to_host.intersection(operation.writes):
            if is_on_gpu(tile := self._values[slot]) and tile.ndim:
                self._downloads[slot] = self._streams.download_later(
                    tile, self._find_region(slot, tile)
                )

    def _find_region(self, slot: int, tile: Tile) -> np.ndarray | None:
        return self._gpu.find_target_region(slot, tile) if self._gpu.find_target_region else None

    def _prefault_results(self) -> None:
        """Page faults take longer than the copies, and need not wait for any result."""
        tiles = (value for value in self._values.values() if is_tile(value) and value.ndim == 2)
        order = get_memory_order(first) if (first := next(tiles, None)) is not None else "C"
        for slot in sorted(self._gpu.to_host):
            if expected := self._spec.results.get(slot):
                region = self._find_region(slot, np.empty((2, 2), expected[1], order))
                if region is not None:
                    self._streams.prefault_later(region)

    def write_outputs(self, output: TaskOutput) -> TaskOutput:
        self._streams.wait_for_downloads()  # A late prefault would overwrite a written result.
        for slot in self._gpu.to_host:
            if is_on_gpu(value := output[slot]):
                output.owned_slots.add(slot)
                if (key := self._gpu.cache_keys.get(slot)) is not None:
                    self.exported[key] = (
                        private_copy(value) if is_view_of_larger_array(value) else value
                    )
            if download := self._downloads.get(slot):
                output.values[slot] = download.result()
            elif is_on_gpu(value) and value.ndim:
                output.values[slot] = self._streams.download(value, self._find_region(slot, value))
            else:
                output.values[slot] = map_tiles(self._download, value)
        for slot in self._spec.results.keys() - self._gpu.to_host:
            self._start_upload(slot)
            self._wait_for_upload(slot)
            output.values[slot] = self._values[slot]
        if self._spec.temporaries and not self._spec.write_outputs:
            # Any copy that separates the results from the temporaries is made here, on our stream.
            output.values |= output.select_slots(self._spec.results).values
        return super().write_outputs(output)

    def _get_device_value(self, slot: int) -> Any:
        if self._on_host:
            self._wait_for_upload(slot)
            self._move(slot, self._download)
        else:
            self._start_upload(slot)
            self._wait_for_upload(slot)
        return self._values[slot]

    def _start_upload(self, slot: int) -> None:
        """Start to upload a value, unless it is there."""
        key = None if slot in self._values else self._gpu.cache_keys.get(slot)
        if key is not None and (entry := self._cache.acquire(key)):
            self._acquired.append(entry)
            self._values[slot], self._upload_events[slot] = (
                entry.tile,
                [entry.ready] * bool(entry.ready),
            )
            return
        self._allocate_zeros(slot)
        events = self._upload_events.setdefault(slot, [])

        def upload(tile: Any) -> Any:
            if not is_on_gpu(tile):
                tile, event = self._streams.upload(tile)
                events.append(event)
            return tile

        self._move(slot, upload)
        if key is not None and events and is_on_gpu(tile := self._values[slot]):
            entry = CacheEntry(tile, events[-1], reader_count=1)
            if self._cache.try_insert(key, entry):
                self._acquired.append(entry)
                self._owned_slots.discard(slot)

    def _wait_for_upload(self, slot: int) -> None:
        for event in self._upload_events.pop(slot, ()):
            self._streams.compute_stream.wait_event(event)

    def _move(self, slot: int, move: Callable[[Any], Any]) -> None:
        value, start = self._get_value(slot), perf_counter()
        moved = map_tiles(move, value)
        self._set_value(slot, moved, moved is not value and not isinstance(value, list | tuple))
        self._timing.load_seconds += perf_counter() - start

    def _download(self, tile: Any) -> Any:
        if isinstance(tile, np.ndarray):
            return tile
        # Where NumPy gives a scalar, CuPy gives an array with no axes.
        return self._streams.download(tile) if tile.ndim else tile.get()[()]
