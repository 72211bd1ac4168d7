"""Which of the GPU's optional fast paths a call may take, and in how much memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from lambdapack.config import get_setting
from lambdapack.kernels.blas.layout import PREFIXES
from lambdapack.kernels.tiles import Tile, is_on_gpu


@dataclass(frozen=True)
class GpuPolicy:
    #: The setting `gpu-acceleration`, as the caller of a run has it.
    is_accelerated: bool
    #: The device memory that one call may add. None, outside a run, is half of what is free.
    workspace_bytes: float | None = None
    #: Whether to emulate products even where the cost model predicts no gain.
    is_forced: bool = False


_policy: ContextVar[GpuPolicy | None] = ContextVar("gpu_policy", default=None)


def get_policy() -> GpuPolicy:
    return _policy.get() or GpuPolicy(bool(get_setting("gpu-acceleration")))


@contextmanager
def override_policy(**changes: Any) -> Iterator[None]:
    """Replace fields of this thread's `GpuPolicy` inside the block."""
    token = _policy.set(replace(get_policy(), **changes))
    try:
        yield
    finally:
        _policy.reset(token)


def is_accelerated(tile: Tile) -> bool:
    """Whether the fast paths are on, and `tile` is a nonempty CuPy matrix of a BLAS type."""
    is_matrix = is_on_gpu(tile) and tile.ndim == 2 and tile.size > 0 and tile.dtype in PREFIXES
    return is_matrix and get_policy().is_accelerated
