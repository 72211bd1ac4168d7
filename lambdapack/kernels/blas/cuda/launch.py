"""Compiles the CUDA kernels in `sources/`, and queues them on CuPy's current stream."""

from __future__ import annotations

import functools
from importlib import resources
from typing import Any

import cupy
import numpy as np

from lambdapack.kernels.tiles import Tile

#: Names and values of preprocessor macros.
type Macros = tuple[tuple[str, str], ...]

BLOCK_THREADS = 256


def build_source(file_name: str, dtype: np.dtype, macros: Macros = ()) -> str:
    """The text of a file in `sources/`, specialized for elements of `dtype`."""
    real = "float" if dtype.char in "fF" else "double"
    macros = (("REAL", real), ("PARTS", str(count_parts(dtype))), *macros)
    text = resources.files(__package__).joinpath("sources", file_name).read_text(encoding="utf-8")
    return "".join(f"#define {name} {value}\n" for name, value in macros) + text


@functools.cache
def get_kernel(
    file_name: str, name: str, dtype: np.dtype, macros: Macros = (), is_cooperative: bool = False
) -> Any:
    """A kernel, to call with a grid, a block and its arguments. An int is passed as `long long`."""
    return cupy.RawKernel(
        build_source(file_name, dtype, macros), name, enable_cooperative_groups=is_cooperative
    )


def launch_flat(kernel: Any, thread_count: int, *arguments: Any) -> None:
    """Queue a kernel on at least `thread_count` threads, in one dimension."""
    kernel((-(-thread_count // BLOCK_THREADS),), (BLOCK_THREADS,), arguments)


def count_parts(dtype: np.dtype) -> int:
    """The number of real components of an element."""
    return 2 if dtype.kind == "c" else 1


def get_real_strides(matrix: Tile) -> tuple[int, int]:
    """The row and column strides, in real components."""
    size = matrix.itemsize // count_parts(matrix.dtype)
    return matrix.strides[0] // size, matrix.strides[1] // size


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
