"""Worker plugins and serializers with which a cluster holds and transfers GPU tiles."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from distributed import Client, WorkerPlugin
from distributed.protocol import dask_deserialize, dask_serialize, deserialize, serialize
from distributed.protocol.cuda import cuda_deserialize, cuda_serialize
from distributed.protocol.pickle import dumps, loads

from lambdapack.errors import DeviceError
from lambdapack.kernels.blas.policy import get_policy
from lambdapack.kernels.device import require_cuda
from lambdapack.kernels.tiles import get_memory_order, is_on_gpu, to_gpu, to_host
from lambdapack.runtime.gpu.tile_cache import close_cache, open_cache
from lambdapack.runtime.worker.task_output import TaskOutput


class GpuRunPlugin(WorkerPlugin):
    """Gives each worker a run's tile cache while the run lasts, also one that joins meanwhile."""

    def __init__(self, run: str, capacity: float, task_count: int) -> None:
        self.name, self._capacity, self._task_count = run, capacity, task_count

    @contextmanager
    def register_with(self, client: Client) -> Iterator[None]:
        client.register_plugin(self)
        try:
            yield
        finally:
            # A worker that has died or just joined must not cost the run its result.
            with suppress(OSError, KeyError, ValueError):
                if client.status == "running":
                    client.unregister_worker_plugin(self.name)

    def setup(self, worker: Any) -> None:
        open_cache(self.name, self._capacity, self._task_count)

    def teardown(self, worker: Any) -> None:
        close_cache(self.name)


class _SerializerPlugin(WorkerPlugin):
    """Stays registered, since results outlive their runs."""

    name, idempotent = "lambdapack-gpu-exchange", True

    def setup(self, worker: Any) -> None:
        # Raising would stop a worker with no GPU from joining. A run reports that worker itself.
        with suppress(DeviceError):
            _register_serializers()


def enable_gpu_transfers(client: Client, with_client: bool) -> None:
    """Until this is called, a plain cluster hangs on any CuPy chunk that has to move."""
    client.register_plugin(_SerializerPlugin())
    if with_client:
        _register_serializers()


def _register_serializers() -> None:
    """Let this process send and receive CuPy chunks, and dask-cuda spill our tasks' results."""
    cupy = require_cuda()
    try:
        dask_serialize.dispatch(cupy.ndarray)
    except ImportError:  # Dask's own way needs rmm or numba.
        dask_serialize.register(cupy.ndarray, _serialize)
        dask_deserialize.register(cupy.ndarray, _deserialize)
    # UCX tries the "cuda" serializers first, and sends their frames from device to device.
    cuda_serialize.register(TaskOutput, _serialize_on_device)
    cuda_deserialize.register(TaskOutput, _deserialize_on_device)
    if "dask_cuda" in sys.modules:
        from dask_cuda.is_device_object import is_device_object

        is_device_object.register(
            TaskOutput, lambda output: any(map(is_on_gpu, output.values.values()))
        )


def _serialize(tile: Any) -> tuple[dict[str, Any], list[Any]]:
    return serialize(to_host(tile))


def _deserialize(header: dict[str, Any], frames: list[Any]) -> Any:
    return to_gpu(deserialize(header, frames))


def _serialize_on_device(output: TaskOutput) -> tuple[dict[str, Any], list[Any]]:
    """Return a frame of device memory for each CuPy tile, after one for all other values."""
    tiles = {
        slot: value for slot, value in output.values.items() if is_on_gpu(value) and value.size
    }
    if not (tiles and get_policy().is_accelerated):
        raise NotImplementedError("host values")  # Dask then tries its next serializer.
    others = {slot: value for slot, value in output.values.items() if slot not in tiles}
    layouts = [(slot, x.shape, x.dtype.str, get_memory_order(x)) for slot, x in tiles.items()]
    rows = (x if get_memory_order(x) == "C" else x.T for x in tiles.values())
    frames = [x.ravel().view("uint8") for x in rows]
    require_cuda().cuda.get_current_stream().synchronize()  # `ravel` may have queued copies.
    return {"layouts": layouts}, [dumps(type(output)(others)), *frames]


def _deserialize_on_device(header: dict[str, Any], frames: list[Any]) -> TaskOutput:
    output = loads(frames[0])
    for (slot, shape, dtype, order), frame in zip(header["layouts"], frames[1:]):
        elements = require_cuda().asarray(frame).view(dtype)
        is_row_major = order == "C"
        output.values[slot] = (
            elements.reshape(shape) if is_row_major else elements.reshape(shape[::-1]).T
        )
    return output
