"""Finds the plan of a routine's main program by calling the routine with no kernel running."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import dask
import numpy as np
from dask.array.wrap import ones

from lambdapack.algorithms import elementwise, reductions, spectra
from lambdapack.ir import Matrix
from lambdapack.plan import Plan, StorageTier
from lambdapack.runtime.execution_context import ExecutionContext, assume_context
from lambdapack.runtime.stores.scratch_sources import StoredMatrix
from lambdapack.storage import create_lazy_array

#: The passes that copy, scale or check an input before the main program.
PREPARATORY_PROGRAMS = (
    *(elementwise.copy_matrix, elementwise.mirror_triangle, elementwise.take_rows),
    *(elementwise.shift_diagonal, reductions.gather_diagonal, reductions.reduce_entrywise_norm),
    *(spectra.compute_triangle_max_abs, spectra.make_scaled_hermitian),
    spectra.make_initial_iterate,
)


class _MainProgramReached(Exception):
    """Ends a dry run."""


class _StoredOnes(StoredMatrix):
    def _read(self, rows: slice, cols: slice) -> np.ndarray:
        return np.ones((rows.stop - rows.start, cols.stop - cols.start), self.dtype)


def create_placeholder(shape: tuple[int, ...], dtype: np.dtype, chunks: Any = None) -> Any:
    """Return an array of ones that takes no memory: a Dask array if it has `chunks`."""
    if chunks is None:
        return np.broadcast_to(np.ones((), dtype), shape)
    return ones(shape, dtype=dtype, chunks=chunks)


def find_main_plan(call: Callable[[], Any], context: ExecutionContext) -> Plan | None:
    """Return the plan of the first program of `call` that is not preparatory, or else its last."""
    plans: list[Plan] = []

    def skip_program(plan: Plan, gather: bool) -> list[Any]:
        plans.append(plan)
        if not any(plan.job.program is program.ir for program in PREPARATORY_PROGRAMS):
            raise _MainProgramReached
        return [_create_result(plan, result, gather) for result in plan.program.results]

    # Samples of the inputs are read in this process.
    context = replace(context, skip_program=skip_program)
    with dask.config.set(scheduler="sync"), assume_context(context), suppress(_MainProgramReached):
        call()
    return plans[-1] if plans else None


def _create_result(plan: Plan, result: Any, gather: bool) -> Any:
    """Return ones, in the form in which a run of `plan` would return `result`."""
    if not isinstance(result, Matrix):
        is_diagonal = plan.job.program is reductions.gather_diagonal.ir
        return np.ones(min(plan.job.operands[0].shape) if is_diagonal else 1)
    layout, number, is_on_disk = plan.layout, result.number, plan.tier is StorageTier.DISK
    shape, dtype, tilings = layout.shapes[number], layout.dtypes[number], layout.tilings[number]
    shares_memory = not is_on_disk and (plan.is_inline or not plan.machine.cluster)
    if plan.job.is_local and (gather or shares_memory):
        return create_placeholder(shape, dtype)
    if is_on_disk:
        return create_lazy_array(_StoredOnes(shape, dtype, tilings, {}, "", None))
    return create_placeholder(shape, dtype, [axis.lengths for axis in tilings])
