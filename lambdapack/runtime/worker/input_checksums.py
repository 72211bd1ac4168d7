"""Checksums that stop Dask from recomputing a lost result from an input that has since changed.

A task records the checksum of each input tile in its metadata, which the worker sends with the
"task-finished" message. A scheduler plugin copies that into the task's annotations, which any
worker receives when it recomputes the task. So the checksums need no extra messages, survive the
worker, and are freed with the lineage.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import google_crc32c
import numpy as np
from dask.typing import Key
from distributed import Client, Scheduler, SchedulerPlugin, get_worker

from lambdapack.errors import StoreError
from lambdapack.kernels.tiles import Tile, get_memory_order, is_tile, to_host
from lambdapack.runtime.submission import require_plugin
from lambdapack.runtime.worker.loaders import DependencyValues, TileLoader

CHECKSUMS_KEY = "lambdapack-input-checksums"

#: The checksums of the live chunks of this process, by `id` and order. Many tasks read each chunk.
_chunk_checksums: dict[tuple[int, str], int] = {}


class ChecksumPlugin(SchedulerPlugin):
    name = CHECKSUMS_KEY
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if finish == "memory":
            task = self._scheduler.tasks[key]
            if task.metadata and (checksums := task.metadata.pop(CHECKSUMS_KEY, None)):
                add_checksums(task, checksums)


def add_checksums(task: Any, checksums: dict[str, Any]) -> None:
    """Annotate the scheduler's `task`, whose annotations may be shared with other tasks."""
    annotations = task.annotations = dict(task.annotations or {})
    annotations.setdefault(CHECKSUMS_KEY, {}).update(checksums)


class InputVerifier:
    """Wraps the loaders of one input of one run."""

    def __init__(self, client: Client, description: str) -> None:
        require_plugin(client, ChecksumPlugin)
        self._description, self._input_id = description, uuid4().hex[:8]

    def wrap_loader(self, loader: TileLoader, index: tuple[int, ...]) -> TileLoader:
        return VerifyingLoader(loader, f"{self._input_id}{index}", self._description)


@dataclass
class VerifyingLoader(TileLoader):
    loader: TileLoader
    tile_id: str
    description: str
    #: The worker's `TaskState` of the task that runs this loader.
    task: Any = None

    def get_dependency_keys(self) -> Iterable[Key]:
        return self.loader.get_dependency_keys()

    def load(self, dependencies: DependencyValues) -> tuple[Any, bool]:
        tile, is_owned = self.loader.load(dependencies)
        if self.task is not None and is_tile(tile):
            expected = self.task.annotations.get(CHECKSUMS_KEY, {}).get(self.tile_id)
            # A transfer between workers may change a chunk's memory order.
            order = expected[0] if expected else get_memory_order(tile)
            checksum = (_compute_checksum if is_owned else _get_chunk_checksum)(tile, order)
            if expected and checksum != expected[1]:
                raise StoreError(
                    f"a result was lost with its worker, and cannot be recomputed because "
                    f"{self.description} has changed since it was read; repeat the call, and save "
                    f"results with out= before updating their inputs"
                )
            self.task.metadata.setdefault(CHECKSUMS_KEY, {})[self.tile_id] = order, checksum
        return tile, is_owned

    def __reduce__(self) -> tuple[Any, ...]:
        return _bind_to_current_task, (self.loader, self.tile_id, self.description)


def _bind_to_current_task(loader: TileLoader, tile_id: str, description: str) -> VerifyingLoader:
    """A task unpickles its loaders in its own thread, but may run them in a prefetch thread."""
    verified = VerifyingLoader(loader, tile_id, description)
    with suppress(ValueError):  # not in a task
        worker = get_worker()
        verified.task = worker.state.tasks.get(worker.get_current_task())
    return verified


def _get_chunk_checksum(chunk: Tile, order: str) -> int:
    key = id(chunk), order
    if (checksum := _chunk_checksums.get(key)) is None:
        checksum = _chunk_checksums[key] = _compute_checksum(chunk, order)
        weakref.finalize(chunk, _chunk_checksums.pop, key, None)
    return checksum


def _compute_checksum(tile: Tile, order: str) -> int:
    rows = to_host(tile.T if order == "F" else tile)
    return int(google_crc32c.value(np.ascontiguousarray(rows)))
