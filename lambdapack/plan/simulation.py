"""Predicts the time of each task, and that of a plan by simulating list scheduling.

The planner passes the job's machine to these functions, and a prediction one with measured rates.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence

from lambdapack.ir.nodes import Priority
from lambdapack.plan.fused_task import FusedTask
from lambdapack.plan.machine import Machine
from lambdapack.plan.tiled_job import TiledJob


def predict_task_overhead(tiled: TiledJob, task: FusedTask, machine: Machine) -> float:
    """Return the seconds of `task` outside its kernels: scheduling, copying and using the store."""
    copy_seconds = task.sum_bytes([*task.temporaries, *task.results]) / machine.copy_rate
    store_seconds = task.store_bytes / machine.store_rate if tiled.is_out_of_core else 0.0
    return machine.task_overhead + copy_seconds + store_seconds


def assign_priorities(
    tasks: Sequence[FusedTask], base: float = 0.0, by: Priority = "critical_path"
) -> None:
    """Set each priority to `base` plus the time from the task's start to the end of `tasks`.

    That time is along the critical path or, with `by="in_order"`, through every later task.
    """
    if by == "in_order":
        for task in reversed(tasks):
            base = task.priority = base + task.seconds
        return
    successor_seconds: dict[int, float] = defaultdict(float)
    for task in reversed(tasks):
        path_seconds = successor_seconds[task.number] + task.seconds
        task.priority = base + path_seconds
        for parent in task.parents:
            successor_seconds[parent] = max(successor_seconds[parent], path_seconds)


def simulate_list_scheduling(
    tasks: Sequence[FusedTask], thread_count: int
) -> Iterator[tuple[float, FusedTask, int]]:
    """Yield each finish time, task and thread. An idle thread takes the top-priority ready task."""
    parent_counts = [len(task.parents) for task in tasks]
    children: dict[int, list[FusedTask]] = defaultdict(list)
    for task in tasks:
        for parent in task.parents:
            children[parent].append(task)
    ready_queue = sorted((-t.priority, t.number) for t in tasks if not parent_counts[t.number])
    now, idle_threads = 0.0, list(range(min(thread_count, len(tasks))))
    running: list[tuple[float, int, int]] = []
    while ready_queue or running:
        if ready_queue and idle_threads:
            _, number = heapq.heappop(ready_queue)
            thread = heapq.heappop(idle_threads)
            heapq.heappush(running, (now + tasks[number].seconds, number, thread))
            continue
        now, number, thread = heapq.heappop(running)
        heapq.heappush(idle_threads, thread)
        yield now, tasks[number], thread
        for child in children[number]:
            parent_counts[child.number] -= 1
            if not parent_counts[child.number]:
                heapq.heappush(ready_queue, (-child.priority, child.number))


def simulate_makespan(tasks: Sequence[FusedTask], thread_count: int) -> float:
    return max((end for end, _, _ in simulate_list_scheduling(tasks, thread_count)), default=0.0)


def predict_seconds(tiled: TiledJob, tasks: Sequence[FusedTask], machine: Machine) -> float:
    """Return the wall time of `tasks`, including the re-tiling of inputs and results."""
    copy_rate = machine.copy_rate * min(machine.total_thread_count, len(tasks) or 1)
    seconds = simulate_makespan(tasks, machine.total_thread_count)
    seconds += _count_retiled_bytes(tiled) / copy_rate
    if not tiled.is_inline or machine.threads == 1:
        return seconds
    copy_seconds = sum(task.sum_bytes(task.results) for task in tasks) / machine.copy_rate
    return copy_seconds + (seconds - copy_seconds) / machine.threaded_speedup


def _count_retiled_bytes(tiled: TiledJob) -> int:
    """Return the bytes copied to join tiles into local results, or input strips into tiles."""
    tilings = tiled.layout.tilings
    gathered = tiled.returned_matrices if tiled.job.is_local else ()
    numbers = [number for number in gathered if any(axis.count > 1 for axis in tilings[number])]
    for number, operand in enumerate(tiled.job.operands):
        is_misaligned = [
            n % x.tile > 0 for x, n in zip(tilings[number], operand.chunks) if n < x.size
        ]
        if operand.kind == "chunks" and is_misaligned == [True]:
            numbers.append(number)
    return tiled.sum_matrix_bytes(numbers)
