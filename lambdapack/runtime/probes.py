"""Measures the arithmetic, memory and network rates of the process in which it runs."""

from __future__ import annotations

import asyncio
import functools
import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from lambdapack.kernels import gemm
from lambdapack.kernels.threads import blas_threads, raise_blas_threads

if TYPE_CHECKING:
    from distributed import Worker

#: Rates by the name of their field in `Machine`.
RateValues = dict[str, float]
#: Takes a size in flops or bytes. Returns the nearest feasible size, and a function that processes
#: that much and returns the seconds that it took.
Probe = Callable[[float], tuple[float, Callable[[], float]]]

#: The duration of a measurement of GEMM or of a link. One of memory takes a quarter of this.
MEASURING_SECONDS = 0.04
#: The number of samples that the problem size is chosen for.
SAMPLE_COUNT = 5
#: The limits on GEMM's order, and on the bytes of the other probes of all threads together.
MAX_ORDER, MAX_PROBE_BYTES = 1024, 2**24
#: A peer that takes longer than this to answer is busy or dead.
PEER_TIMEOUT_SECONDS = 1


def measure_rate(probe: Probe, max_size: float, duration: float) -> float:
    """Return the median rate of `probe`, at a size for which about five samples take `duration`."""
    target_seconds, requested_size = duration / SAMPLE_COUNT, min(2**14, max_size)
    while True:
        size, run_sample = probe(requested_size)
        times: list[float] = []
        while len(times) < 3 or sum(times) < duration:
            times.append(max(run_sample(), 1e-9))
            # This is tested after each sample, since a preempted one may have seemed long enough.
            seconds = statistics.median_low(times)
            if seconds < 0.6 * target_seconds and requested_size < max_size:
                break
            if len(times) >= 10 * SAMPLE_COUNT:
                return size / seconds
        else:
            return size / statistics.median(times)
        requested_size = min(requested_size * min(4, target_seconds / seconds), max_size)


def measure_flop_rate(
    thread_count: int, max_order: int = MAX_ORDER, duration: float = MEASURING_SECONDS
) -> RateValues:
    """Return one thread's rate of float64 GEMM, while `thread_count` threads run it."""
    return {"flop_rate": _measure_on_threads(_probe_gemm, 2 * max_order**3, duration, thread_count)}


def measure_memory_rates(thread_count: int) -> RateValues:
    """Return one thread's rates of reading and copying, while `thread_count` threads do so."""
    limits = MAX_PROBE_BYTES / thread_count, MEASURING_SECONDS / 4, thread_count
    return {
        "read_rate": _measure_on_threads(_probe_read, *limits),
        "copy_rate": _measure_on_threads(_probe_copy, *limits),
    }


async def load_blas(dask_worker: Worker) -> RateValues:
    """Load the libraries beforehand, which would disturb the other workers of this host."""

    def run_first_call() -> RateValues:
        with blas_threads(1):
            _probe_gemm(1)[1]()
        return {}

    return await asyncio.to_thread(run_first_call)


async def measure_worker_flop_rate(dask_worker: Worker) -> RateValues:
    return await asyncio.to_thread(measure_flop_rate, dask_worker.state.nthreads)


async def measure_worker_memory_rates(dask_worker: Worker) -> RateValues:
    return await asyncio.to_thread(measure_memory_rates, dask_worker.state.nthreads)


async def measure_worker_threaded_rate(dask_worker: Worker) -> RateValues:
    """Return the rate of one GEMM on all of the worker's threads, if it has several."""

    def measure_threaded() -> RateValues:
        with blas_threads(1), raise_blas_threads(thread_count):
            rate = measure_rate(_probe_gemm, 2 * (2 * MAX_ORDER) ** 3, MEASURING_SECONDS)
        return {"threaded_flop_rate": rate}

    thread_count = dask_worker.state.nthreads
    return await asyncio.to_thread(measure_threaded) if thread_count > 1 else {}


async def measure_worker_link(peer: str, dask_worker: Worker) -> RateValues:
    """Return the rate and latency of the link to the worker `peer`, if that answers."""
    with suppress(OSError):  # This includes `TimeoutError`.
        comm = await asyncio.wait_for(dask_worker.rpc.connect(peer), PEER_TIMEOUT_SECONDS)
        try:
            return await _measure_link(comm)
        finally:
            comm.abort()  # A timeout may have left a reply unread.
            dask_worker.rpc.reuse(peer, comm)
    return {}


async def _measure_link(comm: Any) -> RateValues:
    from distributed.protocol import to_serialize

    async def time_round_trip(payload: np.ndarray | None = None) -> float:
        start = time.perf_counter()
        async with asyncio.timeout(PEER_TIMEOUT_SECONDS):
            if payload is not None:
                await comm.write({"op": "echo", "data": to_serialize(payload), "reply": False})
            await comm.write({"op": "echo"})
            await comm.read()
        return time.perf_counter() - start

    def probe_link(byte_count: float) -> tuple[float, Callable[[], float]]:
        payload = np.resize(noise, int(byte_count) // noise.itemsize)
        run_on_loop = functools.partial(asyncio.run_coroutine_threadsafe, loop=loop)
        return payload.nbytes, lambda: run_on_loop(time_round_trip(payload)).result()

    # Random values, since a comm may compress its messages.
    loop, noise = asyncio.get_running_loop(), np.random.default_rng(0).random(2**14)
    round_trip = min([await time_round_trip() for _ in range(SAMPLE_COUNT)])
    # Latency is at most a tenth of each sample, unless that would take too long.
    duration = np.clip(10 * SAMPLE_COUNT * round_trip, MEASURING_SECONDS, 5 * MEASURING_SECONDS)
    rate = await asyncio.to_thread(measure_rate, probe_link, MAX_PROBE_BYTES, duration)
    return {"network_rate": rate, "network_latency": round_trip / 2}


def _measure_on_threads(probe: Probe, max_size: float, duration: float, thread_count: int) -> float:
    with blas_threads(1), ThreadPoolExecutor(thread_count) as pool:
        rates = [pool.submit(measure_rate, probe, max_size, duration) for _ in range(thread_count)]
        return statistics.median(rate.result() for rate in rates)


def _probe_gemm(flops: float) -> tuple[float, Callable[[], float]]:
    order = max(1, round((flops / 2) ** (1 / 3)))
    a, c = np.full((2, order, order), 0.5)
    return 2 * order**3, functools.partial(_time_call, gemm.function, c, a, a)


def _probe_read(byte_count: float) -> tuple[float, Callable[[], float]]:
    order = math.isqrt(int(byte_count) // 8)
    a, (x, y) = np.full((order, order), 0.5), np.ones((2, order, 1))
    return a.nbytes, functools.partial(_time_call, gemm.function, y, a, x)


def _probe_copy(byte_count: float) -> tuple[float, Callable[[], float]]:
    source = np.ones(int(byte_count) // 8)
    copies: list[np.ndarray] = []

    def copy_source() -> None:
        # Page faults dominate the cost, so the allocator must not reuse the previous copy.
        copies[:] = [*copies[-2:], source.copy()]

    return source.nbytes, functools.partial(_time_call, copy_source)


def _time_call(function: Callable[..., object], *args: Any) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start
