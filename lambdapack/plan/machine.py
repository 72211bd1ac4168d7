"""The planner's model of the hardware."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from lambdapack.kernels.device import DeviceRates


@dataclass(frozen=True)
class Machine:
    """A plan depends only on the ratios of the rates, so the defaults suit most CPUs."""

    workers: int = 1
    threads: int = 1  # per worker
    memory: int | None = None  # the limit per worker, in bytes
    cluster: bool = False
    #: Whether a run may use all these workers throughout, with no annotation for Dask to enforce.
    has_fixed_workers: bool = False
    #: The bytes per worker of a routine's earlier results, apart from the job's own Dask inputs.
    held_bytes: int = 0
    #: The bytes of those inputs, which stay in memory even if the job's tiles go to disk.
    held_input_bytes: int = 0
    #: Kernel calls are fused until a task takes about this long.
    task_seconds: float = 0.03
    flop_rate: float = 80e9  # one core's GEMM in float64
    #: Each worker's rate on all its threads over `flop_rate * threads`, in the order of their
    #: sorted addresses. Empty if all are 1.
    worker_speeds: tuple[float, ...] = ()
    #: GEMM's rate in one call on all of a worker's threads, if it has been measured.
    threaded_flop_rate: float | None = None
    #: The BLAS threads of each call, where those take the place of a worker's own threads.
    kernel_threads: int = 1
    read_rate: float = 10e9  # bytes per second that a kernel reads from memory
    copy_rate: float = 2e9  # bytes per second into newly allocated memory
    store_rate: float = 2e9  # bytes per second to or from a lower storage tier
    call_overhead: float = 20e-6
    #: Measured FLOP/s by kernel name, which replace the model of those kernels.
    kernel_rates: tuple[tuple[str, float], ...] = ()
    #: Bytes per second on one worker's link, and seconds per message. By default, transfers
    #: overlap with kernels.
    network_rate: float = math.inf
    network_latency: float = 0.0
    #: The bytes that each worker may use on its GPU, if the run uses GPUs.
    device_memory: int | None = None
    #: The rates of the slowest of those GPUs.
    device_rates: DeviceRates | None = None
    #: The time to fuse a kernel call into a task, for each page that it reads or writes.
    planning_seconds_per_page: float = 13e-6
    #: The interpreter's time on a worker to expand and schedule a kernel call, and to send or
    #: receive a message.
    expansion_seconds: float = 80e-6
    message_seconds: float = 250e-6

    @property
    def total_thread_count(self) -> int:
        """The number of tasks that run at once."""
        return self.workers * self.threads

    @property
    def speeds(self) -> tuple[float, ...]:
        is_known = len(self.worker_speeds) == self.workers
        return self.worker_speeds if is_known else (1.0,) * self.workers

    @property
    def threaded_speedup(self) -> float:
        """The speedup of one kernel call from BLAS's own threads."""
        return self.threads**0.96

    def merge_threads(self) -> Machine:
        """Return the machine on which each worker runs one kernel call, on all of its threads."""
        flop_rate = self.threaded_flop_rate or self.flop_rate * self.threaded_speedup
        return replace(self, threads=1, kernel_threads=self.threads, flop_rate=flop_rate)

    @property
    def task_overhead(self) -> float:
        return 2e-3 if self.cluster else 0.2e-3

    def predict_transfer_seconds(self, byte_count: float, message_count: float) -> float:
        return byte_count / self.network_rate + message_count * self.network_latency
