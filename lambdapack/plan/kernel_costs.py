"""Predicts the shapes and the time of kernel calls from their kernels' declarations."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from lambdapack.analysis import Environment, Page
from lambdapack.frontend import AxisTiling
from lambdapack.ir import ProgramIR
from lambdapack.plan.call_sites import CallSite
from lambdapack.plan.machine import Machine

Shape = tuple[int, ...]


class CallCost(NamedTuple):
    flops: float
    seconds: float
    shapes: list[Shape]  # of each page written


class CallSample(NamedTuple):
    seconds: float = 0.0
    total_bytes: int = 0  # read and written
    written_bytes: int = 0


class MatrixLayout:
    """The axis tilings and the dtype of each of a program's matrices. Pages have no axes."""

    def __init__(self, program: ProgramIR, environment: Environment) -> None:
        self.tilings = [
            tuple(
                AxisTiling(environment[a.size.code], environment[a.tile.code]) for a in matrix.axes
            )
            for matrix in program.matrices
        ]
        self.shapes = [tuple([axis.size for axis in axes]) for axes in self.tilings]
        self.dtypes = [np.dtype(matrix.dtype.evaluate(environment)) for matrix in program.matrices]

    def get_tile_shape(self, page: Page) -> tuple[int, int]:
        rows, cols = self.tilings[page[0]]
        return rows.get_length(page[-2]), cols.get_length(page[-1])

    def get_tile_region(self, page: Page) -> tuple[slice, slice]:
        rows, cols = self.tilings[page[0]]
        return rows.get_slice(page[-2]), cols.get_slice(page[-1])

    def get_tile_bytes(self, page: Page) -> int:
        return math.prod(self.get_tile_shape(page)) * self.dtypes[page[0]].itemsize

    def get_matrix_bytes(self, matrix: int) -> int:
        return math.prod(self.shapes[matrix]) * self.dtypes[matrix].itemsize


class KernelCostModel:
    def __init__(self, sites: list[CallSite], layout: MatrixLayout, machine: Machine) -> None:
        self._sites, self._layout, self._machine = sites, layout, machine
        widest = np.result_type(np.float32, *(t for t in layout.dtypes if t.kind in "biufc"))
        self.itemsize = widest.itemsize
        self._flop_rate = machine.flop_rate * 8 / widest.itemsize / (2 if widest.kind == "c" else 1)
        self._cache: dict[tuple, CallCost] = {}
        tile_shapes = (tuple(axis.tile for axis in axes) for axes in layout.tilings)
        self.largest_tile = max(tile_shapes, key=math.prod, default=())

    def predict_call(
        self, statement: int, layout: tuple, reads: tuple[Shape, ...], writes: list[Page]
    ) -> CallCost:
        site = self._sites[statement]
        guessed = (
            None if site.kernel.shapes else tuple(self._guess_shape(page, reads) for page in writes)
        )
        key = (statement, layout, reads, guessed)
        if (cost := self._cache.get(key)) is None:
            cost = self._cache[key] = self._compute_cost(site, layout, reads, guessed)
        return cost

    def estimate_call(
        self, statement: int, layout: tuple, reads: tuple[Shape, ...], writes: list[Page]
    ) -> CallCost:
        """As `predict_call`, for approximate shapes, which the kernel's declarations may reject."""
        try:
            return self.predict_call(statement, layout, reads, writes)
        except Exception:
            shapes = [self._guess_shape(page, reads) for page in writes]
            return CallCost(0.0, self._machine.call_overhead, shapes)

    def sample_call(
        self, statement: int, reads: list[Page], writes: list[Page], layout: tuple
    ) -> CallSample:
        """Estimate a kernel call in isolation, assuming that pages are as large as any tile."""
        tilings = self._layout.tilings
        shapes = tuple(
            self._layout.get_tile_shape(page) if tilings[page[0]] else self.largest_tile
            for page in reads
        )
        cost = self.estimate_call(statement, layout, shapes, writes)
        read, written = (sum(map(math.prod, s)) * self.itemsize for s in (shapes, cost.shapes))
        return CallSample(cost.seconds, read + written, written)

    def _guess_shape(self, page: Page, reads: tuple[Shape, ...]) -> Shape:
        if self._layout.tilings[page[0]]:
            return self._layout.get_tile_shape(page)
        return max(reads, key=math.prod, default=())

    def _compute_cost(
        self, site: CallSite, layout: tuple, reads: tuple[Shape, ...], guessed: Any
    ) -> CallCost:
        kernel, machine = site.kernel, self._machine
        args, kwargs = site.build_arguments(layout, reads, lambda shapes, _: shapes)
        largest = max([*reads, *(guessed or ())], key=math.prod, default=())
        # Without declarations, assume a matrix product on the largest tile.
        flops, shapes = 2.0 * math.prod(largest) * min(largest, default=1), guessed
        try:
            if kernel.flops:
                flops = kernel.flops(*args, **kwargs)
            if kernel.shapes:
                shapes = site.flatten_result(layout, kernel.shapes(*args, **kwargs))
        except Exception as error:
            error.add_note(
                f"in what kernel {kernel.name} declares, for tile shapes {reads}\n{site.span}"
            )
            raise
        traffic_bytes = sum(map(math.prod, [*reads, *shapes])) * self.itemsize
        parts = flops / (self._flop_rate * kernel.efficiency), traffic_bytes / machine.read_rate
        # A cluster's rates are measured by BLAS calls, in which reading overlaps with arithmetic.
        seconds = (math.hypot(*parts) if machine.cluster else sum(parts)) + machine.call_overhead
        if flops and (measured_rate := dict(machine.kernel_rates).get(kernel.name)):
            seconds = flops / measured_rate
        return CallCost(flops, seconds, [tuple(shape) for shape in shapes])
