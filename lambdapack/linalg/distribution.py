"""Chooses between LU by columns of tiles and LU on a two-dimensional distribution."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from lambdapack import algorithms
from lambdapack.algorithms.stacked import stacked_lu
from lambdapack.errors import MemoryLimitError
from lambdapack.linalg.context import RoutineContext
from lambdapack.plan import Job, StorageTier, make_plan
from lambdapack.plan.rules import choose_panel_recipe
from lambdapack.programs import Program
from lambdapack.runtime import MatrixView
from lambdapack.runtime.execution_context import query_execution_context

#: LU by columns is chosen only if it is predicted to take less than this fraction of the time. Its
#: prediction omits the depth of each panel's broadcast, and the further programs of a solver.
MAX_COLUMN_TIME_RATIO = 0.7


class StackLayout(NamedTuple):
    class_count: int
    #: The tile shape of the matrix to factor.
    tile: tuple[int, int]


def can_distribute(context: RoutineContext, a: MatrixView) -> bool:
    """Whether `a` goes to several CPU workers, with a free choice of programs.

    Recipes and checkpoints refer to the statements of the programs that one host runs.
    """
    options = context.options
    if options.checkpoint is not None or options.recipe is not None or context.runs_locally(a):
        return False
    return not context.on_gpu and query_execution_context().machine.workers > 1


def count_row_classes(context: RoutineContext) -> int:
    return round(math.sqrt(context.machine.workers))


def choose_stack_layout(
    context: RoutineContext, a: MatrixView, program: Program = stacked_lu
) -> StackLayout | None:
    """Return the layout of `program` if it fits a cluster's memory, and its LU is the faster."""
    if not can_distribute(context, a):
        return None
    by_columns = context.describe_job(algorithms.lu, a)
    class_count = count_row_classes(context)
    if class_count < 2:
        return None
    job = context.describe_job(program, a, class_count)
    if not fits_in_memory(job) or make_plan(job).is_one_task:
        return None
    tile = make_plan(job).tiles[0]
    stacked = replace(context.describe_job(stacked_lu, a, class_count), tile=tile)
    return StackLayout(class_count, tile) if _is_faster(stacked, by_columns) else None


def _is_faster(stacked: Job, by_columns: Job) -> bool:
    with suppress(MemoryLimitError):
        if recipe := choose_panel_recipe(by_columns, has_recipe=False):
            thread_count = by_columns.machine.total_thread_count
            by_columns = replace(by_columns, recipe=recipe.resolve_defaults(thread_count))
        else:
            by_columns = replace(by_columns, tile=stacked.tile)
        return make_plan(by_columns).seconds > MAX_COLUMN_TIME_RATIO * make_plan(stacked).seconds
    return True


def fits_in_memory(job: Job) -> bool:
    try:
        return make_plan(job).tier is StorageTier.HOST
    except MemoryLimitError:
        return False


def run_in_memory(context: RoutineContext, program: Program, *args: Any, **keywords: Any) -> Any:
    """Run `program` with the `tile=` in `keywords`, or return None if it would need the disk."""
    with context.override_options(tile=keywords["tile"]):
        if not fits_in_memory(context.describe_job(program, *args)):
            return None
    return context.run_program(program, *args, **keywords)
