"""Measures a GPU's rates, once for each process."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial

import cupy
import numpy as np
from nvmath.bindings import cublas

from lambdapack.kernels.blas.cuda.calls import bind_call, multiply_planes
from lambdapack.kernels.blas.layout import get_layout
from lambdapack.kernels.device import DeviceRates, get_free_bytes

#: Large enough to fill any current GPU, in about 200 MB and 10 ms.
_ORDER = 2048

_measured_rates: dict[int, DeviceRates] = {}
_lock = threading.Lock()


def get_device_rates() -> DeviceRates:
    """The rates of the current GPU."""
    device = cupy.cuda.runtime.getDevice()
    with _lock:
        if device not in _measured_rates:
            if get_free_bytes() < 64 * _ORDER**2:  # Rates this low are not kept.
                return measure_rates(_ORDER // 16)
            _measured_rates[device] = measure_rates(_ORDER)
        return _measured_rates[device]


def measure_rates(order: int) -> DeviceRates:
    # No kernel of CuPy's is used, since compiling one takes far longer than all the measurements.
    block = np.random.default_rng(0).standard_normal((order // 8, order))
    pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(block.nbytes), block.dtype, block.size)
    pinned = pinned.reshape(block.shape)
    pinned[...] = block
    source, target = (cupy.empty((3 * order, order)) for _ in range(2))

    def upload() -> None:
        for start in range(0, len(source), len(block)):
            source[start : start + len(block)].set(pinned)

    link_rate = source.nbytes / _time_call(upload)
    bandwidth = 2 * source.nbytes / _time_call(partial(cupy.copyto, target, source))
    rates = []
    for dtype in map(np.dtype, ("float64", "float32")):
        # Any bit pattern takes the same time, so the float64 values serve for every type.
        a, c = (x.view(dtype).reshape(-1, order)[:order] for x in (source, target))
        operands = get_layout(a).describe_input(1, dtype), get_layout(c).describe_output(0)
        sizes = (order,) * 3
        gemm = bind_call(
            "gemm", dtype, ("N", "N", *sizes, 1, operands[0], operands[0], 0, operands[1])
        )
        rates.append(2 * order**3 / _time_call(partial(gemm, c, a)))
    planes = source.view("int8").reshape(6, order, 4 * order)
    products = target.view("int32").reshape(6, order, order)
    try:
        int8_rate = 48 * order**3 / _time_call(partial(multiply_planes, products, planes, planes))
    except cublas.cuBLASError:  # The GPU has no int8 products.
        int8_rate = 0.0
    return DeviceRates(rates[0], rates[1], int8_rate, bandwidth, link_rate)


def _time_call(call: Callable[[], None]) -> float:
    """The least of several times on the device, since the first loads code."""
    events = [cupy.cuda.Event() for _ in range(5)]
    events[0].record()
    for event in events[1:]:
        call()
        event.record()
    events[-1].synchronize()
    return min(map(cupy.cuda.get_elapsed_time, events[:-1], events[1:])) / 1000
