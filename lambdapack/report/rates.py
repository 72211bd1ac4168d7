"""The compute and transfer rates of a machine, given or measured."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
from dask.system import CPU_COUNT

from lambdapack.plan import Machine
from lambdapack.runtime.execution_context import list_workers
from lambdapack.runtime.probes import measure_flop_rate, measure_memory_rates
from lambdapack.runtime.rates import apply_measurements, measure_workers

if TYPE_CHECKING:
    from distributed import Client

#: The duration of the measurement of GEMM in this process, and the range of its tile sizes.
MEASURING_SECONDS, MEASURED_TILE_SIZES = 0.25, (64, 1024)
#: The rate and the latency in seconds of a link that is neither given nor measured.
DEFAULT_BANDWIDTH, DEFAULT_LATENCY = 1.25e9, 2e-4


@dataclass(frozen=True)
class Rates:
    """The rates that a prediction assumes, for one thread, in bytes a second unless noted."""

    #: The rate of float64 GEMM. If None, this and `copy` are measured.
    gflops: float | None = None
    #: GFLOP/s by kernel name. Other kernels run at `gflops` times their declared efficiency.
    kernels: Mapping[str, float] = field(default_factory=dict)
    copy: float | None = None
    #: If None, these are measured between the cluster's workers.
    bandwidth: float | None = None
    latency: float | None = None  # seconds
    store: float = Machine.store_rate

    def __post_init__(self) -> None:
        rates = {name: getattr(self, name) for name in ("gflops", "copy", "bandwidth", "store")}
        for name, rate in [*rates.items(), *self.kernels.items()]:
            if rate is not None and not (isinstance(rate, Real) and 0 < float(rate) < math.inf):
                raise ValueError(f"the rate for {name} must be a positive number, not {rate!r}")
        latency = 0.0 if self.latency is None else self.latency
        if not (isinstance(latency, Real) and 0 <= latency < math.inf):
            raise ValueError(f"latency must be zero or more seconds, not {self.latency!r}")

    def calibrate_machine(self, machine: Machine, tile_size: int, client: Client | None) -> Machine:
        """Return `machine` with these rates. Missing ones are measured, on `client` if given."""
        if self.gflops is not None:
            machine = replace(machine, flop_rate=self.gflops * 1e9)
        elif client and client.status == "running" and (workers := list_workers(client)):
            measure_workers(client, workers)
            machine = replace(
                apply_measurements(machine, workers), worker_speeds=machine.worker_speeds
            )
        else:
            thread_count = min(machine.total_thread_count, CPU_COUNT)
            order = int(np.clip(tile_size, *MEASURED_TILE_SIZES))
            rates = measure_flop_rate(thread_count, order, MEASURING_SECONDS)
            rates |= measure_memory_rates(thread_count)
            machine = replace(machine, flop_rate=rates["flop_rate"], copy_rate=rates["copy_rate"])
        if not math.isfinite(machine.network_rate):
            machine = replace(
                machine, network_rate=DEFAULT_BANDWIDTH, network_latency=DEFAULT_LATENCY
            )
        return replace(
            machine,
            copy_rate=self.copy or machine.copy_rate,
            store_rate=self.store,
            kernel_rates=tuple((name, gflops * 1e9) for name, gflops in self.kernels.items()),
            network_rate=self.bandwidth or machine.network_rate,
            network_latency=machine.network_latency if self.latency is None else self.latency,
        )
