"""The recipe changes that the tuner tries. None of them loses accuracy."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from lambdapack.plan import Plan, StorageTier
from lambdapack.plan.planner import TILE_SIZES
from lambdapack.transforms import (
    BatchCalls,
    Prefetch,
    Recipe,
    SetOrder,
    SetPlacement,
    SplitReduction,
    Step,
    TileLoops,
)

#: Tile sizes are tried up to this factor from the planner's choice.
MAX_TILE_SIZE_RATIO = 4.5
#: Batching helps only where a call's overhead is comparable to its arithmetic.
MAX_BATCHED_TILE_SIZE = 128


@dataclass(frozen=True)
class RecipeChange:
    label: str
    apply: Callable[[Recipe], Recipe]


def generate_tile_changes(plan: Plan) -> Iterator[RecipeChange]:
    """Yield changes of tile size, the nearest to the plan's first."""
    shape = max((operand.shape for operand in plan.job.operands), key=math.prod, default=(1, 1))
    matrix_size, planned_size = max(1, *shape), _get_tile_size(plan)
    sizes = [size for size in (8192, *TILE_SIZES, 128) if size * size < math.prod(shape)]
    lowest, highest = planned_size / MAX_TILE_SIZE_RATIO, planned_size * MAX_TILE_SIZE_RATIO
    near = [size for size in sizes if lowest <= size <= highest]
    for size in sorted([*near, matrix_size], key=lambda size: abs(math.log(size / planned_size))):
        label = "whole matrices" if size == matrix_size else f"tiles of about {size}"
        yield RecipeChange(label, partial(replace, tile=size))


def generate_step_changes(plan: Plan) -> Iterator[RecipeChange]:
    """Yield the changes of steps that can affect `plan`."""
    if plan.is_one_task:
        return
    steps: list[Step] = [Prefetch()] if plan.tier is StorageTier.DISK else []
    steps += [SetOrder("in_order"), SetOrder(lookahead=1), TileLoops(1), TileLoops(2)]
    if plan.machine.workers > 1:
        steps += [SetPlacement("cyclic"), SetPlacement("columns"), SetPlacement("free")]
    if len(plan.program.matrices) > len(plan.job.program.matrices):
        steps += [
            SplitReduction(plan.machine.total_thread_count),
            SplitReduction(16 * plan.machine.total_thread_count),
        ]
    if _get_tile_size(plan) <= MAX_BATCHED_TILE_SIZE:
        steps.append(BatchCalls())
    for step in steps:
        yield RecipeChange(repr(step), partial(_set_step, new=step))


def _get_tile_size(plan: Plan) -> float:
    return math.sqrt(max(map(math.prod, plan.tiles), default=1))


def _set_step(recipe: Recipe, new: Step) -> Recipe:
    """Return `recipe` with `new` replacing the steps of its name, or else appended."""
    steps = tuple(new if step.name == new.name else step for step in recipe.steps)
    return replace(recipe, steps=steps if new in steps else (*steps, new))
