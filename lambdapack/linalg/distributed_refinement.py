"""Steps of iterative refinement whose matrices and vectors stay on a cluster's workers."""

import math
from typing import Any

import numpy as np

from lambdapack.algorithms import refinement
from lambdapack.kernels.refinement import StepReport
from lambdapack.linalg.arrays import join_columns
from lambdapack.linalg.condition import create_probe
from lambdapack.linalg.context import RoutineContext
from lambdapack.linalg.distribution import choose_stack_layout, run_in_memory
from lambdapack.linalg.structures import LinearSystem
from lambdapack.plan import Machine
from lambdapack.plan.tiling import align_to_chunks
from lambdapack.programs import Program
from lambdapack.runtime import MatrixView
from lambdapack.runtime.jobs import describe_input


class DistributedRefinement:
    """Refines the solution of a x = b and of a probe. Each worker holds about one block of rows.

    The methods that start it take the first steps, or return False if that does not fit in memory.
    """

    report: StepReport
    step_count = refinement.FIRST_STEP_COUNT

    def __init__(self, context: RoutineContext, a: MatrixView, b: MatrixView) -> None:
        self._context, self.a, self._b = context, a, b
        n = a.shape[0]
        self._columns = MatrixView(join_columns(b.matrix, create_probe(n, a.dtype)), a.dtype)
        # A tile that spans parts of several chunks delays the start until those have been moved.
        chunks = max(describe_input(a).chunks, default=0), True
        self._block = (align_to_chunks(-(-n // context.machine.workers), n, chunks),) * 2
        self._has_unit_diagonal = True
        #: The matrices that `refine_solution` takes, of which the last two are x and its residual.
        self._matrices: list[Any] = []

    def factor_and_start(self, single: MatrixView) -> bool:
        """Factor a general matrix in the same program. Also returns False if stacks are slower."""
        if not (layout := choose_stack_layout(self._context, single)):
            return False
        program, indices = refinement.factor_and_start_refinement, np.zeros(single.shape[0])
        return self._run_first_steps(program, single, layout.tile, indices, layout.class_count)

    def start_from_factors(self, system: LinearSystem) -> bool:
        (factors, indices), part = system.get_factors(), system.stored_part
        self._has_unit_diagonal = part == "whole"
        return self._run_first_steps(
            refinement.start_refinement, factors, self._block, indices, part
        )

    def _run_first_steps(
        self, program: Program, first: MatrixView, tile: Any, indices: np.ndarray, scalar: Any
    ) -> bool:
        arguments = first, self.a, indices.astype(np.int32)[:, None], self._columns, scalar
        tiles = tile, self._block, (len(indices), 1), self._columns.shape
        if results := run_in_memory(self._context, program, *arguments, tile=tiles):
            *self._matrices, self.report = results
        return bool(results)

    def take_steps(self, count: int = 2) -> None:
        self.step_count += count
        n, arguments = self.a.shape[0], (*self._matrices, self._has_unit_diagonal, count)
        tiles = self._block, (self._block[0], n), (n, 1), *[self._columns.shape] * 3
        *self._matrices[-2:], self.report = self._context.run_program(
            refinement.refine_solution, *arguments, tile=tiles
        )

    def get_solution(self) -> Any:
        x = self._matrices[-2]
        return x[:, 0] if self._b.ndim == 1 else x[:, :-1]


def predict_overhead_seconds(
    machine: Machine, vector_shape: tuple[int, int], part_count: int, step_count: int
) -> float:
    """Return the time to distribute a matrix by rows and take `step_count` steps.

    `part_count` is 2 for complex numbers, and otherwise 1.
    """
    (n, column_count), workers = vector_shape, machine.workers
    row_bytes = 8 * part_count * n * n / workers
    # On the critical path are two substitutions in single precision, and then a residual.
    flops = 5 * part_count**2 * n * n * column_count / workers
    kernel_seconds = max(flops / machine.flop_rate, 2.5 * row_bytes / machine.read_rate)
    vector_bytes = 8 * part_count * n * column_count * (3 + math.log2(workers))
    message_seconds = machine.predict_transfer_seconds(vector_bytes, 2 * workers + 4)
    step_seconds = kernel_seconds + message_seconds + workers * machine.task_overhead / 2
    return machine.predict_transfer_seconds(row_bytes, workers) + step_count * step_seconds
