"""The busy intervals of each thread in a real or simulated run."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lambdapack.report.exports import FORMAT_VERSION


@dataclass(frozen=True, slots=True)
class Interval:
    worker: str
    thread: str
    start: float  # seconds since the beginning
    stop: float
    name: str
    #: Called only for intervals that are drawn or exported.
    details: Callable[[], dict[str, Any]] = dict


def group_by_thread(intervals: Sequence[Interval]) -> dict[tuple[str, str], list[Interval]]:
    """Group `intervals` by worker and thread, in natural order, and sort each group by time."""
    ordered = sorted(
        intervals, key=lambda i: (len(i.worker), i.worker, len(i.thread), i.thread, i.start)
    )
    groups = itertools.groupby(ordered, lambda interval: (interval.worker, interval.thread))
    return {key: list(items) for key, items in groups}


def downsample_intervals(intervals: Sequence[Interval], limit: int) -> list[Interval]:
    """Merge adjacent intervals until about `limit` remain. Each is named after its longest part."""
    size = -(-len(intervals) // limit)
    by_thread = group_by_thread(intervals).values()
    batches = (batch for items in by_thread for batch in itertools.batched(items, size))
    return [_merge_intervals(batch) for batch in batches]


def _merge_intervals(intervals: Sequence[Interval]) -> Interval:
    if len(intervals) == 1:
        return intervals[0]
    details = {"joins": len(intervals), "busy seconds": sum(i.stop - i.start for i in intervals)}
    longest = max(intervals, key=lambda interval: interval.stop - interval.start)
    return replace(
        longest, start=intervals[0].start, stop=intervals[-1].stop, details=lambda: details
    )


def export_chrome_trace(intervals: Sequence[Interval]) -> str:
    """Return Chrome's Trace Event Format, with a process for each worker. Times are in µs."""
    events: list[dict[str, Any]] = []
    processes: dict[str, int] = {}
    for thread, ((worker, thread_name), items) in enumerate(group_by_thread(intervals).items(), 1):
        ids = {"pid": processes.setdefault(worker, len(processes) + 1), "tid": thread}
        for kind, name in ("process_name", worker), ("thread_name", thread_name):
            events.append({"ph": "M", "name": kind, "args": {"name": name}, **ids})
        for interval in items:
            times = {"ts": interval.start * 1e6, "dur": (interval.stop - interval.start) * 1e6}
            events.append(
                {"ph": "X", "name": interval.name, "args": interval.details(), **times, **ids}
            )
    metadata = {"format": "lambdapack-trace", "version": FORMAT_VERSION}
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms", "otherData": metadata})
