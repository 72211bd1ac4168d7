"""Chooses a job's tile size and storage tier, by predicting candidate plans from coarse to fine."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from dask.utils import format_bytes

from lambdapack.analysis import Environment
from lambdapack.errors import MemoryLimitError
from lambdapack.ir import Matrix, ProgramIR
from lambdapack.plan import gpu
from lambdapack.plan.job import InputSpec, Job, PlanCandidate, StorageTier, TileSizes
from lambdapack.plan.machine import Machine
from lambdapack.plan.memory import fits_copies, get_out_of_core_budget, get_required_limit
from lambdapack.plan.plan import MAX_PLANNING_FRACTION, Plan
from lambdapack.plan.tiled_job import MAX_CANDIDATE_CALLS, is_dataflow_possible
from lambdapack.plan.tiling import TilingSearch
from lambdapack.transforms import Recipe
from lambdapack.transforms.specialise import specialise_program

TILE_SIZES = (4096, 3072, 2048, 1536, 1024, 768, 512, 384, 256)
#: Where workers expand the program, a kernel call costs the client and the scheduler nothing.
DATAFLOW_TILE_SIZES = (8192, 6144, *TILE_SIZES, 192, 128, 96, 64, 48, 32)
#: These are slow, so they are used only if no larger size fits in memory.
FALLBACK_TILE_SIZES = (128, 64)
#: A kernel that declares no flops may not be BLAS: it may use one core and depend on its cache.
MAX_UNDECLARED_TILE_SIZE = 1024
#: A tiling that is too fine to simulate is assumed to keep a thread busy with this many calls.
SATURATING_CALLS_PER_THREAD = 300
#: A finer dataflow plan is tried only if planning it takes less than this fraction of the job.
MAX_REFINING_FRACTION = 0.04
#: Once tiles are many, a plan this many times slower than another is not refined.
MAX_RIVAL_RATIO = 4
#: A finer tiling replaces a coarser one if its time is below this fraction of that one's.
SIGNIFICANT_RATIO = 0.99
#: A job shorter than this multiple of `task_seconds` ends before its tiles could be distributed.
PARALLEL_THRESHOLD_TASKS = 4
#: The sizes of Dask chunks that are efficient as tiles.
CHUNK_BYTES = range(2**19, 2**28)


@functools.lru_cache(maxsize=64)
def make_plan(job: Job) -> Plan:
    """Return the fastest plan in the first storage tier in which any plan fits."""
    if plan := _plan_on_chunks(job):
        return plan
    for candidate in gpu.list_candidates(job) if job.device == "gpu" else _list_candidates(job):
        if _may_use_dataflow(job) and candidate.tier is StorageTier.HOST:
            plan = _select_dataflow(job, candidate)
        else:
            plan = _select_fastest(_iter_plans(job, candidate))
        if plan:
            return plan
    if job.device == "gpu" and not job.is_persistent:
        job = _limit_to_one_task_per_gpu(job)
    plans = _iter_plans(job, PlanCandidate(FALLBACK_TILE_SIZES, StorageTier.DISK))
    finest = min(plans, key=lambda plan: plan.call_bytes)
    if job.uses_gpu and gpu.get_task_budget(finest) < finest.call_bytes:
        raise gpu.create_memory_error(finest)
    # A routine's earlier results do not cause a refusal, which would discard them.
    machine = replace(job.machine, held_bytes=0, held_input_bytes=0)
    if finest.call_bytes * machine.threads <= get_out_of_core_budget(machine):
        return finest
    raise _create_memory_error(finest)


def has_efficient_chunks(operand: InputSpec, machine: Machine) -> bool:
    """Return whether the Dask chunks of `operand` can serve as tiles on all threads of a worker."""
    chunk_size = math.prod(operand.chunks)
    return (
        operand.kind == "chunks"
        and bool(operand.chunks)
        and chunk_size * operand.dtype.itemsize in CHUNK_BYTES
        and math.prod(operand.shape) > chunk_size * (machine.threads - 1)
        and fits_copies(operand, 4 / machine.workers, machine)
    )


def _plan_on_chunks(job: Job) -> Plan | None:
    """Return a plan on the first input's chunks, if re-tiling would cost as much as the job."""
    a = max(job.operands, key=lambda operand: operand.nbytes, default=None)
    if job.tile or job.recipe.tile or a is None or a is not job.operands[0]:
        return None
    # A copy or a factor of the only input is re-tiled once, for all the programs that read it.
    result_axes = [set(r.axes) for r in job.program.results if isinstance(r, Matrix)]
    is_replaced = len(job.operands) == 1 and set(job.program.inputs[0].axes) in result_axes
    if is_replaced or not has_efficient_chunks(a, job.machine):
        return None
    if not (environment := TilingSearch(job).find_chunk_aligned()):
        return None
    tier = StorageTier.DISK if job.is_persistent else job.compute_tier
    plan = _create_plan(job, environment, tier)
    # Re-tiling copies each element out of its chunk, and then into a tile.
    retiling_seconds = 2 * a.nbytes / job.machine.copy_rate
    kernel_seconds = plan.work - plan.call_count * job.machine.call_overhead
    return plan if kernel_seconds <= retiling_seconds and plan.fits_in_memory() else None


def _create_plan(job: Job, environment: Environment, tier: StorageTier) -> Plan:
    program = specialise_program(_apply_recipe(job.program, job.recipe), environment)
    return Plan(job, program, environment, tier)


@functools.lru_cache(maxsize=256)
def _apply_recipe(program: ProgramIR, recipe: Recipe) -> ProgramIR:
    return recipe.apply(program)


def _list_candidates(job: Job) -> list[PlanCandidate]:
    sizes: TileSizes = TILE_SIZES
    in_core_sizes: TileSizes = DATAFLOW_TILE_SIZES if _may_use_dataflow(job) else ()
    if not all(statement.kernel.flops for statement in job.program.statements):
        sizes = [size for size in TILE_SIZES if size <= MAX_UNDECLARED_TILE_SIZE]
        in_core_sizes = in_core_sizes and in_core_sizes[in_core_sizes.index(sizes[0]) :]
    elif job.is_local and not (job.machine.cluster or job.is_persistent):
        sizes = [None, *TILE_SIZES]
    given: list[TileSizes] = [[job.recipe.tile]] if job.recipe.tile else []
    in_core = [] if job.is_persistent else [*given, in_core_sizes or sizes]
    on_disk = [*given, sizes, *([size] for size in FALLBACK_TILE_SIZES)]
    return [
        *(PlanCandidate(choice, job.compute_tier) for choice in in_core),
        *(PlanCandidate(choice, StorageTier.DISK) for choice in on_disk),
    ]


def _may_use_dataflow(job: Job) -> bool:
    schedule = _apply_recipe(job.program, job.recipe).schedule
    return is_dataflow_possible(job, schedule)


def _limit_to_one_task_per_gpu(job: Job) -> Job:
    """One task with all of the memory reuses each upload far more than two with half each."""
    return replace(job, machine=gpu.to_gpu_machine(job.machine, 1))


def _iter_plans(job: Job, candidate: PlanCandidate) -> Iterator[Plan]:
    if job.device == "gpu" and candidate.tier is StorageTier.HOST:
        job = _limit_to_one_task_per_gpu(job)
    program, tilings, seen = job.program, TilingSearch(job), []
    for environment in (
        map(tilings.find_near_size, candidate.tile_sizes)
        if job.tile is None
        else [tilings.find_requested(job.tile)]
    ):
        sizes = [environment[axis.tile.code] for matrix in program.inputs for axis in matrix.axes]
        if sizes not in seen:
            seen.append(sizes)
            yield _create_plan(job, environment, candidate.tier)


def _select_dataflow(job: Job, candidate: PlanCandidate) -> Plan | None:
    """Compare one kernel call on each thread with one on all of a worker's threads."""
    plans, threaded = _iter_plans(job, candidate), None
    coarsest = next(plans)
    # A kernel that declares no flops may not be BLAS.
    may_merge = job.machine.threads > 1 and all(site.kernel.flops for site in coarsest.sites)
    if may_merge and not _is_below_parallel_threshold(coarsest):
        merged = _iter_plans(replace(job, machine=job.machine.merge_threads()), candidate)
        threaded = _refine_tiles(plan for plan in merged if plan.is_dataflow)
    rival_seconds = threaded.seconds if threaded else math.inf
    best = _refine_tiles(itertools.chain([coarsest], plans), rival_seconds)
    return threaded if threaded and not (best and best.seconds <= rival_seconds) else best


def _refine_tiles(plans: Iterable[Plan], rival_seconds: float = math.inf) -> Plan | None:
    """Return the fastest of `plans`, but predict none that could not repay the time for that."""
    best, gain_seconds = None, math.inf
    for plan in plans:
        if plan.job.tile is not None:
            return plan if plan.fits_in_memory() else None
        if plan.call_count > MAX_CANDIDATE_CALLS and best is None:
            if plan.planning_seconds > plan.work / 100:
                break  # No larger tile fits in memory, and this one is too small to be efficient.
        elif best and plan.planning_seconds > min(
            gain_seconds, MAX_REFINING_FRACTION * min(best.seconds, rival_seconds)
        ):
            break
        has_rival = rival_seconds < math.inf and plan.call_count > MAX_CANDIDATE_CALLS
        if has_rival and plan.seconds > MAX_RIVAL_RATIO * rival_seconds:
            break
        if not plan.fits_in_memory():
            continue
        if best is None or _is_significantly_faster(plan, best):
            # Gains diminish, once tiles are too many for an uneven division to matter.
            if best and plan.call_count > MAX_CANDIDATE_CALLS:
                gain_seconds = (best.seconds - plan.seconds) / 2
            best = plan
            if _is_below_parallel_threshold(best) or _is_near_ideal(best):
                break
        elif plan.call_count > MAX_CANDIDATE_CALLS:
            break
    return best


def _is_significantly_faster(plan: Plan, other: Plan) -> bool:
    return _predict_with_stragglers(plan) < SIGNIFICANT_RATIO * _predict_with_stragglers(other)


def _is_near_ideal(plan: Plan) -> bool:
    """Return whether no plan with the same work could be significantly faster."""
    return (
        plan.is_dataflow
        and SIGNIFICANT_RATIO * plan.dataflow.pessimistic_seconds < plan.dataflow.ideal_seconds
    )


def _select_fastest(plans: Iterable[Plan]) -> Plan | None:
    best = finest = None
    for plan in filter(Plan.fits_in_memory, plans):
        thread_count = plan.machine.total_thread_count
        if plan.job.tile is not None:
            return plan
        if plan.call_count > MAX_CANDIDATE_CALLS:
            if best and best.work > 0.7 * best.seconds * thread_count:
                break
            finest = plan
            if plan.call_count >= SATURATING_CALLS_PER_THREAD * thread_count:
                break
        elif best and plan.planning_seconds > MAX_PLANNING_FRACTION * best.seconds:
            break
        elif best is None or _is_significantly_faster(plan, best):
            best = plan
            if _is_below_parallel_threshold(best):
                break
    return finest or best


def _is_below_parallel_threshold(plan: Plan) -> bool:
    """Return whether `plan` is one short task on inputs of one chunk each."""
    return (
        plan.is_one_task
        and all(operand.is_single_chunk for operand in plan.job.operands)
        and plan.seconds < PARALLEL_THRESHOLD_TASKS * plan.machine.task_seconds
    )


def _predict_with_stragglers(plan: Plan) -> float:
    """Return the predicted seconds plus the idle time due to tasks that run longer than that."""
    if plan.is_dataflow:
        return plan.dataflow.pessimistic_seconds
    if plan.is_one_task or plan.machine.total_thread_count == 1:
        return plan.seconds
    longest_seconds = max((task.seconds for task in plan.iter_tasks()), default=0.0)
    return plan.seconds + longest_seconds * (0.4 if plan.machine.workers > 1 else 0.05)


def _create_memory_error(plan: Plan) -> MemoryLimitError:
    machine = plan.machine
    limit_mebibytes = math.ceil(
        get_required_limit(machine, plan.call_bytes * machine.threads) / 2**20
    )
    remedies = [
        f"Give each worker a memory limit of at least {limit_mebibytes} MiB"
        if machine.cluster
        else f'Set lambdapack.memory to at least "{limit_mebibytes}MiB"'
    ]
    remedies += ["use fewer threads"] * (machine.threads > 1)
    remedies += [f"pass a smaller tile= than {plan.job.tile}"] * bool(plan.job.tile)
    return MemoryLimitError(
        f"{plan.program.name} does not fit in memory: one kernel call needs "
        f"{format_bytes(plan.call_bytes)}, and {machine.threads} may run at once. "
        + ", or ".join(remedies)
    )
