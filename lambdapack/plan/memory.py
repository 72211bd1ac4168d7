"""The peak memory of a plan, and the memory budget of a worker."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from lambdapack.plan.fused_task import FusedTask
from lambdapack.plan.job import InputSpec
from lambdapack.plan.machine import Machine
from lambdapack.plan.simulation import simulate_list_scheduling
from lambdapack.plan.tiled_job import TiledJob

#: Dask pauses a worker at 80% of its limit, which includes the baseline of Python and libraries.
WORKER_MEMORY_FRACTION, WORKER_BASELINE_BYTES = 0.75, 150 * 2**20
#: The fraction of the system's memory that a job may use without a cluster or a setting.
SYSTEM_MEMORY_FRACTION = 0.7
#: Every system is assumed to have this much, so that small jobs need not import distributed.
MIN_SYSTEM_BYTES = 2**29
#: The margin on estimates that ignore the order in which tasks run.
PEAK_SAFETY_FACTOR = 2
#: Earlier results reduce a budget in steps of this fraction, so that few plans differ by them.
HELD_STEP_FRACTION = 1 / 32
#: A routine that accumulates results leaves this fraction of its budget free. Later programs on
#: disk use half of it for tiles, and the rest covers their kernels' workspace.
MIN_FREE_FRACTION = 1 / 4


def get_memory_budget(machine: Machine, required_bytes: float) -> float:
    """Return one worker's tile memory budget, or infinity if `required_bytes` certainly fit."""
    total_bytes = _get_total_budget(machine, required_bytes + machine.held_bytes)
    if not machine.held_bytes:
        return total_bytes
    return (1 - MIN_FREE_FRACTION) * total_bytes - machine.held_bytes


def get_out_of_core_budget(machine: Machine) -> float:
    """Return the memory budget of one worker's running tasks, if other tiles are on disk."""
    free_bytes = get_memory_budget(machine, math.inf) - machine.held_input_bytes
    return max(free_bytes, MIN_FREE_FRACTION / 2 * _get_total_budget(machine, math.inf))


def reserve_memory(machine: Machine, held_bytes: int, held_input_bytes: int) -> Machine:
    """Return `machine` with these fields rounded, to 0 if they are negligible."""
    sizes = held_bytes, held_input_bytes
    step = HELD_STEP_FRACTION * _get_total_budget(machine, sum(sizes) / HELD_STEP_FRACTION)
    if not 0 < step < math.inf:
        return machine
    held_bytes, held_input_bytes = (int(math.ceil(size / step - 0.25) * step) for size in sizes)
    return replace(machine, held_bytes=held_bytes, held_input_bytes=held_input_bytes)


def _get_total_budget(machine: Machine, required_bytes: float) -> float:
    if machine.memory is not None:
        worker_bytes = WORKER_MEMORY_FRACTION * machine.memory - WORKER_BASELINE_BYTES
        return worker_bytes if machine.cluster else machine.memory
    if machine.cluster or required_bytes <= MIN_SYSTEM_BYTES:
        return math.inf
    from distributed.system import MEMORY_LIMIT

    return SYSTEM_MEMORY_FRACTION * MEMORY_LIMIT


def fits_copies(operand: InputSpec, copy_count: float, machine: Machine) -> bool:
    """Return whether one worker can hold `copy_count` copies of `operand`."""
    required_bytes = copy_count * operand.nbytes
    # A routine leaves this part free, so that it need not split a small subproblem further.
    free_bytes = MIN_FREE_FRACTION * _get_total_budget(machine, required_bytes)
    return required_bytes <= max(free_bytes, get_memory_budget(machine, required_bytes))


def get_required_limit(machine: Machine, tile_bytes: float) -> int:
    """Return the lowest memory limit whose budget is at least `tile_bytes`."""
    worker_bytes = (tile_bytes + WORKER_BASELINE_BYTES) / WORKER_MEMORY_FRACTION
    return math.ceil(worker_bytes if machine.cluster else tile_bytes)


def compute_task_peak_bytes(task: FusedTask, include_imports: bool = True) -> int:
    """Return the peak memory of `task`, which frees each value after its last use."""
    sizes = [
        s if include_imports or i not in task.imports else 0 for i, s in enumerate(task.slot_bytes)
    ]
    use_counts = list(task.use_counts)
    for slot in (*task.temporaries, *task.results):
        use_counts[slot] += 1
    loaded: set[int] = set()
    live_bytes = peak_bytes = 0
    for operation in task.operations:
        slots = {*operation.reads, *operation.writes}
        live_bytes += sum(sizes[slot] for slot in slots - loaded)
        loaded |= slots
        peak_bytes = max(peak_bytes, live_bytes)
        for slot in operation.reads:
            use_counts[slot] -= 1
        live_bytes -= sum(sizes[slot] for slot in slots if not use_counts[slot])
    return peak_bytes if task.operations else sum(sizes)


def compute_upper_bound_bytes(tiled: TiledJob) -> float:
    """Return the bytes per worker if all matrices and all pages were live at once."""
    written_bytes, page_bytes = Counter[int](), 0.0
    for statement, count, sample in zip(tiled.program.statements, tiled.call_counts, tiled.samples):
        targets = [target.matrix for target in statement.targets]
        sized = {matrix.number for matrix in targets if matrix.axes and not matrix.leading}
        written_bytes.update(dict.fromkeys(sized, count * sample.written_bytes))
        if any(matrix.number not in sized for matrix in targets):
            page_bytes += count * sample.written_bytes
    # A block-sparse program writes only a few of a matrix's tiles.
    matrix_bytes = sum(
        min(tiled.layout.get_matrix_bytes(n), math.inf if n in tiled.returned_matrices else size)
        for n, size in written_bytes.items()
    )
    return _get_worker_bytes(tiled, matrix_bytes + page_bytes, tiled.call_bytes)


def simulate_peak_bytes(tiled: TiledJob, tasks: Sequence[FusedTask]) -> float:
    """Return the peak bytes per worker when `tasks` run in order of priority."""
    reader_counts = Counter(parent for task in tasks for parent in task.temporary_parents)
    live_bytes = peak_bytes = 0
    for _, task, _ in simulate_list_scheduling(tasks, tiled.machine.total_thread_count):
        live_bytes += task.sum_bytes([*task.temporaries, *task.results])
        peak_bytes = max(peak_bytes, live_bytes)
        for parent in task.temporary_parents:
            reader_counts[parent] -= 1
            if not reader_counts[parent]:
                live_bytes -= tasks[parent].sum_bytes(tasks[parent].temporaries)
    task_peaks = (compute_task_peak_bytes(task, include_imports=False) for task in tasks)
    return _get_worker_bytes(tiled, peak_bytes, max(task_peaks, default=0))


def estimate_batched_peak_bytes(tiled: TiledJob, tasks: Iterable[FusedTask]) -> float:
    """Return the peak bytes per worker from one pass over `tasks`, which are too many to hold."""
    temporary_bytes: dict[int, int] = {}
    live_bytes = peak_bytes = task_peak = 0
    for task in tasks:
        if size := task.sum_bytes(task.temporaries):
            temporary_bytes[task.number] = size
        live_bytes += size + task.sum_bytes(task.results)
        live_bytes -= sum(temporary_bytes.pop(number, 0) for number in task.released_tasks)
        peak_bytes = max(peak_bytes, live_bytes)
        task_peak = max(task_peak, compute_task_peak_bytes(task, include_imports=False))
    return _get_worker_bytes(tiled, PEAK_SAFETY_FACTOR * peak_bytes, task_peak)


def get_worker_fraction(tiled: TiledJob) -> float:
    """Return one worker's fraction of all tiles, each replicated along a grid row and column."""
    worker_count = 1 if tiled.is_one_task else tiled.machine.workers
    return min(1.0, (2 * math.sqrt(worker_count) - 1) / worker_count)


def count_input_bytes(tiled: TiledJob) -> int:
    """Return the size of the inputs that Dask holds."""
    kinds = ("chunks", "local") if tiled.machine.cluster and not tiled.is_inline else ("chunks",)
    return tiled.sum_matrix_bytes(i for i, x in enumerate(tiled.job.operands) if x.kind in kinds)


def _get_worker_bytes(tiled: TiledJob, output_bytes: float, task_peak: float) -> float:
    if tiled.is_one_task:
        return count_input_bytes(tiled) + max(output_bytes, task_peak)
    return (
        get_worker_fraction(tiled) * (count_input_bytes(tiled) + output_bytes)
        + tiled.machine.threads * task_peak
    )
