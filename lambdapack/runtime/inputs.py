"""Input matrices, which are re-tiled as tasks first read them."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from uuid import uuid4

from dask.typing import Key

from lambdapack.analysis.axis_relations import group_related_axes
from lambdapack.frontend import AxisTiling
from lambdapack.ir import ProgramIR
from lambdapack.kernels.tiles import is_on_gpu
from lambdapack.plan import Plan
from lambdapack.runtime.execution_context import get_current_client
from lambdapack.runtime.view import MatrixView
from lambdapack.runtime.worker.loaders import (
    ConvertingLoader,
    DependencyRef,
    Region,
    RetilingLoader,
    SourceLoader,
    TileLoader,
)
from lambdapack.storage import ArraySource, to_numeric_array
from lambdapack.storage.labels import create_mismatch_error, get_labels, have_same_order


def create_input_view(x: Any, name: str) -> MatrixView:
    if isinstance(x, MatrixView):
        return x
    array = to_numeric_array(x)
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} must be a matrix or a vector, but has shape {array.shape}")
    # A routine may fetch such chunks before it runs any program.
    if hasattr(array, "_meta") and is_on_gpu(array._meta) and (client := get_current_client()):
        from lambdapack.runtime.gpu.workers import enable_gpu_transfers

        enable_gpu_transfers(client, with_client=True)
    return MatrixView(array, array.dtype, labels=get_labels(x))


def check_labels(program: ProgramIR, inputs: Sequence[MatrixView]) -> None:
    """Refuse arguments whose labels differ on axes that the program relates.

    A relation does not show which elements are combined, so nothing is reordered.
    """
    groups = {axis: group[0] for group in group_related_axes(program).required for axis in group}
    labels: dict[Any, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for matrix, view in zip(program.inputs, inputs):
        for axis, size, axis_labels in zip(matrix.axes, view.shape, view.labels):
            labels[groups[axis], size][matrix.name].append(axis_labels)
    for by_argument in labels.values():
        for first, second in itertools.combinations(by_argument, 2):
            # Both axes of a square matrix may be related to another's, which need match only one.
            pairs = itertools.product(by_argument[first], by_argument[second])
            if not any(itertools.starmap(have_same_order, pairs)):
                raise create_mismatch_error(f"{first} and {second}", "their values or order differ")


def find_vector_matrices(program: ProgramIR, inputs: Sequence[MatrixView]) -> set[int]:
    """Return the numbers of the matrices that share their column axis with a 1-D input."""
    numbers = [n for n, view in enumerate(inputs) if view.array.ndim == 1 and not view.transposed]
    return _find_matrices_with_columns(program, *numbers)


@functools.lru_cache(maxsize=256)
def _find_matrices_with_columns(program: ProgramIR, *inputs: int) -> set[int]:
    axes = [program.inputs[number].axes[1] for number in inputs]
    return {matrix.number for matrix in program.matrices if matrix.axes and matrix.axes[1] in axes}


#: Returns the loader of a region of an array.
Locator = Callable[[Region], TileLoader]


def create_tile_loader(view: MatrixView, locate: Locator, region: Region) -> TileLoader:
    """Return the loader of a region of `view`, given the locator of its underlying array."""
    loader = locate((region[1], region[0]) if view.transposed else region)
    return ConvertingLoader(loader, view.dtype, view.transposed)


def create_source_locator(source: ArraySource) -> Locator:
    verify = create_verifier(source.paths[0] if source.paths else "an input array")
    return lambda region: verify(
        SourceLoader(*source.crop(region)), (region[0].start, region[1].start)
    )


def create_verifier(description: str) -> Callable[[TileLoader, tuple[int, ...]], TileLoader]:
    """Return a function that wraps the loader of a tile, so that it fails if the values change."""
    if not (client := get_current_client()):
        # Threads never recompute a result.
        return lambda loader, index: loader
    from lambdapack.runtime.worker.input_checksums import InputVerifier

    return InputVerifier(client, description).wrap_loader


class ChunkLocator:
    """Locates regions in an array that is held in chunks of any sizes."""

    def __init__(
        self, chunks: tuple[tuple[int, ...], ...], create_loader: Callable[[int, int], TileLoader]
    ) -> None:
        self._chunks = (*chunks, (1,))[:2]
        self._offsets = [[0, *itertools.accumulate(lengths)] for lengths in self._chunks]
        self._create_loader = create_loader

    def __call__(self, region: Region) -> TileLoader:
        rows, cols = region
        overlaps = itertools.product(*map(_iter_overlaps, self._offsets, region))
        pieces = [
            (
                self._create_loader(i, j),
                (self._chunks[0][i], self._chunks[1][j]),
                (from_rows, from_cols),
                (to_rows, to_cols),
            )
            for (i, from_rows, to_rows), (j, from_cols, to_cols) in overlaps
        ]
        return RetilingLoader((rows.stop - rows.start, cols.stop - cols.start), pieces)


def _iter_overlaps(offsets: list[int], target: slice) -> Iterator[tuple[int, slice, slice]]:
    """Yield each chunk that intersects `target`, with the intersection relative to both."""
    first = bisect.bisect_right(offsets, target.start) - 1
    for i in range(first, bisect.bisect_left(offsets, target.stop)):
        start, stop = max(offsets[i], target.start), min(offsets[i + 1], target.stop)
        if start < stop:
            in_chunk = slice(start - offsets[i], stop - offsets[i])
            yield i, in_chunk, slice(start - target.start, stop - target.start)


def create_block_locator(
    plan: Plan, number: int, view: MatrixView, add_dependency: Callable[[Key, Any], None]
) -> Locator:
    """Locate regions of a local input in blocks of tiles, each sent when it is first needed."""
    array, name, machine = view.array, f"input-{uuid4().hex}", plan.machine
    tile = plan.tiles[number][:: -1 if view.transposed else 1]
    # The transfer of a block should outlast the overhead of its task.
    tile_count = machine.task_overhead * machine.store_rate / (math.prod(tile) * array.itemsize)
    factor = max(1, math.isqrt(int(tile_count)))
    rows, cols = (
        AxisTiling(size, length * factor) for size, length in zip((*array.shape, 1), tile)
    )

    def create_loader(i: int, j: int) -> TileLoader:
        add_dependency((name, i, j), array[(rows.get_slice(i), cols.get_slice(j))[: array.ndim]])
        return DependencyRef((name, i, j))

    return ChunkLocator((rows.lengths, cols.lengths), create_loader)
