"""`lp.trace()`: records where real runs spend their time."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from lambdapack.plan import FusedTask, Plan
from lambdapack.report import exports, graph_drawing, page, svg
from lambdapack.report.formatting import (
    SummaryFields,
    format_count,
    format_duration,
    format_html,
    format_quantity,
    format_summary,
)
from lambdapack.report.rates import Rates
from lambdapack.report.scaling import GraphMetrics
from lambdapack.report.timeline import Interval, export_chrome_trace, group_by_thread
from lambdapack.report.transfers import ClusterLog
from lambdapack.runtime.execution_context import get_current_client
from lambdapack.runtime.recording import RunRecord, TaskTiming, record_runs

TRANSFER = "(transfer)"


@dataclass
class KernelTotal:
    calls: int = 0
    seconds: float = 0.0
    flops: float = 0.0  # zero unless the kernel declares them

    @property
    def gflops(self) -> float:
        """The rate on one thread."""
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0


class Trace:
    """Records every run inside a `with` block. It can be read inside the block or after it."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._records: list[RunRecord] = []
        self._log: ClusterLog | None = None

    def __enter__(self) -> Trace:
        self._records = self._stack.enter_context(record_runs())
        client = get_current_client()
        self._log = self._stack.enter_context(ClusterLog(client)) if client else None
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def seconds(self) -> float:
        """The time from the start of the first run to the end of the last."""
        return max(run.stop for run in self._runs) - self._runs[0].start if self._runs else 0.0

    @property
    def kernels(self) -> dict[str, KernelTotal]:
        """The totals by kernel name, in descending order of time."""
        totals: dict[str, KernelTotal] = defaultdict(KernelTotal)
        for plan, task, timing in self._iter_tasks():
            for number, calls in Counter(o.statement for o in task.operations).items():
                kernel = plan.sites[number].kernel
                total = totals[kernel.name]
                total.calls += calls
                total.seconds += timing.kernel_seconds[number]
                total.flops += calls * _compute_mean_flops(plan)[number] if kernel.flops else 0.0
        return dict(sorted(totals.items(), key=lambda item: -item[1].seconds))

    @property
    def split(self) -> dict[str, float]:
        """The total seconds of all threads, by activity.

        "copy" includes reading inputs and the store, and "overhead" is the rest of a task's time.
        "transfer" is time with no task while the thread's worker receives tiles.
        """
        split: dict[str, float] = dict.fromkeys(("compute", "copy", "overhead", "transfer"), 0.0)
        available = self.seconds * self._thread_count
        for plan, _, timing in self._iter_tasks():
            compute, copy = (
                sum(timing.kernel_seconds.values()),
                timing.copy_seconds + timing.load_seconds + timing.write_seconds,
            )
            # A plan of one task uses multithreaded BLAS.
            split["compute"] += compute * (plan.machine.threads if plan.is_inline else 1)
            split["copy"] += copy
            split["overhead"] += max(0.0, timing.stop - timing.start - compute - copy)
        by_thread = group_by_thread(self._list_intervals())
        for (worker, thread), tasks in by_thread.items():
            if thread != TRANSFER:
                transfers = by_thread.get((worker, TRANSFER), [])
                split["transfer"] += _measure_union(tasks + transfers) - _measure_union(tasks)
        return split | {"idle": max(0.0, available - sum(split.values()))}

    @property
    def rates(self) -> Rates:
        """Each kernel's rate in this trace, for `program.plan(..., rates=)`."""
        return Rates(kernels={name: k.gflops for name, k in self.kernels.items() if k.gflops})

    def save(self, path: exports.FilePath) -> None:
        """Write a page (.html), or Chrome's trace format (.json), which Perfetto opens."""
        file = exports.validate_output_path(path, (".html", ".json"))
        is_json = file.suffix.lower() == ".json"
        text = export_chrome_trace(self._list_intervals()) if is_json else self._render_page()
        file.write_text(text, encoding="utf-8")

    def __repr__(self) -> str:
        return format_summary(self._title, self._summarize())

    def _repr_html_(self) -> str:
        return format_html(repr(self))

    @property
    def _runs(self) -> list[RunRecord]:
        for run in self._records:
            run.convert_calls()
        return [run for run in self._records if run.tasks]

    @property
    def _thread_count(self) -> int:
        return max((run.plan.machine.total_thread_count for run in self._runs), default=0)

    @property
    def _title(self) -> str:
        names = Counter(run.plan.program.name for run in self._runs)
        runs = ", ".join(name + f" ×{count}" * (count > 1) for name, count in names.items())
        return f"trace of {runs or 'no runs'}"

    def _iter_tasks(self) -> Iterator[tuple[Plan, FusedTask, TaskTiming]]:
        for run in self._runs:
            for number in sorted(run.tasks.keys() & run.timings.keys()):
                yield run.plan, run.tasks[number], run.timings[number]

    def _list_intervals(self) -> list[Interval]:
        if not self._runs:
            return []
        origin, intervals = self._runs[0].start, []
        offsets, transfers = self._log.read_transfers() if self._log else ({}, [])
        threads: dict[str, dict[int, int]] = defaultdict(dict)
        for plan, task, timing in self._iter_tasks():
            thread_numbers = threads[timing.worker]
            thread = f"thread {thread_numbers.setdefault(timing.thread, len(thread_numbers))}"
            shift = offsets.get(timing.worker, 0.0) - origin
            start, stop = timing.start + shift, timing.stop + shift
            details = functools.partial(_describe_timing, plan, task, timing)
            intervals.append(Interval(timing.worker, thread, start, stop, task.name, details))
        transfers = transfers + [
            x._replace(start=x.start + shift, stop=x.stop + shift)
            for run in self._runs
            for x in run.transfers
            for shift in [offsets.get(x.source, 0.0)]
        ]
        for worker, source, start, stop in transfers:
            start, stop = max(start - origin, 0.0), min(stop - origin, self.seconds)
            if start < stop:
                details = functools.partial(dict, {"from": source})
                intervals.append(Interval(worker, TRANSFER, start, stop, TRANSFER, details))
        return intervals

    def _summarize(self) -> SummaryFields:
        if not self._runs:
            return {}
        kernels, split = self.kernels, self.split
        total = sum(split.values()) or 1.0
        counts = Counter[str]()
        for run in self._runs:
            counts["kernel call" if run.plan.is_dataflow else "task"] += len(run.tasks)
        tasks = " and ".join(format_count(count, noun) for noun, count in counts.items())
        threads = format_count(self._thread_count, "thread")
        flops = sum(kernel.flops for kernel in kernels.values())
        rate = format_quantity(flops / (self.seconds or 1), "FLOP/s")
        lines = (
            f"{name}: {format_duration(k.seconds)} in {format_count(k.calls, 'call')}"
            + f", {k.gflops:.3g} GFLOP/s" * bool(k.flops)
            for name, k in kernels.items()
        )
        return {
            "time": f"{format_duration(self.seconds)}: {tasks} on {threads}, {rate}",
            **{name: f"{seconds / total:.1%}" for name, seconds in split.items()},
            "kernels": "\n".join(lines),
        }

    def _render_page(self) -> str:
        intervals, runs = self._list_intervals(), self._runs
        names = [site.kernel.name for run in runs for site in run.plan.sites]
        colours = svg.assign_colours(names + [interval.name for interval in intervals])
        colours[TRANSFER] = svg.EDGE_COLOUR
        tabs = [page.build_timeline_tab("Timeline", intervals)]
        if longest := max(runs, key=lambda run: run.stop - run.start, default=None):
            # A failed run may not have recorded all of its tasks.
            numbers, plan = range(len(longest.tasks)), longest.plan
            if longest.tasks.keys() == set(numbers) and not plan.is_dataflow:
                tasks = [longest.tasks[number] for number in numbers]
                tabs += page.build_task_tabs(f"Dask tasks of {plan.program.name}", plan, tasks)
        return page.render_page(self._title, self._summarize(), colours, tabs)


def trace() -> Trace:
    """Record the runs inside a `with` block, on threads or on a cluster."""
    return Trace()


@functools.lru_cache(maxsize=8)
def _compute_mean_flops(plan: Plan) -> list[float]:
    """Return the mean flops of a call of each statement."""
    metrics = GraphMetrics(plan.dependences, plan.machine)
    return [total / (count or 1) for total, count in zip(metrics.flops, metrics.counts)]


def _describe_timing(plan: Plan, task: FusedTask, timing: TaskTiming) -> dict[str, Any]:
    seconds = {"compute": sum(timing.kernel_seconds.values()), "copy": timing.copy_seconds}
    seconds |= {"load": timing.load_seconds, "deliver": timing.write_seconds}
    milliseconds = {name: round(1e3 * value, 3) for name, value in seconds.items()}
    details = {"milliseconds": milliseconds, **graph_drawing.describe_task(plan, task)}
    if plan.is_dataflow:
        del details["flops"]  # Only fusion counts those of each call.
    return details


def _measure_union(intervals: list[Interval]) -> float:
    """Return the length of the union of `intervals`."""
    total, covered_until = 0.0, -math.inf
    for start, stop in sorted((interval.start, interval.stop) for interval in intervals):
        total += max(0.0, stop - max(start, covered_until))
        covered_until = max(covered_until, stop)
    return total
