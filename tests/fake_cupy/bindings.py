"""The fake's cuBLAS and cuSOLVER: they check each argument, then call the host's LAPACK."""

import ctypes
import enum
import itertools
import threading

import numpy as np

from fake_cupy.arrays import DEVICE_OFFSET, device
from fake_cupy.cupy import get_current_stream, module
from lambdapack.kernels.blas.capsules import load_routine
from lambdapack.kernels.blas.layout import PREFIXES, get_routine_name

MODULES = {}

Operation = enum.IntEnum("Operation", {"N": 0, "T": 1, "C": 2})
FillMode = enum.IntEnum("FillMode", {"LOWER": 0, "UPPER": 1})
SideMode = enum.IntEnum("SideMode", {"LEFT": 0, "RIGHT": 1})
DiagType = enum.IntEnum("DiagType", {"NON_UNIT": 0, "UNIT": 1})

ComputeType = enum.IntEnum("ComputeType", {"COMPUTE_32F": 68, "COMPUTE_32I": 72})
GemmAlgo = enum.IntEnum("GemmAlgo", {"DEFAULT": -1})

_OPTIONS = {"side": SideMode, "uplo": FillMode, "diag": DiagType}
_OPTIONS |= dict.fromkeys(["trans", "transa", "transb"], Operation)
_DEVICE_POINTERS = {"a", "b", "c", "x", "y", "tau", "workspace", "dev_ipiv", "dev_info"}

#: nvmath's parameters after the handle. A test compares them with the real package's.
CUBLAS = {
    "geam": "transa transb m n alpha a lda beta b ldb c ldc",
    "gemm": "transa transb m n k alpha a lda b ldb beta c ldc",
    "gemv": "trans m n alpha a lda x incx beta y incy",
    "herk": "uplo trans n k alpha a lda beta c ldc",
    "trmm": "side uplo trans diag m n alpha a lda b ldb c ldc",
    "trsm": "side uplo trans diag m n alpha a lda b ldb",
    "trsv": "uplo trans diag n a lda x incx",
    "gemm_strided_batched": "transa transb m n k alpha a lda stride_a b ldb stride_b beta c ldc "
    "stride_c batch_count",
}
CUSOLVER = {
    "geqrf": "m n a lda tau workspace lwork dev_info",
    "geqrf_buffer_size": "m n a lda",
    "getrf": "m n a lda workspace dev_ipiv dev_info",
    "getrf_buffer_size": "m n a lda",
    "potrf": "uplo n a lda workspace lwork dev_info",
    "potrf_buffer_size": "uplo n a lda",
}
_NOT_IN_FORTRAN = {"trmm": ["c", "ldc"], "getrf": ["workspace"], "potrf": ["workspace", "lwork"]}

_handle_numbers = itertools.count(1)


class Library:
    """One library's handles. Each must stay in its thread, and follow the current stream."""

    def __init__(self):
        self.handles = {}

    def create(self):
        handle = next(_handle_numbers)
        self.handles[handle] = (threading.get_ident(), 0)
        return handle

    def destroy(self, handle):
        del self.handles[handle]

    def set_stream(self, handle, stream_id):
        self.handles[handle] = (self.handles[handle][0], stream_id)

    def gemm_strided_batched_ex(
        self, handle, transa, transb, m, n, k, alpha, a, atype, lda, stride_a, b, btype, ldb,
        stride_b, beta, c, ctype, ldc, stride_c, batch_count, compute_type, algo,
    ):  # fmt: skip
        """In the two forms that we use, with the alignment that tensor cores need."""
        assert self.handles[handle] == (threading.get_ident(), get_current_stream().ptr)
        assert (transa, transb, btype) == (Operation.T, Operation.N, atype)
        factor_type, sum_type = {(3, 10, 72): "bi", (14, 0, 68): "Hf"}[atype, ctype, compute_type]
        assert [_view_memory(x, (1,), (1,), sum_type)[0] for x in (alpha, beta)] == [1, 0]
        assert not any(x % 16 for x in (m, n, k, a, b, c, lda, ldb, ldc)) and k < 2**17

        def view_planes(pointer, shape, strides, dtype):
            assert pointer >= DEVICE_OFFSET
            return _view_memory(
                pointer - DEVICE_OFFSET, (batch_count, *shape), (*strides, 1), dtype
            )

        factors = (
            view_planes(b, (n, k), (stride_b, ldb), factor_type),
            view_planes(a, (m, k), (stride_a, lda), factor_type),
        )
        if factor_type == "H":
            factors = [(x.astype("uint32") << 16).view("float32") for x in factors]
        left, right = (x.astype(float) for x in factors)
        view_planes(c, (n, m), (stride_c, ldc), sum_type)[...] = left @ right.mT
        device.count(tensor_core_products=1)

    def members(self, table, *untyped):
        typed = {
            get_routine_name(name, dtype): self._function(name, dtype, parameters.split())
            for name, parameters in table.items()
            for dtype in PREFIXES
        }
        names = ("create", "destroy", "set_stream", *untyped)
        return typed | {name: getattr(self, name) for name in names}

    def _function(self, name, dtype, parameters):
        def function(handle, *values):
            assert self.handles[handle] == (threading.get_ident(), get_current_stream().ptr)
            given = dict(zip(parameters, values, strict=True))
            arguments = {key: _to_fortran(key, value) for key, value in given.items()}
            if name.endswith("_buffer_size"):
                return 32 * given["n"]
            if name == "gemm_strided_batched":
                gemm = self._function("gemm", dtype, names := CUBLAS["gemm"].split())
                for index in range(given["batch_count"]):
                    offsets = {
                        key: index * given[f"stride_{key}"] * dtype.itemsize for key in "abc"
                    }
                    gemm(
                        handle,
                        *(
                            given[key] + offsets[key] if key in offsets else given[key]
                            for key in names
                        ),
                    )
                return None
            if name == "geam":
                return _copy_matrix(dtype, **arguments)
            if name == "trmm":
                assert (given["c"], given["ldc"]) == (given["b"], given["ldb"])
            for key in _NOT_IN_FORTRAN.get(name, []):
                del arguments[key]
            target = load_routine(name, dtype)
            target.function(*map(_by_reference, arguments.values(), target.parameters))

        function.parameters = ["handle", *parameters]
        return function


def _view_memory(address, shape, strides, dtype):
    """`strides` are in elements."""
    size = np.dtype(dtype).itemsize
    extent = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides))
    memory = (ctypes.c_char * (extent * size)).from_address(address)
    return np.ndarray(shape, dtype, memory, strides=[stride * size for stride in strides])


def _copy_matrix(dtype, transa, transb, m, n, alpha, a, lda, beta, b, ldb, c, ldc):
    """geam, which BLAS lacks, in the one form that we use."""

    def matrix(pointer, rows, cols, leading):
        return _view_memory(pointer.value, (rows, cols), (1, leading), dtype)

    assert (transb, b.value, ldb) == ("N", c.value, ldc)
    assert (matrix(alpha, 1, 1, 1), matrix(beta, 1, 1, 1)) == (1, 0)
    matrix(c, m, n, ldc)[...] = matrix(a, n, m, lda).T if transa == "T" else matrix(a, m, n, lda)


def _to_fortran(name, value):
    assert isinstance(value, int), f"{name} is {value!r}"
    if name in _OPTIONS:
        assert isinstance(value, _OPTIONS[name]), f"{name} is {value!r}"
        return value.name[0]
    if name in _DEVICE_POINTERS:
        assert value >= DEVICE_OFFSET, f"{name} is not on the device"
        return ctypes.c_void_p(value - DEVICE_OFFSET)
    if name in ("alpha", "beta"):
        assert value < DEVICE_OFFSET, f"{name} is not on the host"
        return ctypes.c_void_p(value)
    assert (name.startswith(("ld", "inc"))) <= value < 2**31, f"{name} is {value}"
    return value


def _by_reference(value, dtype):
    return value if isinstance(value, ctypes.c_void_p) else np.array(value, dtype).tobytes()


class cuBLASError(Exception):
    pass


class cuSOLVERError(Exception):
    pass


module(
    "nvmath",
    MODULES,
    bindings=module(
        "nvmath.bindings",
        MODULES,
        cublas=module(
            "nvmath.bindings.cublas",
            MODULES,
            cuBLASError=cuBLASError,
            **{option.__name__: option for option in _OPTIONS.values()},
            ComputeType=ComputeType,
            GemmAlgo=GemmAlgo,
            **Library().members(CUBLAS, "gemm_strided_batched_ex"),
        ),
        cusolver=module("nvmath.bindings.cusolver", MODULES, cuSOLVERError=cuSOLVERError),
        cusolverDn=module("nvmath.bindings.cusolverDn", MODULES, **Library().members(CUSOLVER)),
    ),
)
