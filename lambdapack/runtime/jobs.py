"""Describes a call to the planner."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from lambdapack.ir import ProgramIR
from lambdapack.plan import InputSpec, Job
from lambdapack.plan.memory import reserve_memory
from lambdapack.plan.records import select_recipe
from lambdapack.runtime.execution_context import ExecutionContext
from lambdapack.runtime.gpu import select_device
from lambdapack.runtime.options import CallOptions
from lambdapack.runtime.stores.scratch_sources import StoredMatrix
from lambdapack.runtime.view import MatrixView
from lambdapack.storage import get_source
from lambdapack.transforms import Recipe, as_recipe

_NO_STEPS = Recipe()


def describe_job(
    program: ProgramIR,
    inputs: Sequence[MatrixView],
    scalars: dict[str, Any],
    options: CallOptions,
    context: ExecutionContext,
) -> Job:
    operands, machine = tuple([describe_input(v, v is inputs[0]) for v in inputs]), context.machine
    machine = reserve_memory(machine, *options.held_bytes) if options.held_bytes else machine
    # A result held by workers is recomputed if they die, when a scratch input may be deleted.
    is_persistent = options.checkpoint is not None or (
        machine.cluster and any(isinstance(get_source(v.array), StoredMatrix) for v in inputs)
    )
    recipe = None if options.recipe is None else as_recipe(options.recipe)
    values = tuple(scalars.items())
    fields = program, operands, values, options.tile, recipe or _NO_STEPS, machine, is_persistent
    job = _get_cached_job(repr(values), *fields)
    return select_recipe(select_device(job, options.device, inputs, context.client), recipe)


@functools.lru_cache(maxsize=256)
def _get_cached_job(scalars_repr: str, *fields: Any) -> Job:
    """Return the same object for equal calls, which later caches then match by identity."""
    return Job(*fields)


def describe_input(view: MatrixView, is_first: bool = True) -> InputSpec:
    """The chunks of a vector are omitted unless it `is_first`: it follows the matrix's tiles."""
    if isinstance(view.array, np.ndarray):
        return InputSpec(view.shape, view.dtype)
    if view.is_local:
        return InputSpec(view.shape, view.dtype, on_gpu=True)
    source = get_source(view.array)
    chunks = (source.chunks or ()) if source else view.array.chunksize
    if view.ndim == 1:
        chunks = (chunks[0], 1) if is_first and not source else ()
    return InputSpec(
        view.shape,
        view.dtype,
        "files" if source and source.is_read_by_tasks else "chunks",
        chunks[:: -1 if view.transposed else 1],
        view.on_gpu,
    )
