"""The fake's `cupy`: NumPy's functions on device arrays, and a little of `cupy.cuda`."""

import importlib.machinery
import types

import numpy as np
import scipy.linalg

from fake_cupy import streams
from fake_cupy.arrays import OutOfMemoryError, call, device, ndarray, upload
from fake_cupy.raw_kernels import RawKernel

MODULES = {}


def module(name, registry, fallback=None, **members):
    """A module with these members. Any others are `fallback`'s, made to work on the device."""
    result = registry[name] = types.ModuleType(name)
    vars(result).update(members, __spec__=importlib.machinery.ModuleSpec(name, None))

    def missing(member):
        if member.startswith("_") or isinstance(getattr(fallback, member), types.ModuleType):
            raise AttributeError(f"the fake has no {name}.{member}")
        value = getattr(fallback, member)
        if isinstance(value, type) or not callable(value):
            return value
        return lambda *args, **kwargs: call(value, args, kwargs)

    if fallback is not None:
        result.__getattr__ = missing
    return result


def empty(shape, dtype=float, order="C"):
    """Filled with NaN, to show up any use of what was never written."""
    host = np.empty(shape, dtype, order)
    host[...] = np.nan if host.dtype.kind in "fc" else 1
    return ndarray(host)


def array(obj, dtype=None, copy=True, order="K"):
    if isinstance(obj, ndarray):
        return obj.astype(dtype or obj.dtype, order=order, copy=bool(copy))
    return upload(np.array(obj, dtype, order=order))


def asarray(a, dtype=None, order=None, *, blocking=False):
    result = array(a, dtype, copy=False, order=order or "K")
    if blocking:
        streams.current().synchronize()
    return result


def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    return a.get(stream, order, out, blocking) if isinstance(a, ndarray) else np.asarray(a)


def default_rng(seed=None):
    return module("generator", {}, fallback=np.random.default_rng(seed))


def get_array_module(*args):
    return MODULES["cupy"] if any(isinstance(item, ndarray) for item in args) else np


def as_strided(x, shape=None, strides=None):
    view = np.lib.stride_tricks.as_strided(x._values, shape, strides)
    return ndarray(view, base=x._owner)


def trace_swaps(starts, pivots, count):
    rows = starts.copy()
    for j, pivot in enumerate(pivots[:count]):
        rows = np.where(rows == j, pivot, np.where(rows == pivot, j, rows))
    return rows


class ElementwiseKernel:
    """Runs a Python twin of the C source. A test compiles the source and compares the two."""

    def __init__(self, in_params, out_params, operation, name="kernel"):
        self.operation = operation
        self._types = [part.split()[-2] for part in in_params.split(",")]
        self._twin = {"lambdapack_trace_swaps": trace_swaps}[name]

    def __call__(self, *args):
        for value, name in zip(args, self._types, strict=True):
            if isinstance(value, ndarray) and value.dtype != name:
                raise TypeError(f"Type is mismatched. {value.dtype} {name}")
        return call(self._twin, args, {})


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


class Device:
    id, pci_bus_id, compute_capability = 0, "0000:00:00.0", "90"
    attributes = types.MappingProxyType({"CooperativeLaunch": 1, "MultiProcessorCount": 2})

    def __init__(self, device=None):
        if device not in (None, 0):
            raise CUDARuntimeError(101)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        """There is no other device to go back to."""


ndarray.device = Device()


class MemoryPool:
    """It keeps no free blocks, and has no limit."""

    def free_bytes(self):
        return 0

    def free_all_blocks(self):
        """There are none."""

    def get_limit(self):
        return 0


def memory_info():
    total = device.capacity or 80 * 2**30
    return total - device.used, total


def get_current_stream():
    return streams.current()


module(
    "cupy",
    MODULES,
    fallback=np,
    __version__="14.3.0",
    ElementwiseKernel=ElementwiseKernel,
    RawKernel=RawKernel,
    array=array,
    asarray=asarray,
    asnumpy=asnumpy,
    empty=empty,
    get_array_module=get_array_module,
    get_default_memory_pool=lambda: MemoryPool(),
    ndarray=ndarray,
    linalg=module("cupy.linalg", MODULES, fallback=np.linalg),
    random=module("cupy.random", MODULES, default_rng=default_rng),
    lib=module(
        "cupy.lib",
        MODULES,
        stride_tricks=module("cupy.lib.stride_tricks", MODULES, as_strided=as_strided),
    ),
    cuda=module(
        "cupy.cuda",
        MODULES,
        Device=Device,
        Event=streams.Event,
        MemoryPool=MemoryPool,
        Stream=streams.Stream,
        alloc_pinned_memory=lambda size: np.empty(size, np.uint8).data,
        get_current_stream=get_current_stream,
        memory=module("cupy.cuda.memory", MODULES, OutOfMemoryError=OutOfMemoryError),
        runtime=module(
            "cupy.cuda.runtime",
            MODULES,
            CUDARuntimeError=CUDARuntimeError,
            getDevice=lambda: 0,
            getDeviceCount=lambda: 1,
            memGetInfo=memory_info,
        ),
    ),
)
module(
    "cupyx",
    MODULES,
    lapack=module("cupyx.lapack", MODULES, gels=lambda a, b: call(np.linalg.lstsq, (a, b), {})[0]),
    scipy=module(
        "cupyx.scipy", MODULES, linalg=module("cupyx.scipy.linalg", MODULES, fallback=scipy.linalg)
    ),
)
