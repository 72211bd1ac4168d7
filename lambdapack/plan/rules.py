"""Choices that were fitted to measurements, for effects that the simulation does not model.

Where a function returns None, the planner chooses by simulation.
"""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lambdapack.errors import MemoryLimitError
from lambdapack.plan.job import InputSpec, Job, StorageTier
from lambdapack.plan.machine import Machine
from lambdapack.plan.memory import fits_copies
from lambdapack.plan.planner import CHUNK_BYTES, TILE_SIZES, make_plan
from lambdapack.transforms import DEFAULT_RECIPE, Recipe, SetOrder, SetPlacement


class DecompositionCost(NamedTuple):
    """Times are in units of m n² flops at GEMM's rate, and memory is in copies of the matrix."""

    lapack_time: float = 0
    tiled_time: float = 0
    copy_count: float = 3
    #: If nonzero, one LAPACK call is the faster up to this order, on any number of threads.
    crossover_order: int = 0


DECOMPOSITION_COSTS = {
    "eigh": DecompositionCost(lapack_time=10, tiled_time=70, copy_count=4),
    "svd": DecompositionCost(lapack_time=30, tiled_time=120, copy_count=8),
    "polar": DecompositionCost(lapack_time=32, tiled_time=50, copy_count=8),
    "eigvalsh": DecompositionCost(crossover_order=3000),
    "svdvals": DecompositionCost(crossover_order=2000),
}
#: The lower bound on the time of a tiled decomposition with vectors, which runs dozens of programs.
TILED_LATENCY_SECONDS = 10
#: The sizes of the row slabs of a local matrix.
SLAB_BYTES = range(2**22, 2**26)
#: From this order, a factorization with serial panels distributes columns of these widths.
MIN_PARALLEL_PANEL_ORDER, PANEL_WIDTH_RANGE = 4000, (320, 1000)


def is_one_call_faster(routine: str, a: InputSpec, machine: Machine) -> bool:
    """Whether one worker's LAPACK decomposes a tall or square `a` before a tiled algorithm does."""
    cost, (rows, cols) = DECOMPOSITION_COSTS[routine], a.shape
    if cost.crossover_order:
        return cols <= cost.crossover_order
    unit_seconds = rows * cols**2 / machine.flop_rate
    lapack_seconds = unit_seconds * cost.lapack_time / machine.threads
    tiled_seconds = unit_seconds * cost.tiled_time / machine.total_thread_count
    return lapack_seconds <= tiled_seconds + TILED_LATENCY_SECONDS


def choose_slab_tile(a: InputSpec, machine: Machine) -> tuple[int, int] | None:
    """Return a tile of whole rows for a thin product, on which BLAS's own threads scale poorly."""
    min_count, max_count = a.nbytes // SLAB_BYTES.stop, a.nbytes // SLAB_BYTES.start
    if a.kind != "local" or machine.cluster or max_count < 4 or not fits_copies(a, 2, machine):
        return None
    slab_count = min(max(machine.total_thread_count, min_count), max_count)
    return -(-a.shape[0] // slab_count), a.shape[1]


def choose_row_chunk_tile(job: Job) -> tuple[int, int] | None:
    """Return whole rows at the first input's chunk height, if every thread gets such a tile."""
    a = job.operands[0]
    if a.kind != "chunks" or not a.chunks:
        return None
    tile = height, width = a.chunks[0], a.shape[1]
    is_parallel = -(-a.shape[0] // height) >= max(2, job.machine.total_thread_count)
    tile_bytes = height * width * a.dtype.itemsize
    if is_parallel and 4 * CHUNK_BYTES.start <= tile_bytes < CHUNK_BYTES.stop:
        with suppress(MemoryLimitError):
            return None if make_plan(replace(job, tile=tile)).tier is StorageTier.DISK else tile
    return None


def choose_panel_recipe(job: Job, has_recipe: bool) -> Recipe | None:
    """Return the tile width and look-ahead of a factorization whose panels are serial.

    The caller's recipe takes precedence. Raises MemoryLimitError if only a slow, narrow panel fits.
    """
    thread_count, shape = job.machine.total_thread_count, job.operands[0].shape
    has_recipe |= job.recipe != DEFAULT_RECIPE.resolve_defaults(thread_count)  # It was tuned.
    is_parallel = thread_count > 1 and (order := min(shape)) >= MIN_PARALLEL_PANEL_ORDER
    if is_parallel and not (has_recipe or job.tile or job.is_persistent):
        # About six columns of tiles for each thread.
        width = -(-order // round(order / np.clip(order / (6 * thread_count), *PANEL_WIDTH_RANGE)))
        if job.is_local and not job.machine.cluster and job.has_gpu_results == job.uses_gpu:
            # One kernel call uses every core or the whole GPU, and leaves no tiles to assemble.
            width = max(shape)
        # With unbounded look-ahead, the last column is one long task that the others wait for.
        recipe = Recipe((*DEFAULT_RECIPE.steps, SetOrder(lookahead=2 * thread_count)), width)
        plan = make_plan(replace(job, recipe=recipe.resolve_defaults(thread_count)))
        if plan.tier is not StorageTier.DISK:
            return recipe
    width = make_plan(job).tiles[0][1]
    if not job.tile and width < min(*TILE_SIZES, shape[1]):
        raise MemoryLimitError(f"only a panel of width {width} fits in memory")
    return None


def choose_band_recipe(order: int, band: int, machine: Machine) -> tuple[int, Recipe]:
    """Return the band width and recipe of a reduction to a band, which is too slow to simulate.

    The width is `band`, except on a cluster, where each panel also costs a round of messages.
    """
    band = 64 if machine.cluster else band
    # The reduction is fastest with about 20 columns of tiles.
    tile_size = band * min(16, max(8, order // (20 * band)))
    steps = (*DEFAULT_RECIPE.steps, *[SetPlacement("columns")] * machine.cluster)
    return band, Recipe(steps, tile_size)
