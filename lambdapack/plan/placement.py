"""Assigns partitions to workers so as to minimize tile transfers."""

import functools
import math

from lambdapack.ir import Schedule
from lambdapack.plan.fused_task import PartitionKey


def has_placement(schedule: Schedule, worker_count: int, is_on_disk: bool) -> bool:
    """Return whether the plan assigns tasks to workers. Otherwise Dask does."""
    if schedule.distribution == "auto":
        return worker_count > 2 and not is_on_disk
    return schedule.distribution != "free"


def assign_worker(key: PartitionKey, worker_count: int, schedule: Schedule) -> int:
    """Return a worker index, block-cyclically, so that one grid row and column need each tile."""
    index = [i // schedule.neighbours for i in key[1:]]
    if len(index) < 2:
        return sum(index) % worker_count
    grids = {"rows": (worker_count, 1), "columns": (1, worker_count)}
    rows, cols = grids.get(schedule.distribution) or _choose_grid(worker_count)
    return (index[-2] % rows * cols + index[-1] % cols) % worker_count


@functools.cache
def _choose_grid(worker_count: int) -> tuple[int, int]:
    cols = max(d for d in range(1, math.isqrt(worker_count) + 1) if worker_count % d == 0)
    return worker_count // cols, cols
