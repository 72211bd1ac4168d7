"""A run's cache, on one GPU, of tiles whose primary copy is on the host."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from lambdapack.kernels.tiles import Tile


@dataclass
class CacheEntry:
    tile: Tile
    #: The event at which the tile is complete, if it may not be yet.
    ready: Any = None
    #: Running tasks that read it. Until they end, its memory must not be used again.
    reader_count: int = 0


class TileCache:
    """Holds at most `capacity` bytes. The least recently used tile is evicted first."""

    def __init__(self, capacity: float, task_count: int) -> None:
        #: A worker may have more threads than the plan has memory for.
        self.task_semaphore = threading.Semaphore(task_count)
        self._available_bytes = capacity
        self._entries: dict[Hashable, CacheEntry] = {}
        self._lock = threading.Lock()

    def acquire(self, key: Hashable) -> CacheEntry | None:
        with self._lock:
            if entry := self._entries.pop(key, None):
                self._entries[key] = entry
                entry.reader_count += 1
            return entry

    def release(self, entries: Iterable[CacheEntry]) -> None:
        with self._lock:
            for entry in entries:
                entry.reader_count -= 1

    def try_insert(self, key: Hashable, entry: CacheEntry) -> bool:
        """Insert a tile, if evicting tiles with no readers frees enough memory."""
        with self._lock:
            if key in self._entries:
                return False
            available_bytes, victims = self._available_bytes, []
            for other, old in self._entries.items():
                if available_bytes >= entry.tile.nbytes:
                    break
                if not old.reader_count:
                    available_bytes += old.tile.nbytes
                    victims.append(other)
            if available_bytes < entry.tile.nbytes:
                return False
            for other in victims:
                del self._entries[other]
            self._entries[key], self._available_bytes = entry, available_bytes - entry.tile.nbytes
            return True


_caches: dict[str, TileCache] = {}


def open_cache(run_id: str, capacity: float, task_count: int) -> None:
    _caches[run_id] = TileCache(capacity, task_count)


def close_cache(run_id: str) -> None:
    _caches.pop(run_id, None)


def get_cache(run_id: str) -> TileCache:
    """Return the run's cache. It is empty for a task that Dask repeats after the run."""
    return _caches.get(run_id) or TileCache(0, 1)
