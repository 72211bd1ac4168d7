"""Submits a plan's tasks to an executor in a sliding window, and releases their temporaries."""

from __future__ import annotations

import heapq
from collections.abc import Iterator

from lambdapack.plan import FusedTask
from lambdapack.plan.partitions import MIN_TASKS_PER_THREAD
from lambdapack.plan.tiled_job import BATCH_CALLS
from lambdapack.runtime.executors.base import Executor
from lambdapack.runtime.stores.tile_store import TileStore


def run_tasks(
    batches: Iterator[list[FusedTask]], executor: Executor, store: TileStore, thread_count: int
) -> Iterator[FusedTask]:
    """Run the tasks of `batches`, and yield each one when it has finished."""
    # Dask can wait for outputs that it holds, but not for files.
    submits_early = executor.waits_for_dependencies and store.uses_dask_dependencies
    unfinished: dict[int, FusedTask] = {}
    # For each task whose children cannot be submitted yet, those children.
    children: dict[int, list[FusedTask]] = {}
    parent_counts: dict[int, int] = {}
    ready_queue: list[tuple[float, int]] = []
    # A task's temporaries are referenced by itself, by each reader, and once by unplanned readers.
    reference_counts = dict.fromkeys(store.resumed_tasks, 1)
    # Planning holds the GIL, which a local scheduler needs in order to start the first tasks.
    # So the window is opened only when a task has finished.
    window_calls = call_count = running_count = 0
    min_task_count = MIN_TASKS_PER_THREAD * thread_count

    def add_task(task: FusedTask) -> None:
        unfinished[task.number], children[task.number] = task, []
        reference_counts[task.number] = 1 + bool(task.temporaries)
        if parents := task.imports and children.keys() & task.parents:
            parent_counts[task.number] = len(parents)
            for parent in parents:
                children[parent].append(task)
        else:
            heapq.heappush(ready_queue, (-task.priority, task.number))
        for parent in task.temporary_parents if task.imports else ():
            reference_counts[parent] += 1
        for parent in task.released_tasks:
            reference_counts[parent] -= 1

    def unblock_children(task: FusedTask) -> None:
        for child in children.pop(task.number):
            parent_counts[child.number] -= 1
            if not parent_counts[child.number]:
                del parent_counts[child.number]
                heapq.heappush(ready_queue, (-child.priority, child.number))

    while True:
        has_capacity = call_count < window_calls or len(unfinished) < min_task_count
        if batch := next(batches, None) if has_capacity else None:
            for task in batch:
                add_task(task)
                call_count += len(task.operations)
        if not unfinished:
            return
        submissions = []
        while ready_queue and running_count < executor.capacity:
            task = unfinished[heapq.heappop(ready_queue)[1]]
            submissions.append(store.create_submission(task))
            running_count += 1
            if submits_early:
                unblock_children(task)
        if submissions:
            executor.submit_tasks(submissions)
        if batch:
            continue
        for task in executor.wait_for_tasks():
            del unfinished[task.number]
            window_calls = 2 * BATCH_CALLS
            call_count -= len(task.operations)
            running_count -= 1
            if not submits_early:
                unblock_children(task)
            store.finish_task(task.number)
            for number in (task.number, *task.temporary_parents):
                reference_counts[number] -= 1
                if not reference_counts[number]:
                    del reference_counts[number]
                    store.release_temporaries(number)
            yield task
