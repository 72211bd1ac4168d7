"""The versions that one rank holds or awaits, each of which is freed after its last use."""

from __future__ import annotations

from typing import Any

from dask.sizeof import sizeof

from lambdapack.analysis import START, Version
from lambdapack.runtime.dataflow.job import RankSpec, SharedJob
from lambdapack.runtime.dataflow.recovery import Epoch
from lambdapack.runtime.worker.loaders import DependencyValues, TileLoader, ZerosLoader

#: A rank that waits for a value, after the priority of its call that reads it. The lowest is first.
Subscriber = tuple[tuple, int]


class Value(TileLoader):
    """One version on one rank."""

    __slots__ = (
        "byte_count",
        "data",
        "is_exported",
        "is_owned",
        "is_requested",
        "is_result",
        "loaded_bytes",
        "loader",
        "local_read_count",
        "source",
        "subscribers",
        "unserved_ranks",
        "version",
        "waiters",
    )

    def __init__(self, version: Version, source: int, is_result: bool) -> None:
        self.version, self.source, self.is_result = version, source, is_result
        self.data: Any = None
        #: For an initial tile that this rank can load as often as it is needed.
        self.loader: TileLoader | None = None
        #: The memory of `data` if `loader` has allocated it, and it is kept for later readers.
        self.loaded_bytes = 0
        self.byte_count = self.local_read_count = 0
        #: Whether nothing else refers to its memory, and whether other ranks read it from here.
        self.is_owned = self.is_exported = self.is_requested = False
        self.unserved_ranks: set[int] = set()
        self.subscribers: list[Subscriber] = []
        #: The local calls that wait for it, once for each argument.
        self.waiters: list[Any] = []

    @property
    def is_available(self) -> bool:
        return self.data is not None or self.loader is not None

    def load(self, dependencies: DependencyValues) -> tuple[Any, bool]:
        if (data := self.data) is not None:
            return data, self.is_owned
        assert self.loader
        data, is_owned = self.loader.load(dependencies)
        if self.local_read_count > 1 or self.is_result:
            self.data, self.loaded_bytes, is_owned = data, data.nbytes if is_owned else 0, False
        return data, is_owned


class ValueTable:
    """Not thread-safe: the engine's lock guards it."""

    def __init__(
        self,
        job: SharedJob,
        epoch: Epoch,
        spec: RankSpec,
        held: dict[Version, Any],
    ) -> None:
        """`held` has the values that the rank kept from its last epoch."""
        self._job, self._epoch, self._rank, self._loaders = job, epoch, spec.rank, spec.loaders
        self._values: dict[Version, Value] = {}
        #: Values that other ranks have read, oldest first. They are kept while memory allows, so
        #: that the work of a lost rank can be repeated without repeating that of the others.
        self._log: dict[Version, Value] = {}
        self.live_bytes = self._log_bytes = 0
        self._limit_bytes = job.value_limit_bytes
        for version, data in held.items():
            if spec.rank in epoch.holders.get(version, ()):
                value = self.get_value(version)
                value.is_exported = True
                self.store_data(value, data, is_owned=False)
                self.release_if_unused(value)

    @property
    def is_full(self) -> bool:
        return self.live_bytes > self._limit_bytes

    def set_limit(self, byte_count: float) -> None:
        self._limit_bytes = byte_count
        self._trim_log()

    def take_held(self) -> dict[Version, Any]:
        """Return the written versions, and free the rest, which pending calls hold in cycles."""
        values = self._log | self._values
        held = {v: x.data for v, x in values.items() if x.data is not None and v[1] != START}
        for value in values.values():
            value.data = None
        return held

    def get_value(self, version: Version) -> Value:
        """Return the record of `version`, which on its first use counts the pending readers."""
        if value := self._values.get(version):
            return value
        job, epoch, rank = self._job, self._epoch, self._rank
        page, writer = version
        get_key = job.partitions.get_key
        readers = job.versions.find_readers(page, writer)
        if epoch.cursors:
            readers = [call for call in readers if epoch.is_pending(call, get_key(call))]
        reader_ranks = [epoch.owners[get_key(call)] for call in readers]
        holders = epoch.holders.get(version, ())
        if writer == START:
            source = job.homes.get(page, rank)
        else:
            source = holders[0] if holders else epoch.owners[get_key(writer)]
        result_rank = job.results.get(version)
        value = self._values[version] = Value(version, source, result_rank == rank)
        value.local_read_count = reader_ranks.count(rank)
        if source == rank and writer == START:
            layout = job.layout
            value.loader = self._loaders.get(page) or ZerosLoader(
                layout.get_tile_shape(page), layout.dtypes[page[0]]
            )
        elif source == rank:
            value.unserved_ranks = {*reader_ranks, rank if result_rank is None else result_rank}
            value.unserved_ranks.difference_update([rank], holders)
            value.is_exported = bool(value.unserved_ranks)
        return value

    def reserve_input(self, value: Value) -> None:
        """Count an input tile from when it is requested, since it will then arrive at once."""
        self._set_bytes(value, self._job.layout.get_tile_bytes(value.version[0]))

    def store_data(self, value: Value, data: Any, is_owned: bool) -> None:
        value.data = data
        # A kernel may return a view of an argument, so only a value's sole reader may overwrite it.
        is_shared = value.local_read_count != 1 or value.is_exported or value.is_result
        value.is_owned = is_owned and not is_shared
        self._set_bytes(value, getattr(data, "nbytes", None) or sizeof(data))

    def release_if_unused(self, value: Value) -> None:
        is_needed = value.local_read_count or value.unserved_ranks or value.is_result
        if value.loader:  # Its record stays, since other ranks may still request it.
            if not is_needed:
                value.data, value.loaded_bytes = None, 0
            self._set_bytes(value, value.loaded_bytes)
        if is_needed or value.loader:
            return
        del self._values[value.version]
        self.live_bytes -= value.byte_count
        if value.is_exported:
            self._log[value.version] = value
            self._log_bytes += value.byte_count
            self._trim_log()

    def _set_bytes(self, value: Value, byte_count: int) -> None:
        self.live_bytes += byte_count - value.byte_count
        value.byte_count = byte_count
        self._trim_log()

    def _trim_log(self) -> None:
        while self._log and self.live_bytes + self._log_bytes > self._limit_bytes:
            self._log_bytes -= self._log.pop(next(iter(self._log))).byte_count
