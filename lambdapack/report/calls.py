"""Lists a graph's kernel calls with their costs, and finds its levels and critical path."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lambdapack.analysis import Dependences, Page, StatementInstance, check_calls
from lambdapack.plan import Machine
from lambdapack.plan.call_sites import get_call_sites
from lambdapack.plan.kernel_costs import CallCost, KernelCostModel, MatrixLayout, Shape


@dataclass(frozen=True, slots=True)
class ListedCall:
    call: StatementInstance
    values: tuple[int, ...]
    parents: list[int]  # indices in the list of calls
    cost: CallCost
    read_bytes: int  # bytes

    @property
    def statement(self) -> int:
        return self.call[-1]


def list_calls(dependences: Dependences, machine: Machine) -> list[ListedCall]:
    """Return the kernel calls in sequential order, so parents precede their children."""
    check_calls(dependences)
    program, layout = (
        dependences.program,
        MatrixLayout(dependences.program, dependences.environment),
    )
    costs = KernelCostModel(get_call_sites(program), layout, machine)
    written: dict[Page, tuple[int, Shape]] = {}
    listed: list[ListedCall] = []
    for index, call in enumerate(dependences.iter_calls()):
        values, reads, writes, arguments = dependences.describe_call(call)
        shapes = tuple([written[p][1] if p in written else layout.get_tile_shape(p) for p in reads])
        cost = costs.predict_call(call[-1], arguments, shapes, writes)
        parents = sorted({written[page][0] for page in reads if page in written})
        read = sum(map(math.prod, shapes)) * costs.itemsize
        listed.append(ListedCall(call, values, parents, cost, read))
        written.update((page, (index, shape)) for page, shape in zip(writes, cost.shapes))
    return listed


def compute_levels(parents: Sequence[Sequence[int]]) -> list[int]:
    """Return, for each node, the number of nodes on the longest path that precedes it."""
    levels: list[int] = []
    for node_parents in parents:
        levels.append(max((levels[parent] + 1 for parent in node_parents), default=0))
    return levels


def compute_depth(parents: Sequence[Sequence[int]]) -> int:
    return max(compute_levels(parents), default=-1) + 1


def compute_width(parents: Sequence[Sequence[int]]) -> int:
    """Return the maximum number of nodes on one level."""
    return max(Counter(compute_levels(parents)).values(), default=0)


def compute_finish_times(parents: Sequence[Sequence[int]], weights: Sequence[float]) -> list[float]:
    """Return each node's finish time if it starts as soon as its parents finish."""
    finish_times: list[float] = []
    for node_parents, weight in zip(parents, weights):
        finish_times.append(weight + max((finish_times[p] for p in node_parents), default=0.0))
    return finish_times


def find_critical_path(parents: Sequence[Sequence[int]], weights: Sequence[float]) -> Iterator[int]:
    """Yield, last node first, the path of greatest weight among those with the most nodes."""
    total = sum(weights) or 1.0
    finish_times = compute_finish_times(parents, [1 + weight / total for weight in weights])
    candidates: Sequence[int] = range(len(finish_times))
    while candidates:
        yield (node := max(candidates, key=finish_times.__getitem__))
        candidates = parents[node]
