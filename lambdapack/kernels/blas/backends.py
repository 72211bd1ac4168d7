"""Selects the host's or the GPU's implementation of the BLAS layer from the tiles' type."""

from __future__ import annotations

import functools
from typing import Any

from lambdapack.kernels.blas import host
from lambdapack.kernels.blas.layout import TileLayout
from lambdapack.kernels.device import require_cuda


def get_backend(*layouts: TileLayout) -> Any:
    """Return the module `blas.host` or `blas.cuda`."""
    if any(item.is_on_gpu != layouts[0].is_on_gpu for item in layouts):
        raise TypeError("NumPy and CuPy tiles cannot be mixed in one call")
    return load_cuda() if layouts[0].is_on_gpu else host


@functools.cache
def load_cuda() -> Any:
    """Return the module `blas.cuda`, which imports CuPy."""
    require_cuda()
    from lambdapack.kernels.blas import cuda

    return cuda
