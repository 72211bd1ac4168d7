"""Decides whether arrays are processed in the calling process or by tasks.

Arrays are small if transferring them takes less time than one task. Small arrays are fetched into
the calling process and stay there. Tracing has no effect on the decision.
"""

import math
from collections.abc import Sequence

from lambdapack.config import get_setting
from lambdapack.linalg.arrays import fetch_array
from lambdapack.plan import Machine
from lambdapack.runtime import CallOptions, MatrixView
from lambdapack.runtime.arrays import get_finished_chunks
from lambdapack.runtime.execution_context import get_cached_context, get_known_machine, is_dry_run
from lambdapack.storage import get_source

#: The fraction of the rate of memory or of a link at which an array is gathered and assembled.
GATHER_EFFICIENCY = 0.1
#: A link that has not been measured is assumed to have this fraction of the rate of memory.
DEFAULT_NETWORK_FRACTION = 0.1


def get_local_byte_limit(options: CallOptions) -> float:
    """Return the size below which arrays are small, or 0 if `options` specify how to run."""
    if (
        options.tile
        or options.progress
        or options.recipe is not None
        or options.checkpoint is not None
        or options.device not in (None, "cpu")
        or get_setting("memory") is not None
    ):
        return 0
    read_rate = (get_known_machine() or Machine).read_rate
    return float(get_setting("task-seconds")) * (read_rate * GATHER_EFFICIENCY)


def is_small(views: Sequence[MatrixView], byte_limit: float) -> bool:
    """Whether `views` are nonempty host arrays with a total size below `byte_limit`."""
    sizes = [0 if view.on_gpu else view.array.size * view.dtype.itemsize for view in views]
    return all(sizes) and sum(sizes) < byte_limit


def fetch_small_inputs(
    views: list[MatrixView], byte_limit: float, is_reread: bool
) -> list[MatrixView]:
    """Return `views` as NumPy arrays if they are small, and otherwise unchanged.

    The network's bandwidth lowers the limit, unless `is_reread` says that many passes follow.
    """
    if not is_reread and (machine := get_cached_context().machine).cluster:
        fraction = machine.network_rate / machine.read_rate
        byte_limit *= min(fraction, 1) if math.isfinite(fraction) else DEFAULT_NETWORK_FRACTION
    if not is_small(views, byte_limit):
        return views
    # An array that is passed twice stays one object, by which `einsum` detects a Gram matrix.
    unique_views = {id(view.array): view for view in views}
    values = {key: fetch_array(view.array, view.dtype) for key, view in unique_views.items()}
    return [MatrixView(values[id(view.array)], view.dtype, view.transposed) for view in views]


def should_materialize(a: MatrixView, byte_limit: float) -> bool:
    """Whether each program that reads `a` would recompute it, or send it to the cluster again."""
    if a.is_local:
        # Stored checkpoints have no step for the copy of a matrix with fewer rows.
        is_large = not is_small([a], byte_limit) and a.shape[0] >= 256
        return is_large and get_cached_context().machine.cluster
    source = get_source(a.array)
    # In a dry run, lazy placeholders represent finished chunks.
    return not (source.paths if source else is_dry_run() or get_finished_chunks(a.array))
