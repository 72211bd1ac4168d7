"""The network traffic of a plan: task by task, or by sampling if the plan is too large."""

from __future__ import annotations

import functools
import math
import random
import statistics
from collections.abc import Iterator, Sequence

from lambdapack.analysis import START, Dependences, StatementInstance
from lambdapack.analysis.domain import normalize_scope
from lambdapack.ir import Expr, Guard, ProgramIR
from lambdapack.plan import FusedTask, Plan, StorageTier
from lambdapack.plan.partitions import get_key_template
from lambdapack.plan.placement import assign_worker

SAMPLE_COUNT = 600
#: The workers that need a tile are found from at most this many of its readers.
MAX_READERS = 1000


def get_partition_worker(plan: Plan, partition_key: tuple[int, ...]) -> int:
    """Return the worker of a partition. Input tiles are assumed to have the same distribution."""
    worker_count, schedule = plan.machine.workers, plan.program.schedule
    if plan.is_dataflow and schedule.distribution == "auto":
        # A balanced placement has the traffic of a nearly square grid, for any `worker_count`.
        group_count = round(math.sqrt(worker_count))
        worker_count = group_count * round(worker_count / group_count)
    return assign_worker(partition_key, worker_count, schedule)


def iter_transfers(plan: Plan, tasks: Sequence[FusedTask]) -> Iterator[list[int]]:
    """Yield, for each task, the size of each message that its worker must receive first."""
    operands = plan.job.operands
    received: set[tuple] = set()
    uses_network = plan.machine.cluster and not plan.is_inline and plan.tier is not StorageTier.DISK
    for task in tasks:
        worker = get_partition_worker(plan, task.partition_key)
        sizes: dict[tuple, int] = {}
        for number, is_result in {(i.task_number, i.is_result) for i in task.imports.values()}:
            parent = tasks[number]
            if get_partition_worker(plan, parent.partition_key) != worker:
                slots = parent.results if is_result else parent.temporaries | parent.results
                sizes[worker, number, is_result] = parent.sum_bytes(slots)
        for slot, page in task.initial_pages.items():
            kind = operands[page[0]].kind if page[0] < len(operands) else None
            if kind == "local" or (kind == "chunks" and get_partition_worker(plan, page) != worker):
                sizes[worker, page] = task.slot_bytes[slot]
        yield [size for key, size in sizes.items() if uses_network and key not in received]
        received.update(sizes)


def estimate_network_bytes(plan: Plan, read_bytes: Sequence[float]) -> float:
    """Estimate the bytes transferred, given the total `read_bytes` of each statement.

    A version is sent once to each other worker that reads it, and its readers share that cost.
    """
    rng, total, network_bytes = random.Random(0), sum(read_bytes), 0.0
    for number, byte_count in enumerate(read_bytes):
        sample_count = 1 + round(SAMPLE_COUNT * byte_count / total) if byte_count else 0
        calls = [_sample_call(plan.dependences, number, rng) for _ in range(sample_count)]
        samples = [(_sample_transfer_ratio(plan, call, rng), w) for w, call in calls if call]
        if samples:
            network_bytes += byte_count * statistics.fmean(*zip(*samples))
    return network_bytes


def _sample_call(
    dependences: Dependences, number: int, rng: random.Random
) -> tuple[int, StatementInstance | None]:
    """Sample a call loop by loop. Return its inverse probability and the call, or None."""
    environment, indices, weight = dict(dependences.environment), {}, 1
    for level in dependences.program.statements[number].scope:
        if isinstance(level, Guard):
            if not level.condition.evaluate(environment):
                return 0, None
            continue
        values = level.evaluate_range(environment)
        if not values:
            return 0, None
        environment[level.variable.code] = indices[level.variable.label] = rng.choice(values)
        weight *= len(values)
    return weight, dependences.find_call(number, indices)


def _sample_transfer_ratio(plan: Plan, call: StatementInstance, rng: random.Random) -> float:
    """Return the number of transfers per read for a random argument of `call`."""
    dependences = plan.dependences
    page = rng.choice(dependences.describe_call(call)[1] or [()])
    if not page:
        return 0.0
    writer = dependences.find_last_write(page, call)
    if writer is START and page[0] >= len(plan.job.operands):
        return 0.0  # zero tiles are created on the worker that reads them
    readers = dependences.find_readers(page, writer)
    owner = get_partition_worker(plan, page) if writer is START else _get_call_worker(plan, writer)
    if writer is START and plan.is_dataflow and plan.job.operands[page[0]].kind != "files":
        owner = -1  # As in `DataflowModel`, no reader has the input tile at first.
    chosen = rng.sample(readers, min(len(readers), MAX_READERS))
    return len({_get_call_worker(plan, reader) for reader in chosen} - {owner}) / len(readers)


def _get_call_worker(plan: Plan, call: StatementInstance) -> int:
    counters, partition_key = _get_partition_template(plan.program, call[-1])
    environment = plan.dependences.environment | dict(zip(counters, call[1::2]))
    return get_partition_worker(plan, tuple(e.evaluate(environment) for e in partition_key))


@functools.lru_cache(maxsize=256)
def _get_partition_template(program: ProgramIR, number: int) -> tuple[list[str], list[Expr]]:
    variables = normalize_scope(program.statements[number].loops).variables
    partition_key = [e.substitute(variables) for e in get_key_template(program, number)]
    return [counter.code for counter in variables], partition_key
