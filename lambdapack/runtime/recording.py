"""Task timings, which are always measured, and kept inside a `recording` block."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from lambdapack.analysis import StatementInstance
from lambdapack.plan import FusedTask, Plan
from lambdapack.plan.fused_task import PartitionKey

#: A kernel call, its partition, its worker and thread, and five times as in `TaskTiming`.
CallRecord = tuple[StatementInstance, PartitionKey, str, int, float, float, float, float, float]


@dataclass
class TaskTiming:
    """Where one task's time went, in seconds. `start` and `stop` are on its worker's clock."""

    worker: str = "local"
    thread: int = field(default_factory=threading.get_ident)
    start: float = field(default_factory=time.time)
    stop: float = 0.0
    kernel_seconds: dict[int, float] = field(
        default_factory=partial(defaultdict, float)
    )  # by statement
    load_seconds: float = 0.0  # reading and re-tiling inputs, and reading page files
    copy_seconds: float = 0.0  # owned copies for kernels to overwrite
    write_seconds: float = 0.0  # writing outputs to page files or result arrays

    def to_call_record(self, call: StatementInstance, key: PartitionKey) -> CallRecord:
        """End the timing of one kernel call. A plain tuple is far faster to send."""
        seconds = self.kernel_seconds[call[-1]], self.load_seconds, self.copy_seconds
        return call, key, self.worker, self.thread, self.start, time.time(), *seconds


class Transfer(NamedTuple):
    worker: str
    source: str
    start: float
    stop: float


@dataclass
class RunRecord:
    plan: Plan
    start: float = field(default_factory=time.time)
    stop: float = 0.0
    tasks: dict[int, FusedTask] = field(default_factory=dict)  # by number
    #: By task number. A task whose worker died later has none.
    timings: dict[int, TaskTiming] = field(default_factory=dict)
    #: The messages of a dataflow run, which Dask does not log, on their sources' clocks.
    transfers: list[Transfer] = field(default_factory=list)
    calls: list[CallRecord] = field(default_factory=list)

    def convert_calls(self) -> None:
        """Move each of a dataflow run's `calls` to `tasks` and `timings`."""
        while self.calls:
            call, key, worker, thread, start, stop, seconds, *others = self.calls.pop()
            task = FusedTask(key, len(self.tasks), self.plan.sites[call[-1]].kernel.name)
            loop_values, _, writes, layout = self.plan.dependences.describe_call(call)
            task.operations.append_fields(call[-1], loop_values, (), (), layout)
            task.temporaries = dict(enumerate(writes))
            self.tasks[task.number] = task
            kernel_seconds = defaultdict(float, {call[-1]: seconds})
            self.timings[task.number] = TaskTiming(
                worker, thread, start, stop, kernel_seconds, *others
            )


#: The list of each open `record_runs` block, and whether it needs timings.
_records: ContextVar[tuple[tuple[list[RunRecord], bool], ...]] = ContextVar("records", default=())


@contextmanager
def record_runs(with_timings: bool = True) -> Iterator[list[RunRecord]]:
    """Yield a list, to which each run inside the block adds its record."""
    runs: list[RunRecord] = []
    token = _records.set((*_records.get(), (runs, with_timings)))
    try:
        yield runs
    finally:
        _records.reset(token)


def is_recording() -> bool:
    return bool(_records.get())


def begin_record(plan: Plan) -> RunRecord | None:
    """Return a new record, or None if no timings are needed."""
    if not _records.get():
        return None
    record = RunRecord(plan)
    for runs, _ in _records.get():
        runs.append(record)
    return record if any(with_timings for _, with_timings in _records.get()) else None
