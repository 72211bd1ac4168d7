"""Measures each worker of a cluster once, and fills in a `Machine` from the measurements.

The scheduler keeps each measurement in its description of the worker. So every client receives it
with the list of workers, and it is forgotten when the worker leaves.
"""

from __future__ import annotations

import asyncio
import math
import statistics
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lambdapack.plan import Machine
from lambdapack.runtime import probes
from lambdapack.runtime.annotations import WorkerInfo
from lambdapack.runtime.compatibility import check_cluster
from lambdapack.runtime.probes import RateValues

if TYPE_CHECKING:
    from distributed import Client, Scheduler

#: Rates within this factor of the median count as equal to it.
NOISE_FACTOR = 1.25
#: Rates are rounded to powers of this, so that a new worker seldom invalidates cached plans.
ROUNDING_FACTOR = 1.1
#: A round of measurements ends when no worker has replied for this long.
REPLY_TIMEOUT_SECONDS = 2
#: A worker that was busy or did not reply is measured again when idle, up to this many times.
MAX_ATTEMPTS = 3
#: The key in a worker's description. Its value has the keys `rates`, `is_exact` and `attempts`.
MEASUREMENT_KEY = "lambdapack_measurement"

_NO_MEASUREMENT: dict[str, Any] = {"rates": {}, "is_exact": False, "attempts": 0}
_scheduler_locks: weakref.WeakKeyDictionary[Scheduler, asyncio.Lock] = weakref.WeakKeyDictionary()


def measure_workers(client: Client, workers: WorkerInfo) -> None:
    """Add a measurement to each description in `workers` that needs one."""
    if pending := [address for address, worker in workers.items() if _is_pending(worker)]:
        check_cluster(client, pending)
        measurements = client.run_on_scheduler(_measure_from_scheduler, pending, sorted(workers))
        for address, measurement in measurements.items():
            workers[address][MEASUREMENT_KEY] = measurement


def apply_measurements(machine: Machine, workers: WorkerInfo) -> Machine:
    """Return `machine` with the median rates of `workers`. Unmeasured rates keep their values."""
    measurements = {a: w.get(MEASUREMENT_KEY, _NO_MEASUREMENT) for a, w in sorted(workers.items())}
    exact = {address: m["rates"] for address, m in measurements.items() if m["is_exact"]}
    # The rates of busy workers are too low, but still better than the defaults.
    medians = _get_medians(m["rates"] for m in measurements.values()) | _get_medians(exact.values())
    if "flop_rate" not in medians:
        return machine
    # The workers of one host have the same cores, so their differences are noise.
    host_rates = defaultdict(list)
    for address, rates in exact.items():
        host_rates[workers[address]["host"]].append(rates["flop_rate"])
    speeds = []
    for worker in map(workers.__getitem__, measurements):
        rate = statistics.median_high(host_rates[worker["host"]] or [medians["flop_rate"]])
        ratio = rate / medians["flop_rate"]
        thread_speed = _round_rate(ratio) if _is_outlier(ratio) else 1.0
        speeds.append(thread_speed * worker["nthreads"] / machine.threads)
    fields: dict[str, Any] = {name: _round_rate(rate) for name, rate in medians.items()}
    return replace(machine, worker_speeds=() if set(speeds) == {1} else tuple(speeds), **fields)


def _is_pending(worker: Mapping[str, Any]) -> bool:
    measurement = worker.get(MEASUREMENT_KEY, _NO_MEASUREMENT)
    return not measurement["is_exact"] and measurement["attempts"] < MAX_ATTEMPTS


def _is_outlier(ratio: float) -> bool:
    return not 1 / NOISE_FACTOR <= ratio <= NOISE_FACTOR


def _round_rate(rate: float) -> float:
    return float(f"{ROUNDING_FACTOR ** round(math.log(rate, ROUNDING_FACTOR)):.2g}")


def _get_medians(worker_rates: Iterable[RateValues]) -> RateValues:
    samples = defaultdict(list)
    for rates in worker_rates:
        for name, rate in rates.items():
            samples[name].append(rate)
    return {name: statistics.median_high(values) for name, values in samples.items()}


async def _measure_from_scheduler(
    addresses: list[str], peers: list[str], dask_scheduler: Scheduler
) -> dict[str, dict[str, Any]]:
    """Return the measurements of the workers at `addresses`, whose links to `peers` are timed."""
    scheduler = dask_scheduler
    async with _scheduler_locks.setdefault(scheduler, asyncio.Lock()):
        states = {a: scheduler.workers[a] for a in addresses if a in scheduler.workers}
        busy = {address for address, state in states.items() if state.processing}
        pending = [
            address
            for address, state in states.items()
            if _is_pending(state.extra) and not (address in busy and MEASUREMENT_KEY in state.extra)
        ]
        rates = await _run_probes(scheduler, pending, peers)
        for address in pending:
            state = states[address]
            previous = state.extra.get(MEASUREMENT_KEY, _NO_MEASUREMENT)
            state.extra[MEASUREMENT_KEY] = {
                "rates": previous["rates"] | rates.get(address, {}),
                "is_exact": address in rates and not (address in busy or state.processing),
                "attempts": previous["attempts"] + 1,
            }
        return {address: state.extra[MEASUREMENT_KEY] for address, state in states.items()}


async def _run_probes(
    scheduler: Scheduler, addresses: list[str], peers: list[str]
) -> dict[str, RateValues]:
    """Return the rates of those workers at `addresses` that reply."""
    loaded = await _run_on_workers(scheduler, probes.load_blas, dict.fromkeys(addresses, ()))
    measure_flop_rate = probes.measure_worker_flop_rate
    rates = await _run_on_workers(scheduler, measure_flop_rate, dict.fromkeys(loaded, ()))
    known = [w.extra.get(MEASUREMENT_KEY, _NO_MEASUREMENT) for w in scheduler.workers.values()]
    known_rates = [measurement["rates"] for measurement in known if measurement["is_exact"]]
    median = _get_medians([*rates.values(), *known_rates]).get("flop_rate", 1.0)
    # A false straggler would unbalance every later plan, so it must be an outlier twice.
    outliers = {a: () for a in rates if _is_outlier(rates[a]["flop_rate"] / median)}
    for a, second in (await _run_on_workers(scheduler, measure_flop_rate, outliers)).items():
        rates[a] = min(rates[a], second, key=lambda r: abs(math.log(r["flop_rate"] / median)))
    arguments = dict.fromkeys(rates, ())
    memory = await _run_on_workers(scheduler, probes.measure_worker_memory_rates, arguments)
    threaded = await _run_on_workers(scheduler, probes.measure_worker_threaded_rate, arguments)
    # Each worker sends and receives one stream. Adjacent addresses often share a host.
    peers = [a for a in peers if a in scheduler.workers and (a in memory or a not in addresses)]
    pairs = zip(peers, peers[len(peers) // 2 :] + peers)
    targets = {address: (peer,) for address, peer in pairs if address in memory and address != peer}
    links = await _run_on_workers(scheduler, probes.measure_worker_link, targets)
    return {a: rates[a] | memory[a] | threaded.get(a, {}) | links.get(a, {}) for a in memory}


async def _run_on_workers(
    scheduler: Scheduler, function: Callable[..., Any], arguments: Mapping[str, tuple]
) -> dict[str, RateValues]:
    """As `Client.run`, with arguments for each address. Omits workers that fail or time out."""
    from distributed.protocol import Serialized, deserialize
    from distributed.protocol.pickle import dumps

    results = {}

    async def run_on_worker(address: str) -> None:
        message = {"op": "run", "function": dumps(function), "args": dumps(arguments[address])}
        replies = await scheduler.broadcast(msg=message, workers=[address], on_error="ignore")
        if address in replies and replies[address]["status"] == "OK":
            result = replies[address]["result"]  # The scheduler's comms do not deserialize.
            is_serialized = isinstance(result, Serialized)
            results[address] = (
                deserialize(result.header, result.frames) if is_serialized else result.data
            )

    running = {asyncio.create_task(run_on_worker(address)) for address in arguments}
    while running:
        done, running = await asyncio.wait(
            running, timeout=REPLY_TIMEOUT_SECONDS, return_when=asyncio.FIRST_COMPLETED
        )
        if not done:
            break
    for task in running:
        task.cancel()
    return results
