"""Assigns partitions to any number of workers of any speeds, balancing work and bounding traffic.

A partition's cell is the last two indices of its key. Workers form groups, each group gets whole
lines of cells, and each worker gets a part of every line of its group. So with √P groups, the tiles
of a row or a column are on about √P workers, as on a block-cyclic grid.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from lambdapack.plan.fused_task import PartitionKey

Cell = tuple[int, ...]
#: The worker index of each partition.
Owners = dict[PartitionKey, int]

#: Single cells are moved until no worker's time exceeds the mean by more than this fraction.
IMBALANCE_TOLERANCE = 0.02


def get_cell(key: PartitionKey) -> Cell:
    return key[1:][-2:]


def balance_partitions(
    weights: Mapping[PartitionKey, float], speeds: Sequence[float], group_count: int | None = None
) -> Owners:
    """`group_count` defaults to the square root of the number of workers."""
    cells: dict[Cell, float] = defaultdict(float)
    for key, weight in weights.items():
        cells[get_cell(key)] += weight
    planar: dict[Cell, float] = {cell: weight for cell, weight in cells.items() if len(cell) == 2}
    linear = {cell: weight for cell, weight in cells.items() if len(cell) < 2}
    owners = _assign_in_order(linear, speeds)
    if planar:
        owners |= _assign_plane(planar, speeds, group_count or round(math.sqrt(len(speeds))))
    return {key: owners[get_cell(key)] for key in weights}


def _assign_in_order[T: (int, Cell)](
    weights: Mapping[T, float], speeds: Sequence[float]
) -> dict[T, int]:
    """Give each item, from the last, to the bin that would finish it first.

    That balances every trailing range of items, and so every stage of a factorization.
    """
    # Bins of one speed share a heap of loads, so that only the least loaded of them is tried.
    heaps: dict[float, list[tuple[float, int]]] = defaultdict(list)
    for index, speed in enumerate(speeds):
        heaps[speed].append((0.0, index))
    owners = {}
    for item in sorted(weights, reverse=True):
        heap = heaps[min(heaps, key=lambda speed: (heaps[speed][0][0] + weights[item]) / speed)]
        load, owners[item] = heap[0]
        heapq.heapreplace(heap, (load + weights[item], owners[item]))
    return owners


def _sum_lines(weights: Mapping[Cell, float], axis: int) -> dict[int, float]:
    sums: dict[int, float] = defaultdict(float)
    for cell, weight in weights.items():
        sums[cell[axis]] += weight
    return sums


def _count_effective_lines(sums: Mapping[int, float]) -> float:
    """Return the number of lines, in which those with little of the work count for little."""
    return sum(sums.values()) ** 2 / sum(weight**2 for weight in sums.values())


def _assign_plane(
    weights: Mapping[Cell, float], speeds: Sequence[float], group_count: int
) -> dict[Cell, int]:
    line_sums = [_sum_lines(weights, axis) for axis in (0, 1)]
    line_counts = list(map(_count_effective_lines, line_sums))
    # Groups take the coarser axis, since the finer one can be divided among any number of workers.
    axis = int(line_counts[1] <= line_counts[0])
    group_count = max(1, min(group_count, round(line_counts[axis]), len(speeds)))
    bounds = [len(speeds) * group // group_count for group in range(group_count + 1)]
    group_speeds = [speeds[start:stop] for start, stop in itertools.pairwise(bounds)]
    groups = _assign_in_order(line_sums[axis], list(map(sum, group_speeds)))
    parts: list[dict[Cell, float]] = [{} for _ in group_speeds]
    for cell, weight in weights.items():
        parts[groups[cell[axis]]][cell] = weight
    owners: dict[Cell, int] = {}
    for start, part, member_speeds in zip(bounds, parts, group_speeds):
        members = _assign_in_order(_sum_lines(part, 1 - axis), member_speeds)
        owners |= {cell: start + members[cell[1 - axis]] for cell in part}
    _move_excess_cells(owners, weights, speeds)
    return owners


def _move_excess_cells(
    owners: dict[Cell, int], weights: Mapping[Cell, float], speeds: Sequence[float]
) -> None:
    """Move cells from the slowest worker to the fastest, preferably along lines that it has."""
    workers = range(len(speeds))
    cells: list[list[Cell]] = [[] for _ in workers]
    for cell, worker in owners.items():
        cells[worker].append(cell)
    times = [sum(map(weights.__getitem__, cells[w])) / speeds[w] for w in workers]
    mean_time = sum(weights.values()) / sum(speeds)
    while max(times) > (1 + IMBALANCE_TOLERANCE) * mean_time:
        donor, receiver = times.index(max(times)), times.index(min(times))
        limit = (times[donor] - times[receiver]) * speeds[receiver]
        # A light cell would add traffic for too little gain.
        movable = [c for c in cells[donor] if limit / 50 < weights[c] < 0.75 * limit]
        if not movable:
            return
        rows, cols = ({cell[axis] for cell in cells[receiver]} for axis in (0, 1))
        cell = max(movable, key=lambda c: ((c[0] in rows) + (c[1] in cols), weights[c]))
        cells[donor].remove(cell)
        cells[receiver].append(cell)
        owners[cell] = receiver
        times[donor] -= weights[cell] / speeds[donor]
        times[receiver] += weights[cell] / speeds[receiver]
