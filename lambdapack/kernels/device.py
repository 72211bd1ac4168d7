"""A GPU's rates and free memory, and one clear error for a GPU that is missing or full."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from lambdapack.errors import DeviceError

_INSTALL = "in a clone, run pip install '.[cuda12]' or '.[cuda13]', to match the driver"
_CUDA_ERROR_MEMORY_ALLOCATION = 2


class DeviceRates(NamedTuple):
    """Operations or bytes a second."""

    float64: float
    float32: float
    int8: float
    #: Bytes read plus bytes written in device memory.
    bandwidth: float
    #: Bytes from page-locked host memory.
    link: float


def get_free_bytes() -> int:
    """What CuPy can still allocate on the current GPU."""
    cupy = require_cuda()
    pool, (free, _) = cupy.get_default_memory_pool(), cupy.cuda.runtime.memGetInfo()
    free += pool.free_bytes()
    return min(free, limit - pool.used_bytes()) if (limit := pool.get_limit()) else free


def require_cuda() -> Any:
    """The `cupy` module, once it is known to have a GPU to run on."""
    try:
        import cupy
        from nvmath.bindings import cublas, cusolverDn  # noqa: F401
    except ImportError as error:
        raise DeviceError(f"the GPU needs CuPy and nvmath-python ({error}): {_INSTALL}") from error
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise DeviceError(f"CuPy finds no usable GPU: {error}") from error
    if count == 0:
        raise DeviceError("CuPy finds no usable GPU")
    return cupy


@contextmanager
def translate_device_memory_errors() -> Iterator[None]:
    """Turn CuPy's ways of running out of memory into a `DeviceError`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        failure = DeviceError(
            f"the GPU is out of memory ({error}): free some, lower lambdapack.device-memory, "
            "or use a smaller tile size"
        )
        for note in getattr(error, "__notes__", ()):
            failure.add_note(note)
        raise failure from error


def _is_out_of_memory(error: Exception) -> bool:
    cupy = sys.modules.get("cupy")
    if cupy is None:
        return False
    if isinstance(error, cupy.cuda.runtime.CUDARuntimeError):
        return error.status == _CUDA_ERROR_MEMORY_ALLOCATION
    return isinstance(error, cupy.cuda.memory.OutOfMemoryError)
