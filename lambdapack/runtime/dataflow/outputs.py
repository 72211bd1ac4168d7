"""The chunks of a run's results: which tiles form each, which rank holds it, and its assembly.

Tiles that suit the workers are often too many for Dask, which makes a task of each chunk.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lambdapack.analysis import Page, Version
from lambdapack.frontend import AxisTiling
from lambdapack.kernels.tiles import copy_into, get_memory_order
from lambdapack.plan import Plan
from lambdapack.plan.kernel_costs import MatrixLayout

#: Tiles are merged up to this size, if that leaves each worker this many chunks.
MAX_CHUNK_BYTES, MIN_CHUNKS_PER_WORKER = 2**27, 4
#: Dask moves, spills and releases a rank's chunks in parts of about this size.
OUTPUT_BYTES = 2**28

#: The number of tiles in a chunk along each axis.
Factors = tuple[int, int]


class Chunk(NamedTuple):
    #: The matrix's number and the chunk's indices, or a page that is returned singly.
    page: Page
    versions: list[Version]
    factors: Factors = (1, 1)


def choose_factors(plan: Plan, number: int, writers: Mapping[Version, int]) -> Factors:
    """Merge the tiles of matrix `number` where that saves Dask more time than it takes.

    `writers` has the rank that writes each tile.
    """
    machine, (rows, cols) = plan.machine, plan.layout.tilings[number]
    tile_bytes = rows.tile * cols.tile * plan.layout.dtypes[number].itemsize
    limit = rows.count * cols.count // (MIN_CHUNKS_PER_WORKER * machine.workers)
    limit = max(1, min(limit, MAX_CHUNK_BYTES // tile_bytes))

    def predict_seconds(factors: Factors) -> float:
        chunk_count = math.prod(x.count for x in get_chunk_tilings(plan.layout, number, factors))
        if factors == (1, 1):
            return chunk_count * machine.task_overhead
        chunks = _group_tiles(writers, factors).values()
        moved_count = len(writers) - sum(max(Counter(c.values()).values()) for c in chunks)
        if moved_count and factors[0] != factors[1] and min(rows.count, cols.count) > 1:
            return math.inf  # Much of dask.array needs square chunks, so others must be free.
        byte_seconds = moved_count / machine.network_rate + len(writers) / machine.copy_rate
        return chunk_count * machine.task_overhead + byte_seconds * tile_bytes / machine.workers

    side = math.isqrt(limit)
    return min([(1, 1), (side, side), (limit, 1), (1, limit)], key=predict_seconds)


def get_chunk_tilings(
    layout: MatrixLayout, number: int, factors: Factors
) -> tuple[AxisTiling, ...]:
    return tuple(AxisTiling(x.size, x.tile * n) for x, n in zip(layout.tilings[number], factors))


def list_outputs(
    plan: Plan, number: int, writers: Mapping[Version, int], factors: Factors
) -> list[tuple[int, list[Chunk]]]:
    """Return a rank and chunks for each output task. A chunk goes where most of its tiles are."""
    chunks: dict[int, list[Chunk]] = defaultdict(list)
    for index, ranks in _group_tiles(writers, factors).items():
        counts = Counter(ranks.values())
        rank = max(counts, key=lambda rank: (counts[rank] > len(ranks) / 2, -len(chunks[rank])))
        chunks[rank].append(Chunk(index, list(ranks), factors))
    size = math.prod(axis.tile for axis in get_chunk_tilings(plan.layout, number, factors))
    count = max(1, min(len(writers), OUTPUT_BYTES // (size * plan.costs.itemsize)))
    return [
        (r, list(part)) for r, some in chunks.items() for part in itertools.batched(some, count)
    ]


def _group_tiles(
    writers: Mapping[Version, int], factors: Factors
) -> dict[Page, dict[Version, int]]:
    groups: dict[Page, dict[Version, int]] = defaultdict(dict)
    for version, rank in writers.items():
        page = version[0]
        index = (
            page if factors == (1, 1) else (page[0], page[1] // factors[0], page[2] // factors[1])
        )
        groups[index][version] = rank
    return groups


def assemble_chunk(layout: MatrixLayout, chunk: Chunk, tiles: list[Any]) -> tuple[Any, list[Any]]:
    """Return the chunk with these `tiles`, and the view of each in it."""
    if chunk.factors == (1, 1):
        return tiles[0], tiles
    number, *index = chunk.page
    axes = get_chunk_tilings(layout, number, chunk.factors)
    dtype = np.result_type(layout.dtypes[number], *{tile.dtype for tile in tiles})
    shape = [axis.get_length(i) for axis, i in zip(axes, index)]
    array, views = np.zeros(shape, dtype, get_memory_order(tiles[0])), []
    for (page, _), tile in zip(chunk.versions, tiles):
        top, left = (s.start % x.tile for s, x in zip(layout.get_tile_region(page), axes))
        copy_into(view := array[top : top + tile.shape[0], left : left + tile.shape[1]], tile)
        views.append(view if view.dtype == tile.dtype else tile)
    return array, views
