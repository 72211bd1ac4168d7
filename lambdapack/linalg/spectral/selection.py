"""Selects one LAPACK call or a tiled algorithm for a decomposition."""

from contextlib import AbstractContextManager

import numpy as np

from lambdapack.algorithms import bands
from lambdapack.kernels.spectra import fits_workspace
from lambdapack.linalg.context import RoutineContext
from lambdapack.plan.memory import fits_copies
from lambdapack.plan.rules import DECOMPOSITION_COSTS, choose_band_recipe, is_one_call_faster
from lambdapack.programs import Program
from lambdapack.runtime import MatrixView, describe_input
from lambdapack.runtime.execution_context import get_cached_context
from lambdapack.runtime.gpu import get_device_budget

#: Above this order, the size of LAPACK's workspace approaches the limit of 32-bit integers.
MAX_LAPACK_ORDER = 20_000


def fits_one_lapack_call(context: RoutineContext, a: MatrixView, routine: str) -> bool:
    """Whether one worker, and its GPU if one is used, can hold what `routine` needs for `a`."""
    operand, copy_count = describe_input(a), DECOMPOSITION_COSTS[routine].copy_count
    if min(a.shape) > MAX_LAPACK_ORDER:
        return False
    if context.on_gpu:
        # CuPy makes one more copy than LAPACK, but its SVD has a smaller workspace.
        required_bytes = min(copy_count + 1, 5) * operand.nbytes
        if required_bytes > get_device_budget(context.inputs, get_cached_context().client):
            return False
    return fits_copies(operand, copy_count, context.machine)


def should_call_lapack(context: RoutineContext, a: MatrixView, routine: str) -> bool:
    """Whether one LAPACK call, and not a tiled algorithm, should compute `routine` of `a`.

    `a` is not wide. On a GPU, one call is always the faster.
    """
    kernel_name = {"eigh": "eigh", "svd": "svd", "polar": "svd"}.get(routine)  # if it has vectors
    if kernel_name and not fits_workspace(kernel_name, a.shape, a.dtype, context.on_gpu):
        return False
    if context.tile_size is not None:
        return bool(kernel_name) and max(a.shape) <= context.tile_size
    is_faster = context.on_gpu or is_one_call_faster(routine, describe_input(a), context.machine)
    return is_faster and fits_one_lapack_call(context, a, routine)


def use_single_tile(
    context: RoutineContext, a: MatrixView, condition: bool
) -> AbstractContextManager[None]:
    """If `condition` holds, keep a local `a` off the cluster in the steps around a LAPACK call."""
    tile = max(a.shape) if condition and a.is_local else context.options.tile
    return context.override_options(tile=tile)


def run_band_reduction(context: RoutineContext, program: Program, a: MatrixView) -> np.ndarray:
    """Return the values that a `program` of `algorithms.bands` computes."""
    band, recipe = choose_band_recipe(a.shape[1], bands.DEFAULT_BANDWIDTH, context.machine)
    given = context.options.recipe
    return context.run_to_host(program, a, band, recipe=recipe if given is None else given)
