"""Instantiates a program on smaller grids, which model a graph that is too large to enumerate."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from lambdapack.analysis import Dependences, count_calls, find_unmet_requirement
from lambdapack.ir import Axis, ProgramIR
from lambdapack.transforms.editing import find_representatives

MAX_CANDIDATE_GRIDS = 1000


def group_equal_axes(program: ProgramIR) -> list[list[Axis]]:
    """Partition the input axes into classes that must have equal tilings."""
    axes = [axis for matrix in program.inputs for axis in matrix.axes]
    pairs = (pair for requirement in program.requirements for pair in requirement.equal_axes)
    roots = find_representatives(axes, pairs)
    return [[a for a in axes if roots[a] == root] for root in dict.fromkeys(roots.values())]


def get_input_grid(dependences: Dependences) -> dict[Axis, int]:
    """Return the number of tiles along each axis of each input."""
    axes = (axis for matrix in dependences.program.inputs for axis in matrix.axes)
    return {axis: dependences.environment[axis.count.code] for axis in axes}


def replace_grid(dependences: Dependences, grid: Mapping[Axis, int]) -> Dependences:
    """Return `dependences` on `grid`, with the same mean tile size. Assertions are not checked."""
    environment = dict(dependences.environment)
    for axis, count in grid.items():
        if count != (old_count := environment[axis.count.code]):
            tile = round(environment[axis.size.code] / old_count) if old_count else 1
            sizes = {axis.count: count, axis.tile: tile, axis.size: count * tile}
            environment.update((symbol.code, value) for symbol, value in sizes.items())
    return Dependences(dependences.program, environment)


def count_statement_calls(dependences: Dependences) -> list[int]:
    return [count_calls(dependences, n) for n in range(len(dependences.program.statements))]


def is_enumerable(dependences: Dependences, max_calls: int) -> bool:
    """Return whether the program accepts this grid and makes at most `max_calls` kernel calls.

    A call on tile slices counts once for every four tiles.
    """
    if find_unmet_requirement(dependences.program, dependences.environment):
        return False
    descriptions = map(dependences.describe_call, dependences.iter_calls())
    weights = (max(1, (len(reads) + len(writes)) // 4) for _, reads, writes, _ in descriptions)
    return all(total <= max_calls for total in itertools.accumulate(weights))


def generate_input_grids(
    program: ProgramIR, rows: int, cols: int
) -> Iterator[dict[str, tuple[int, int]]]:
    """Yield candidate input grids: the closest to `rows` × `cols` first, then with axes of 1."""
    classes = group_equal_axes(program)
    is_rows = [axes[0] == program.inputs[0].axes[0] for axes in classes]
    choices = itertools.product(*([rows] if first else [cols, 1] for first in is_rows))
    for counts in itertools.islice(choices, MAX_CANDIDATE_GRIDS):
        count = {axis: n for axes, n in zip(classes, counts) for axis in axes}
        yield {m.name: (count[m.axes[0]], count[m.axes[1]]) for m in program.inputs}
