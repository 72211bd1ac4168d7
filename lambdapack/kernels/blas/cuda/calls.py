"""Queues cuBLAS and cuSOLVER calls on CuPy's current stream. Nothing here waits for the device."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np
from nvmath.bindings import cublas, cusolver, cusolverDn

from lambdapack.errors import DeviceError
from lambdapack.kernels.blas.layout import BlasOperand, get_routine_name
from lambdapack.kernels.tiles import Tile, is_on_gpu

#: cuSOLVER counts a matrix's elements, and its workspace, in 32 bits. This leaves it a margin.
MAX_SOLVER_ELEMENTS = 2**30 + 2**29

_TRANS = {"N": cublas.Operation.N, "T": cublas.Operation.T, "C": cublas.Operation.C}
_UPLO = {"L": cublas.FillMode.LOWER, "U": cublas.FillMode.UPPER}
_SIDE = {"L": cublas.SideMode.LEFT, "R": cublas.SideMode.RIGHT}
_DIAG = {"N": cublas.DiagType.NON_UNIT, "U": cublas.DiagType.UNIT}

#: cuBLAS takes Fortran's arguments in Fortran's order: options, then sizes, then scalars and tiles.
#: For each routine, the meaning of its options and the number of its sizes.
_ROUTINES = {
    "geam": ((_TRANS, _TRANS), 2),
    "gemm": ((_TRANS, _TRANS), 3),
    "gemv": ((_TRANS,), 2),
    "herk": ((_UPLO, _TRANS), 2),
    "trmm": ((_SIDE, _UPLO, _TRANS, _DIAG), 2),
    "trsm": ((_SIDE, _UPLO, _TRANS, _DIAG), 2),
    "trsv": ((_UPLO, _TRANS, _DIAG), 1),
}


class _Handle:
    """A library's context, destroyed when its thread ends."""

    def __init__(self, library: Any) -> None:
        try:
            self.pointer = library.create()
        except (RuntimeError, cublas.cuBLASError, cusolver.cuSOLVERError) as error:
            raise DeviceError(
                f"cannot start {library.__name__}: it is not installed, "
                f"or the GPU is out of memory ({error})"
            ) from error
        weakref.finalize(self, library.destroy, self.pointer).atexit = False


class _Handles(threading.local):
    """A handle has one stream and one workspace, so threads cannot share it."""

    def __init__(self) -> None:
        self.by_library: dict[tuple[Any, int], _Handle] = {}

    def get_current(self, library: Any, tiles: Sequence[Tile]) -> int:
        device = cupy.cuda.runtime.getDevice()
        for tile in tiles:
            if tile.device.id != device:
                raise DeviceError(f"a tile is on GPU {tile.device.id}, but GPU {device} is current")
        if (library, device) not in self.by_library:
            self.by_library[library, device] = _Handle(library)
        handle = self.by_library[library, device].pointer
        library.set_stream(handle, cupy.cuda.get_current_stream().ptr)
        return handle


_handles = _Handles()


def bind_call(name: str, dtype: np.dtype, arguments: Sequence[Any]) -> Callable[..., None]:
    """Translate a Fortran BLAS call once. The returned function takes a tile for each operand."""
    function = getattr(cublas, get_routine_name(name, dtype))
    options, size_count = _ROUTINES[name]
    leading = [meaning[letter] for meaning, letter in zip(options, arguments)]
    leading += arguments[len(options) : len(options) + size_count]
    is_real = dtype.kind == "f" or name == "herk"
    trailing = [
        item if isinstance(item, BlasOperand) else _create_scalar(item, dtype, is_real)
        for item in arguments[len(leading) :]
    ]
    if name == "trmm":  # cuBLAS writes the product to a third matrix, which may be b.
        trailing.append(trailing[-1])

    def run(*tiles: Tile) -> None:
        values = leading.copy()
        for item in trailing:
            if isinstance(item, BlasOperand):
                values += [tiles[item.position].data.ptr, item.leading]
            else:
                values.append(item.ctypes.data)
        function(_handles.get_current(cublas, tiles), *values)

    return run


def _create_scalar(value: complex, dtype: np.dtype, is_real: bool) -> np.ndarray:
    """Return `value` as a host array, since cuBLAS takes scalars by pointer."""
    if is_real and value.imag:
        raise ValueError(f"expected a real scalar, found {value}")
    return np.array(value.real, np.finfo(dtype).dtype) if is_real else np.array(value, dtype)


#: For each type of factor that tensor cores take: its `cudaDataType_t`, and that of the products,
#: the type of the sums and cuBLAS's name for it. CuPy has no bfloat16, so uint16 stands for it.
_TENSOR_CORE_TYPES = {
    "int8": (3, 10, "int32", cublas.ComputeType.COMPUTE_32I),
    "uint16": (14, 0, "float32", cublas.ComputeType.COMPUTE_32F),
}


def multiply_planes(products: Tile, left: Tile, right: Tile) -> None:
    """products[l] ← left[l] right[l]ᵀ on tensor cores, for row-major int8 or bfloat16 planes."""
    factor_type, product_type, sum_type, compute_type = _TENSOR_CORE_TYPES[left.dtype.name]
    one, zero = np.ones((), sum_type), np.zeros((), sum_type)

    def describe(planes: Tile, data_type: int) -> tuple[int, ...]:
        plane_stride, row_stride = (stride // planes.itemsize for stride in planes.strides[:2])
        return planes.data.ptr, data_type, row_stride, plane_stride

    count, rows, cols = products.shape
    cublas.gemm_strided_batched_ex(
        _handles.get_current(cublas, (products, left, right)),
        *(_TRANS["T"], _TRANS["N"], cols, rows, left.shape[2]),
        *(one.ctypes.data, *describe(right, factor_type), *describe(left, factor_type)),
        *(zero.ctypes.data, *describe(products, product_type)),
        *(count, compute_type, cublas.GemmAlgo.DEFAULT),
    )


def compute_batched_grams(
    grams: Tile, factor: Tile, operation: str, leading: int, step: int
) -> None:
    """Column-major grams[l] ← xₗ xₗᴴ, for consecutive ranges xₗ of `step` columns of op(factor)."""
    one, zero = np.ones((), grams.dtype), np.zeros((), grams.dtype)
    count, order, _ = grams.shape
    operations = ("N", "C") if operation == "N" else ("C", "N")
    operand = factor.data.ptr, leading, step * (leading if operation == "N" else 1)
    getattr(cublas, get_routine_name("gemm_strided_batched", grams.dtype))(
        _handles.get_current(cublas, (grams, factor)),
        *(_TRANS[letter] for letter in operations),
        *(order, order, step, one.ctypes.data, *operand, *operand),
        *(zero.ctypes.data, grams.data.ptr, order, order * order, count),
    )


def call_cusolver(name: str, dtype: np.dtype, *arguments: Any) -> Any:
    """Call a cuSOLVER routine by its untyped name, with CuPy arrays in place of pointers."""
    handle = _handles.get_current(cusolverDn, [item for item in arguments if is_on_gpu(item)])
    values = [item.data.ptr if is_on_gpu(item) else item for item in arguments]
    return getattr(cusolverDn, get_routine_name(name, dtype))(handle, *values)


def allocate_workspace(name: str, dtype: np.dtype, *arguments: Any) -> Tile:
    """Allocate a routine's workspace. CuPy's pool reuses it only later in the same stream."""
    return cupy.empty(max(1, call_cusolver(f"{name}_buffer_size", dtype, *arguments)), dtype)
