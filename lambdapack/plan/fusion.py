"""Fuses the kernel calls of each partition into tasks, by simulating list scheduling.

An idle thread takes the partition of highest priority, with every call whose inputs exist by then.
So a chain is split only where waiting for it would leave a thread idle. A task reads only from
tasks created before it, so the task graph is acyclic for any choice of partitions.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from lambdapack.analysis import END, START, Page, StatementInstance, Version
from lambdapack.errors import StoreError
from lambdapack.plan.fused_task import FusedTask, PartitionKey
from lambdapack.plan.job import CompletedWork
from lambdapack.plan.partitions import create_partitions, get_call_priority
from lambdapack.plan.simulation import assign_priorities
from lambdapack.plan.task_builder import LiveValue, LiveValueTable, TaskBuilder
from lambdapack.plan.tiled_job import BATCH_CALLS, TiledJob


def fuse_in_batches(
    tiled: TiledJob, task_bytes: float, progress: CompletedWork
) -> Iterator[list[FusedTask]]:
    """Yield batches of tasks of at most `task_bytes` each. Earlier batches get higher priority."""
    tasks, base_priority = _TaskFuser(tiled, task_bytes, progress).iter_tasks(), 0.0
    # Batches of a large plan start small, so that its first kernel starts soon.
    max_calls = BATCH_CALLS / 8 if tiled.call_count > BATCH_CALLS else math.inf
    while batch := _take_batch(tasks, max_calls):
        base_priority -= sum(task.seconds for task in batch)
        assign_priorities(batch, base_priority, tiled.program.schedule.priority)
        yield batch
        max_calls = min(2 * max_calls, BATCH_CALLS)


def _take_batch(tasks: Iterator[FusedTask], max_calls: float) -> list[FusedTask]:
    batch, call_count = [], 0
    while call_count < max_calls and (task := next(tasks, None)):
        batch.append(task)
        call_count += len(task.operations)
    return batch


@dataclass(slots=True)
class _PartitionCursor:
    """The kernel calls of a partition that are in no task yet."""

    key: PartitionKey
    calls: Iterator[StatementInstance]
    call: StatementInstance | None
    deadline: StatementInstance = START


class _TaskFuser:
    def __init__(self, tiled: TiledJob, task_bytes: float, progress: CompletedWork) -> None:
        self._tiled, self._task_bytes, self._completed = tiled, task_bytes, progress.calls
        self._partitions = create_partitions(tiled, task_bytes)
        self._lookahead = tiled.program.schedule.lookahead
        # Memory is reserved for the next kernel call and for those whose tiles are prefetched.
        prefetch_count = max((site.prefetch for site in tiled.sites), default=0)
        self._budget_bytes = task_bytes - tiled.call_bytes * (1 + prefetch_count)
        self._live = LiveValueTable(tiled, progress)
        self._waiting: dict[Version, list[_PartitionCursor]] = defaultdict(list)
        self._ready_queue: list[tuple[tuple, PartitionKey, _PartitionCursor]] = []
        self._task_count = 0

    def iter_tasks(self) -> Iterator[FusedTask]:
        """Yield tasks in topological order, holding only the live values."""
        for key in self._partitions.keys:
            calls = self._partitions.iter_calls(key)
            calls = (c for c in calls if c not in self._completed) if self._completed else calls
            self._enqueue_cursor(_PartitionCursor(key, calls, next(calls, None)))
        thread_count, now = self._tiled.machine.total_thread_count, 0.0
        # Extra simulated threads leave ready tasks for when real times differ from predicted ones.
        thread_count += (thread_count > 1) * (1 + thread_count // 4)
        running: list[tuple[float, int, dict[int, LiveValue]]] = []
        while self._ready_queue or running:
            if self._ready_queue and len(running) < thread_count:
                if builder := self._fuse_calls(heapq.heappop(self._ready_queue)[-1]):
                    task = builder.finalize_task()
                    self._task_count += 1
                    self._live.running_tasks.add(task.number)
                    heapq.heappush(running, (now + task.seconds, task.number, builder.outputs))
                    yield task
            else:
                now, number, outputs = heapq.heappop(running)
                self._live.running_tasks.remove(number)
                for value in outputs.values():
                    for cursor in self._waiting.pop((value.page, value.writer), ()):
                        self._enqueue_cursor(cursor)
        if self._waiting:
            raise StoreError("the checkpoint has lost files that the job needs: delete it")
        yield from self._iter_copy_tasks()

    def _enqueue_cursor(self, cursor: _PartitionCursor) -> None:
        if cursor.call is not None:
            if cursor.deadline < cursor.call:
                cursor.deadline = self._partitions.find_deadline(cursor.key, cursor.call)
            priority = get_call_priority(cursor.call, cursor.deadline, self._lookahead)
            heapq.heappush(self._ready_queue, (priority, cursor.key, cursor))

    def _fuse_calls(self, cursor: _PartitionCursor) -> TaskBuilder | None:
        """Start a task with the partition's next kernel calls, as far as their inputs exist."""
        task = FusedTask(cursor.key, self._task_count)
        builder = TaskBuilder(self._tiled, self._live, task, self._budget_bytes)
        lookahead_limit = self._get_lookahead_limit(cursor.call)
        while (call := cursor.call) is not None:
            if missing := builder.add_call(call):
                self._waiting[missing].append(cursor)
                break
            cursor.call = next(cursor.calls, None)
            if not builder.reserve_next_call() or (cursor.call or START) >= lookahead_limit:
                self._enqueue_cursor(cursor)
                break
        return builder if task.operations else None

    def _get_lookahead_limit(self, first: StatementInstance | None) -> StatementInstance:
        """Return the exclusive end of a task that starts with the kernel call `first`."""
        if self._lookahead is None or first is None or len(first) == 1 or self._tiled.is_one_task:
            return END
        return first[0], first[1] + self._lookahead + 1

    def _iter_copy_tasks(self) -> Iterator[FusedTask]:
        """Yield tasks without kernel calls, for the returned tiles that are never written."""
        tiled, task = self._tiled, FusedTask((0,), self._task_count)
        for page in self._find_unwritten_results():
            size = math.prod(tiled.layout.get_tile_shape(page)) * tiled.costs.itemsize
            slot = task.add_slot(size)
            task.initial_pages[slot] = task.results[slot] = page
            task.seconds += size / tiled.machine.copy_rate
            if size * (slot + 2) > self._task_bytes or task.seconds >= tiled.machine.task_seconds:
                yield task
                task = FusedTask((0,), task.number + 1)
        if task.results:
            yield task

    def _find_unwritten_results(self) -> Iterator[Page]:
        """Yield those of inputs and those returned singly. Other zero tiles are never created."""
        tiled = self._tiled
        pages = set(filter(None, tiled.result_pages))
        for number in tiled.returned_matrices.intersection(range(len(tiled.job.operands))):
            rows, cols = tiled.layout.tilings[number]
            pages.update((number, i, j) for i in range(rows.count) for j in range(cols.count))
        return (
            page for page in sorted(pages) if tiled.dependences.find_last_write(page, END) is START
        )
