"""Locates NaN and infinity in an input after a computation has failed.

Such a value always propagates to a pivot or to the solution, where kernels check for it. So a
successful run needs no extra pass over its input.
"""

from typing import Any

import dask
import numpy as np

from lambdapack.kernels.tiles import namespace
from lambdapack.runtime import MatrixView
from lambdapack.runtime.execution_context import is_dry_run
from lambdapack.runtime.worker.loaders import to_matrix
from lambdapack.storage.source import choose_block_shape, iter_regions

#: The first and last diagonal that a routine reads: (-inf, 0) is the lower triangle.
Band = tuple[float, float]
FULL_BAND: Band = (-np.inf, np.inf)


def get_triangle_band(lower: bool, with_diagonal: bool = True) -> Band:
    offset = 0 if with_diagonal else 1
    return (-np.inf, -offset) if lower else (offset, np.inf)


class diagnose_nonfinite_inputs:
    """Replaces a LinAlgError by a ValueError with an index, if one of `inputs` is not finite."""

    # `contextlib.contextmanager` would add a few percent to the smallest calls.
    def __init__(self, **inputs: MatrixView | tuple[MatrixView, Band]) -> None:
        self._inputs = inputs

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, np.linalg.LinAlgError):
            for name, argument in self._inputs.items():
                require_finite(name, *(argument if isinstance(argument, tuple) else (argument,)))


def require_finite(name: str, view: MatrixView, band: Band = FULL_BAND) -> None:
    """Raise ValueError at the first non-finite entry. Indices and `band` refer to `view.array`."""
    if is_dry_run():
        return
    array = view.array
    if view.is_local:
        blocks = iter_regions(array.shape, choose_block_shape(array.shape, array.dtype))
        entries = [_find_first(to_matrix(array)[r], r[0].start, r[1].start, band) for r in blocks]
    else:
        rows, cols = (np.cumsum((0, *lengths)) for lengths in (*array.chunks, (1,))[:2])
        chunks = np.ndenumerate(array.to_delayed().reshape(len(rows) - 1, -1))
        search = dask.delayed(_find_first)
        entries = dask.compute(*(search(chunk, rows[i], cols[j], band) for (i, j), chunk in chunks))
    if first := min(filter(None, entries), default=None):
        index = ", ".join(map(str, first[: array.ndim]))
        raise ValueError(
            f"{name}[{index}] is {first[2]}, and must be finite, not NaN or infinity"
        ) from None


def _find_first(block: Any, top: int, left: int, band: Band) -> tuple[int, int, str] | None:
    """Return the row, column and value of the first non-finite entry of `block` inside `band`."""
    block = to_matrix(block)
    xp = namespace(block)
    rows, cols = xp.nonzero(~xp.isfinite(block))
    diagonals = (cols + left) - (rows + top)
    inside = xp.flatnonzero((diagonals >= band[0]) & (diagonals <= band[1]))
    if not inside.size:
        return None
    i, j = int(rows[inside[0]]), int(cols[inside[0]])
    return int(top + i), int(left + j), str(block[i, j])
