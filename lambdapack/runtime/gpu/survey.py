"""Finds a run's GPUs, and describes their memory and rates to the planner."""

from __future__ import annotations

import functools
import socket
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from dask.utils import parse_bytes

from lambdapack.config import get_setting
from lambdapack.errors import DeviceError
from lambdapack.kernels.blas.policy import get_policy
from lambdapack.kernels.device import (
    DeviceRates,
    get_free_bytes,
    require_cuda,
    translate_device_memory_errors,
)
from lambdapack.kernels.tiles import is_on_gpu
from lambdapack.plan import Job
from lambdapack.plan.gpu import TASKS_PER_GPU, to_gpu_machine
from lambdapack.runtime.view import MatrixView

if TYPE_CHECKING:
    from distributed import Client

#: The fraction of free memory that a run may use. cuBLAS needs some, and CuPy's pool fragments.
FREE_FRACTION = 0.85
#: For planning without measurements: about an H100's.
NOMINAL_RATES = DeviceRates(50e12, 50e12, 1400e12, 3e12, 50e9)
#: Free memory is rounded down to this many binary digits, so that plans can be used again.
_DIGITS = 4


class GpuStatus(NamedTuple):
    identity: Hashable
    free_bytes: int
    rates: DeviceRates


def runs_on_gpu(device: str | None, has_gpu_input: bool) -> bool:
    """Kernels run on the device asked for, or else on that of the inputs."""
    return has_gpu_input if device is None else device == "cuda"


def select_device(
    job: Job, device: str | None, inputs: Sequence[MatrixView], client: Client | None
) -> Job:
    """Return the job with its device, and with the memory and rates of a GPU if it uses one."""
    if device not in (None, "cpu", "cuda"):
        raise DeviceError(f'device= takes "cpu" or "cuda", not {device!r}')
    on_cuda = runs_on_gpu(device, job.has_gpu_results)
    in_recipe = any(getattr(step, "device", None) == "gpu" for step in job.recipe.steps)
    if job.uses_gpu or not (on_cuda or job.has_gpu_results or in_recipe):
        return job
    return _assign_device(job, on_cuda, *get_device_limits(inputs, client))


@functools.lru_cache(maxsize=256)
def _assign_device(job: Job, on_cuda: bool, memory: int, rates: DeviceRates) -> Job:
    """Return one object for equal calls, which later caches find at once."""
    machine = replace(job.machine, device_memory=memory, device_rates=rates)
    if not on_cuda:
        return replace(job, machine=machine)
    return replace(
        job, machine=to_gpu_machine(machine, min(TASKS_PER_GPU, machine.threads)), device="gpu"
    )


def get_device_budget(inputs: Sequence[MatrixView], client: Client | None) -> int:
    """Return the bytes that a run may use: the setting, or a fraction of the least free memory."""
    return get_device_limits(inputs, client)[0]


def get_device_limits(
    inputs: Sequence[MatrixView], client: Client | None
) -> tuple[int, DeviceRates]:
    """Return the usable bytes and the lowest rates, over all workers."""
    cap = get_setting("device-memory")
    try:
        gpus = (
            survey_workers(client)
            if client
            else [_get_status(get_policy().is_accelerated, find_local_gpu(inputs))]
        )
    except DeviceError:
        if cap is None:
            raise
        return parse_bytes(cap), NOMINAL_RATES  # A plan needs no GPU. A run raises this later.
    rates = DeviceRates(*map(min, zip(*(gpu.rates for gpu in gpus))))
    if cap is not None:
        return parse_bytes(cap), rates
    worker_counts = Counter(gpu.identity for gpu in gpus)
    usable = int(FREE_FRACTION * min(gpu.free_bytes / worker_counts[gpu.identity] for gpu in gpus))
    dropped = max(0, usable.bit_length() - _DIGITS)
    return usable >> dropped << dropped, rates


def find_local_gpu(inputs: Sequence[MatrixView]) -> int:
    numbers = sorted({view.array.device.id for view in inputs if is_on_gpu(view.array)})
    if len(numbers) > 1:
        raise DeviceError(f"the arrays are on GPUs {numbers}: copy them to one")
    return numbers[0] if numbers else require_cuda().cuda.runtime.getDevice()


def survey_workers(client: Client) -> list[GpuStatus]:
    answers = client.run(_get_status, get_policy().is_accelerated, on_error="return")
    for address, answer in answers.items():
        if isinstance(answer, DeviceError):
            raise DeviceError(f"on worker {address}, {answer}")
    # A worker that dies meanwhile is left out.
    gpus = [answer for answer in answers.values() if not isinstance(answer, Exception)]
    if not gpus:
        raise DeviceError(f"no worker could query its GPU: {answers}")
    return gpus


def _get_status(measures_rates: bool, number: int | None = None) -> GpuStatus:
    cupy = require_cuda()
    from lambdapack.kernels.blas.cuda.rates import get_device_rates

    with translate_device_memory_errors(), cupy.cuda.Device(number) as device:
        rates = get_device_rates() if measures_rates else NOMINAL_RATES
        return GpuStatus((socket.gethostname(), device.pci_bus_id), get_free_bytes(), rates)
