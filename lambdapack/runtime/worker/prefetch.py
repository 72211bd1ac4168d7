"""Reads a task's next tiles from their files while its current kernel call computes."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lambdapack.plan import Operation
from lambdapack.runtime.worker.loaders import DependencyValues, TileLoader


@contextmanager
def prefetch_tiles(
    distances: list[int], operations: Sequence[Operation], loaders: dict[int, TileLoader]
) -> Iterator[dict[int, TileLoader]]:
    """Yield `loaders`, wrapped to start the reads of the next `distances[statement]` calls."""
    if not any(distances):
        yield loaders
        return
    first_uses: dict[int, int] = {}
    for index, operation in enumerate(operations):
        for slot in operation.reads:
            if slot in loaders and not list(loaders[slot].get_dependency_keys()):
                first_uses.setdefault(slot, index)
    pending = deque((index, slot, loaders[slot]) for slot, index in first_uses.items())
    started: dict[int, Future] = {}
    with ThreadPoolExecutor(1, "lambdapack-prefetch") as pool:
        yield loaders | {
            slot: _PrefetchingLoader(
                pool, pending, started, slot, index + distances[operations[index].statement]
            )
            for slot, index in first_uses.items()
        }


@dataclass
class _PrefetchingLoader(TileLoader):
    pool: ThreadPoolExecutor
    #: Shared by a task's loaders: the reads to start, as (call index, slot, loader), and by slot.
    pending: deque[tuple[int, int, TileLoader]]
    started: dict[int, Future]
    slot: int
    lookahead_limit: int  # the index of the last call whose tiles may be read meanwhile

    def load(self, dependencies: DependencyValues) -> tuple[Any, bool]:
        while self.pending and self.pending[0][0] <= self.lookahead_limit:
            _, slot, loader = self.pending.popleft()
            self.started[slot] = self.pool.submit(loader.load, {})
        return self.started.pop(self.slot).result()
