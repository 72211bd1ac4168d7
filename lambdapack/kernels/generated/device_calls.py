"""Calls a function that was written for NumPy on CuPy tiles."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np

from lambdapack.kernels.definition import Kernel
from lambdapack.kernels.generated.tuned import get_library_name
from lambdapack.kernels.tiles import is_on_gpu, to_gpu, to_host


def call_on_gpu(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call CuPy's function of the same name, or else `function` on host copies of the tiles."""
    if _contains_gpu_tile([*args, *kwargs.values()]):
        module, _, name = get_library_name(function).rpartition(".")
        if module == "builtins":
            return function(*args, **kwargs)
        if isinstance(function, Kernel) and not function.on_host:
            return function(
                *_map_arrays(lambda x: x if x.ndim else _download_value(x), args), **kwargs
            )
        if module in ("numpy", "numpy.linalg", "numpy.fft"):
            import cupyx

            # CuPy lacks some functions and some keywords, and by default ignores LAPACK's status.
            with suppress(AttributeError, NotImplementedError, TypeError):
                path = ".".join([*module.split(".")[1:], name])
                with cupyx.errstate(linalg="raise"):
                    return attrgetter(path)(sys.modules["cupy"])(*args, **kwargs)
        args = _map_arrays(_download_value, args)
        kwargs = {key: _map_arrays(_download_value, value) for key, value in kwargs.items()}
    return upload_arrays(function(*args, **kwargs))


def upload_arrays(value: Any) -> Any:
    return _map_arrays(to_gpu, value)


def _download_value(value: Any) -> Any:
    """CuPy's reductions return arrays with no axes, where NumPy's return numbers."""
    return to_host(value)[()] if is_on_gpu(value) else value


def _contains_gpu_tile(value: Any) -> bool:
    is_sequence = isinstance(value, list | tuple)
    return any(map(_contains_gpu_tile, value)) if is_sequence else is_on_gpu(value)


def _map_arrays(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        make_sequence = getattr(value, "_make", type(value))
        return make_sequence(_map_arrays(function, item) for item in value)
    return function(value) if isinstance(value, np.ndarray) or is_on_gpu(value) else value
