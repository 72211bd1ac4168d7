"""The candidate plans and the memory model of a job on GPUs."""

from __future__ import annotations

import math
from dataclasses import replace

from dask.utils import format_bytes

from lambdapack.errors import DeviceError, MemoryLimitError
from lambdapack.plan import memory
from lambdapack.plan.job import Job, PlanCandidate, StorageTier, TileSizes
from lambdapack.plan.machine import Machine
from lambdapack.plan.tiled_job import TiledJob

#: Tasks that run at once on a GPU. One's copies and small kernels overlap the other's products.
TASKS_PER_GPU = 2
DEVICE_TILE_SIZES = (16384, 8192, 6144, 4096, 3072, 2048)
HOST_TILE_SIZES = (4096, 3072, 2048, 1536, 1024)
FALLBACK_TILE_SIZES = (768, 512, 256, 128, 64)
#: Streamed tiles are small enough for this many to fit, so that tasks update blocks of them.
STREAMED_TILES = 50
#: When tiles stream, running tasks get this fraction of the memory. The rest caches recent tiles.
TASK_MEMORY_FRACTION = 0.9
#: Beyond the values that the plan counts, a task holds this many times its largest call: for the
#: next call's tiles, and for a kernel's copies and workspace.
SPARE_CALLS = 2
#: The residues of a call's factors take at most this many times the bytes of its tiles.
WORKSPACE_CALLS = 3
#: Below this, padding and the blocks of int32 products take more than the residues.
MIN_WORKSPACE_BYTES = 2**24


class DeviceMemoryError(DeviceError, MemoryLimitError):
    """Routines that have an algorithm with less memory fall back to it, as they do on the host."""


def to_gpu_machine(machine: Machine, task_count: int) -> Machine:
    """Return the machine with a GPU for each worker."""
    rates = machine.device_rates
    assert rates is not None
    return replace(
        machine,
        threads=task_count,
        flop_rate=rates.float64 / task_count,
        read_rate=rates.bandwidth / task_count,
        copy_rate=rates.bandwidth / 2 / task_count,
        store_rate=rates.link / 2 / task_count,
        call_overhead=100e-6,
    )


def list_candidates(job: Job) -> list[PlanCandidate]:
    """Return the candidates by preference: whole matrices, resident tiles, streaming, disk."""
    is_whole = job.has_gpu_results and job.is_local and not job.machine.cluster
    is_whole &= all(math.prod(operand.shape) < 2**31 for operand in job.operands)
    is_whole &= all(statement.kernel.flops for statement in job.program.statements)
    # Smaller tiles from the host let kernels start while the rest are on their way.
    edges = DEVICE_TILE_SIZES if job.has_gpu_results else HOST_TILE_SIZES
    given: list[TileSizes] = [[job.recipe.tile]] if job.recipe.tile else []
    resident = [*given, *[[None]] * is_whole, edges]
    itemsize = max((operand.dtype.itemsize for operand in job.operands), default=8)
    largest = math.sqrt((job.machine.device_memory or 0) / (STREAMED_TILES * itemsize))
    fitting = [edge for edge in HOST_TILE_SIZES[:-1] if edge <= largest] + [HOST_TILE_SIZES[-1]]
    streamed = [*given, fitting, *([edge] for edge in FALLBACK_TILE_SIZES)]
    stored = [PlanCandidate(some, StorageTier.DISK) for some in streamed]
    if job.is_persistent:
        return stored
    on_device = [PlanCandidate(some, StorageTier.DEVICE) for some in resident]
    return [*on_device, *(PlanCandidate(some, StorageTier.HOST) for some in streamed), *stored]


def get_task_budget(plan: TiledJob) -> float:
    """Return the bytes that one task of a streamed plan may hold."""
    available_bytes = (plan.machine.device_memory or 0) - _count_result_bytes(plan)
    return (
        TASK_MEMORY_FRACTION * available_bytes / plan.machine.threads
        - SPARE_CALLS * plan.call_bytes
    )


def compute_workspace_bytes(plan: TiledJob, tile_bytes: float) -> float:
    """Return the bytes that each running call may use for emulated products.

    A streamed plan has none: it gains more from larger blocks of tiles.
    """
    machine = plan.machine
    if plan.streamed or not (machine.device_rates and machine.device_rates.int8):
        return 0
    spare = ((machine.device_memory or 0) - tile_bytes) / count_running_tasks(plan)
    return max(0, min(spare, WORKSPACE_CALLS * plan.call_bytes + MIN_WORKSPACE_BYTES))


def count_running_tasks(plan: TiledJob) -> int:
    return 1 if plan.is_one_task else plan.machine.threads


def compute_streamed_bytes(plan: TiledJob, budget_bytes: float) -> float:
    running_bytes = max(plan.call_bytes, budget_bytes) + SPARE_CALLS * plan.call_bytes
    return plan.machine.threads * running_bytes + _count_result_bytes(plan)


def compute_resident_bytes(plan: TiledJob, peak_bytes: float) -> float:
    job, task_count, spare = plan.job, plan.machine.threads, SPARE_CALLS * plan.call_bytes
    computed = peak_bytes - memory.get_worker_fraction(plan) * memory.count_input_bytes(plan)
    if plan.is_one_task:
        return computed + plan.call_bytes / 2  # for a workspace
    copied = sum(
        plan.layout.get_matrix_bytes(number)
        for number, operand in enumerate(job.operands)
        if (plan.machine.cluster or not operand.on_gpu) and plan.has_shared_tiles(number)
    )
    gathered = _count_result_bytes(plan) if job.is_local and not plan.machine.cluster else 0
    return computed + memory.get_worker_fraction(plan) * copied + task_count * spare + gathered


def create_memory_error(plan: TiledJob) -> DeviceError:
    machine = plan.machine
    working = (1 + SPARE_CALLS) * plan.call_bytes * machine.threads / TASK_MEMORY_FRACTION
    required_bytes, available_bytes = (
        math.ceil(working + _count_result_bytes(plan)),
        machine.device_memory or 0,
    )
    remedies = ["Free some", "raise lambdapack.device-memory"]
    remedies += ["pass a smaller tile="] * bool(plan.job.tile)
    remedies += ["pass NumPy arrays, whose results stay on the host"] * plan.job.has_gpu_results
    return DeviceMemoryError(
        f"{plan.program.name} does not fit in GPU memory: it needs {format_bytes(required_bytes)} "
        "and has "
        f"{format_bytes(available_bytes)}. " + ", or ".join(remedies)
    )


def _count_result_bytes(plan: TiledJob) -> float:
    """Return the bytes of the results that stay on each GPU."""
    job = plan.job
    if not job.has_gpu_results or (plan.tier is StorageTier.DISK and not job.is_local):
        return 0
    return sum(map(plan.layout.get_matrix_bytes, plan.returned_matrices)) / plan.machine.workers
